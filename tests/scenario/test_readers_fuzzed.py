"""Whatever a reader is given, it ends with a result or an InputError."""

import gzip
import json
import os
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdsim.core.errors import InputError
from pdsim.importers.launch.conversion import convert_launches
from pdsim.importers.launch.read import read_file
from pdsim.importers.launch.scenario_text import scenario_of, template, written_out
from pdsim.scenario.document import parse
from pdsim.scenario.json_schema import json_schema
from pdsim.scenario.load import dump_scenario, load_scenario
from pdsim.scenario.models.keys import KNOWN_KEYS
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.sim.cost import CostModel
from pdsim.workloads import open_workload

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("PDSIM_READER_EXAMPLES", 150)),
)

STORED = Path(__file__).with_name("stored")
SCENARIOS = [
    template(),
    (STORED / "scenario-v1.yaml").read_text().replace("profile-v1.yaml", "a100-sxm"),
    '{"model": "toy", "workload": {"script": [{"input_ids": [1, 2]}, {"at_s": 1e-3}]}}',
    "kind: allreduce\nranks: &n 2\ncalls: [*n, 1]\n",
]
TRACES = [
    "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,374,44\n4.5,396,109\n2,5,5\n",
    "TIMESTAMP;ContextTokens;GeneratedTokens\n1/2/2023 6:15:46,68 PM;1.374;4\n1/2/2023 7:00;1;1\n",
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.6805900+00:00,374,44\n",
    '{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n' * 2,
    '[{"chat_id": 1, "timestamp": 0.5,\n "input_length": 20, "output_length": 5}]',
]
LAUNCH_FILES = Path(__file__).parents[1] / "importers" / "launch" / "samples"
SCRIPT = "M=toy\n" + "".join(
    f"python -m sglang.launch_server --model $M --tp 2 \\\n --disaggregation-mode {role} &\n"
    for role in ("prefill", "decode")
)
WORDS = ["", "-1", "0", "1e308", "1e999", "1e-320", "NaN", "null", "true", "9" * 5000, "9" * 400]
WORDS += [
    "²",
    "٣",
    "\0",
    "\ufeff",
    "\x85",
    "\\ud800",
    "<<",
    "~x",
    "x" * 300,
    *"\n\r\t ,;:.\"'[]{}&*!#$",
]


@st.composite
def damaged(draw, samples):
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.sampled_from(range(len(text) + 1)))
        end = start + draw(st.integers(0, 6))
        text = text[:start] + draw(st.sampled_from(WORDS) | st.text(max_size=3)) + text[end:]
    content = text.encode(draw(st.sampled_from(["utf-8", "utf-8", "utf-16"])))
    content = gzip.compress(content) if draw(st.integers(0, 9)) == 9 else content
    return content[:-3] if draw(st.integers(0, 9)) == 9 else content


def key_paths(node, definitions):
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    for option in node.get("anyOf", []):
        yield from key_paths(option, definitions)
    children = node.get("properties", {}) | ({"0": node["items"]} if node.get("items") else {})
    for name, child in children.items():
        yield (name,)
        yield from ((name, *rest) for rest in key_paths(child, definitions))


DEFINITIONS = json_schema()["$defs"]
KEYS = sorted({".".join(path) for path in key_paths(DEFINITIONS["Scenario"], DEFINITIONS)})
KEYS += [f"model.{name}" for name in ("base", *KNOWN_KEYS)]
VALUES = st.sampled_from(
    [*WORDS, "1", "2", "3", "1e-6", "1e9", "1e12", "[]", "{}", "[{}]", "{a: 1}", "toy-mla", "abort"]
) | st.builds(
    lambda name, a, b: json.dumps({"distribution": name, "mean": a, "std": b}),
    st.sampled_from(["normal", "lognormal"]),
    *[st.floats(0, 1e12)] * 2,
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed") / "input"


def use(scenario, file):
    """What is accepted must also be usable, and survive a dump."""
    if isinstance(scenario, Scenario):
        cost = CostModel(resolve(scenario), "decode")
        assert cost.prefill_ns([(5, 7)], 7) > 0 and cost.decode_ns(2, 9, 2)[0] > 0
        for arrival in islice(open_workload(scenario).arrivals(), 5):
            assert arrival.at_ns >= 0 and arrival.request.input_tokens > 0
    file.write_text(dump_scenario(scenario), encoding="utf-8")
    try:
        assert load_scenario(file) == scenario
    except InputError as error:
        pytest.fail(f"its dump is refused: {error}")


@seeded
@given(content=damaged(SCENARIOS) | st.binary(max_size=40))
def test_damaged_scenarios(file, content):
    file.write_bytes(content)
    with suppress(InputError):
        use(load_scenario(file), file)


@seeded
@given(overrides=st.lists(st.tuples(st.sampled_from(KEYS), VALUES).map("=".join), max_size=3))
def test_any_value_for_any_key(file, overrides):
    with suppress(InputError):
        use(load_scenario({"model": "toy"}, overrides), file)


@seeded
@given(description=st.text())
def test_any_text_survives_a_dump(file, description):
    use(Scenario(description=description), file)


@seeded
@given(content=damaged(TRACES) | st.binary(max_size=40))
def test_damaged_traces(file, content):
    file.write_bytes(content)
    try:
        workload = open_workload(load_scenario({}, trace=file))
    except InputError:
        return
    times = [arrival.at_ns for arrival in workload.arrivals()]
    assert len(times) == workload.total and times == sorted(times) and times[0] >= 0


@seeded
@given(content=damaged([SCRIPT, *(path.read_text() for path in sorted(LAUNCH_FILES.iterdir()))]))
def test_damaged_launch_files(file, content):
    file.write_bytes(content)
    try:
        conversion = convert_launches(read_file(file, {}).launches)
    except InputError:
        return
    text = written_out(conversion, scenario_of(conversion, ()), file.parent)
    assert parse(text, "written")[0]["version"] == 1
