import gzip
import json
import re
from pathlib import Path

import pytest

from pdsim.core.errors import InputError
from pdsim.core.limits import MAX_DOCUMENT_BYTES
from pdsim.scenario.bundled import bundled_folder, bundled_scenarios
from pdsim.scenario.faults import Abort
from pdsim.scenario.load import dump_scenario, files_of, load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario

STORED = Path(__file__).with_name("stored")
CLEAN = "model: toy\ndecode:\n  tp_size: 2\nworkload: {requests: 10000, rate_per_s: 2.5}\n"
AS_DATA = {
    "model": "toy",
    "decode": {"tp_size": 2},
    "workload": {"requests": 10000, "rate_per_s": 2.5},
}


@pytest.fixture
def load_text(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "s.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_scenario(path, overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("10000", "1e4"),
        CLEAN.replace("10000", "10_000"),
        CLEAN.replace("10000", "10000.0"),
        CLEAN.replace("10000", "010000"),
        CLEAN.replace("2.5", "25E-1"),
        CLEAN.replace("\n", "\r\n"),
        f"---\n{CLEAN}---\n",
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        f"# café\n{CLEAN}".encode("cp1252"),
        gzip.compress(CLEAN.encode(), mtime=0),
        json.dumps(AS_DATA, separators=(",", ":")),
        json.dumps(AS_DATA, indent="\t"),
    ],
    ids=lambda _: "",
)
def test_spellings_of_one_scenario(load_text, content):
    assert load_text(content) == load_scenario(AS_DATA)


def test_json_with_a_surrogate_pair(load_text):
    assert load_text(json.dumps({"description": "🙂"})).description == "🙂"


def test_merge_keys_and_an_override_of_one_alias(load_text):
    scenario = load_text("prefill: &side {tp_size: 2}\ndecode: *side\n", "decode.tp_size=4")
    assert (scenario.prefill.tp_size, scenario.decode.tp_size) == (2, 4)
    scenario = load_text("prefill: &a {tp_size: 2, replicas: 3}\ndecode: {<<: *a, replicas: 5}")
    assert (scenario.decode.tp_size, scenario.decode.replicas) == (2, 5)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ndecode:\n  tp_sise: 2", ":3: decode.tp_sise: unknown key; did you mean tp_size?"),
        ("tp_size: 2", ":1: tp_size: unknown key; it belongs at prefill.tp_size or decode.tp_size"),
        ("decode.tp_size: 2", "in a file, nest it: decode: {tp_size: ...}"),
        ("decode: {tp_size:2}", "put a space after the colon"),
        ("page_size: 2\n\npage_size: 4", ":3: page_size is also set on line 1"),
        ('{"seed": 1, "seed": 2}', "seed is also set on line 1"),
        ("page_size: 0", "page_size: expected a whole number from 1, not 0"),
        ("page_size: 1e15", "up to 1.1e+12"),
        ("page_size: 1.5", "expected a whole number from 1, not 1.5"),
        ("page_size: 16k", "without quotes, units or commas"),
        ("link: {latency_us: 1e999}", "link.latency_us: expected a number"),
        ("router: {policy: round-robin}", "did you mean round_robin?"),
        ("model: llama3.1-8b", "did you mean llama-3.1-8b?"),
        ("hardware: H100", "did you mean h100-"),
        ("patches: a", "put it in [brackets]"),
        ("version: 2", "format version 2 is newer"),
        ("kind: all-reduce", "did you mean allreduce?"),
        ("kind: allreduce\nrnks: 2", ":2: rnks: unknown key; did you mean ranks?"),
        ("faults:\n- {kind: abrot}", ":2: faults.0.kind: 'abrot' is not known; did you mean abort"),
        ("faults:\n- {kind: abort}", ":2: faults.0: needs the key request"),
        ("faults:\n- {request: 1}", "needs the key kind, which takes one of abort"),
        ("faults:\n- kind: abort\n  requst: 1", ":3: faults.0.requst: unknown key; did you mean"),
        ("workload:\n  input_tokens: {distribution: uniform, min: 9, max: 2}", ":2: workload.in"),
        ("workload: {requests: 1e9}", "up to 50,000,000"),
        ("prefill:\n\ttp_size: 2", ":2: not valid YAML"),
        ('// saved\n{\n  "seed": 1\n}', "a comment starts with #"),
        ("seed: 1\n---\nseed: 2", ":3: a second document"),
        ("seed: !!python/name:os.system", "is not supported"),
        ("- a", "expected `key: value` lines"),
        ("# nothing", "sets no key"),
        ("a: &a [*a]", "no &a is complete"),
        pytest.param("a: " + "[" * 100_000, "nested deeper than the limit", id="nesting"),
        pytest.param(f"a: &a {'x' * 99999}\nb: [{'*a,' * 999}]", "aliases expanded", id="text"),
        pytest.param(BOMB, "with aliases expanded", id="aliases"),
        pytest.param("#" * (MAX_DOCUMENT_BYTES + 1), "larger than the limit", id="size"),
    ],
)
def test_bad_input_names_its_place_and_cause(load_text, text, message):
    with pytest.raises(InputError, match=re.escape(message)) as error:
        load_text(text)
    assert "s.yaml" in str(error.value)


def test_overrides_reach_into_lists_and_models():
    scenario = load_scenario(
        {"model": "toy", "faults": [{"kind": "abort", "request": 0}]},
        ["faults.0.request=3", "faults[1]={kind: abort, request: 4}", "model.num_hidden_layers=6"],
    )
    assert scenario.faults == (Abort(request=3), Abort(request=4))
    model = resolve(scenario).model
    assert (model.layers, model.is_toy) == (6, True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("page_size", "expected dotted.key=value"),
        ("decod.tp_size=2", "with --set decod.tp_size=2: decod: unknown key; did you mean decode"),
        ("decode.tp_size=3", "with --set decode.tp_size=3: decode.tp_size: 3 does not divide"),
        ("faults.2.request=1", "faults is a list of 0"),
        ("workload.requests.x=1", "workload.requests is 1000, which has no keys"),
        ("seed=[", "--set seed=[:"),
    ],
)
def test_bad_overrides(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_scenario("quickstart", [override])


def test_paths_start_at_the_file_or_at_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/s.yaml").write_text("patches: [a.py:A, named]\nworkload: {trace: t.csv}")
    monkeypatch.chdir(tmp_path)
    scenario = load_scenario("in/s.yaml", ["patches.2=b.py:B"])
    assert scenario.patches == (f"{tmp_path}/in/a.py:A", "named", f"{tmp_path}/b.py:B")
    assert scenario.workload.trace == f"{tmp_path}/in/t.csv"
    assert "[./a.py:A, named, ../b.py:B]" in dump_scenario(scenario, Path("in")).replace("'", "")
    assert load_scenario("in/s.yaml", trace="u.csv").workload.trace == f"{tmp_path}/u.csv"


def test_a_trace_takes_the_place_of_a_generated_workload_and_keeps_a_window():
    assert load_scenario("quickstart", trace="t").workload.requests is None
    windowed = {"workload": {"trace": "a", "end_s": 5}}
    assert load_scenario(windowed, trace="b").workload.end_s == 5


def test_a_dump_has_the_version_and_no_defaults():
    assert dump_scenario(Scenario()) == "version: 1\n"
    scenario = load_scenario({"description": "1e4", "prefill": {"chunked_prefill_size": 8192}})
    assert dump_scenario(scenario) == 'version: 1\ndescription: "1e4"\n'


def test_bundled_names_are_unique():
    assert len(bundled_scenarios()) == len(list(bundled_folder().rglob("*.yaml")))


@pytest.mark.parametrize("name", bundled_scenarios())
def test_bundled_scenarios_load_and_survive_a_dump(name, load_text):
    scenario = load_scenario(name)
    assert load_text(dump_scenario(scenario)) == scenario


def test_stored_version_1_scenario_and_profile_still_load():
    deployment = resolve(load_scenario(STORED / "scenario-v1.yaml"))
    assert (deployment.hardware.name, deployment.hardware.origin) == ("stored", "measured")
    assert deployment.hardware.efficiency.matmul == 0.5
    assert deployment.scenario.faults[0].when.point == "decode.transfer"
    assert deployment.scenario.workload.input_tokens.std == 100
    assert deployment.capacities["decode"].pages == 256


def test_a_hub_name_is_no_path_unless_it_exists(tmp_path):
    file, folder = tmp_path / "scenario.yaml", tmp_path / "org" / "name"
    file.write_text("model: org/name")
    named = load_scenario(file, validate=False)
    assert "model: org/name" in dump_scenario(named, tmp_path / "out") and files_of(named) == []
    folder.mkdir(parents=True)
    files = [folder / "config.json", folder / "hf_quant_config.json"]
    for each in files:
        each.write_text("{}")
    assert files_of(load_scenario(file, validate=False)) == list(map(str, files))


@pytest.mark.parametrize(
    ("file", "overrides", "place"),
    [
        (
            "prefill: {chunked_prefill_size: 96}",
            ["page_size=64", "seed=1"],
            " with --set page_size",
        ),
        ("prefill: {tp_size: 1}", ["seed=1", "model=deepseek-v3"], " with --set model="),
        ("decode: {tp_size: 3}", ["seed=1", "page_size=2"], ":1: decode.tp_size"),
    ],
)
def test_an_error_over_several_keys_names_its_cause(tmp_path, file, overrides, place):
    (tmp_path / "s.yaml").write_text(file)
    with pytest.raises(InputError, match=f"s.yaml{place}"):
        load_scenario(tmp_path / "s.yaml", overrides)
