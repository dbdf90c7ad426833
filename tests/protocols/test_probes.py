import pytest

from pdsim import api
from pdsim.protocols.model import Model, Protocol
from pdsim.protocols.ops import Store
from pdsim.report.protocol import render_check
from pdsim.scenario.load import load_scenario
from pdsim.search.exhaustive.check import check_model, check_protocol
from pdsim.search.protocol_fuzz import fuzz_protocol
from pdsim.sim.protocol import run_in_simulator
from tests.protocols.cases import check, scenario


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("sanitize=false", "deadlock"),
        ("clear_extent=current", "corruption"),
        pytest.param("arrival_counter=false", "corruption", marks=pytest.mark.slow),
        ("compare=float", "deadlock"),
        ("pdl_wait=never", "corruption"),
    ],
)
def test_a_changed_key_is_put_to_the_test(override, expected, tmp_path):
    result = api.check("lamport", [override], out=tmp_path)
    assert result.verdict == expected
    assert f"chosen to exercise {override.partition('=')[0]}" in result.notes[0]
    assert api.run(result.counterexample).result.verdict == expected
    assert fuzz_protocol(load_scenario("lamport", [override]), seconds=None, examples=2000).finding


@pytest.mark.parametrize(
    ("keys", "line"),
    [
        ({"sanitize": False, "inputs": "positive-zeros"}, "sanitize: no inputs are signed zeros"),
        ({"sanitize": False, "probes": False}, "sanitize: no inputs are signed zeros"),
        ({"clear_extent": "current", "calls": [1, 2]}, "clear_extent: no buffer is reused"),
        ({"clear_extent": "current", "workspace_packets": 1}, "clear_extent: no buffer is reused"),
        ({"release": False}, "release: lamport-one-shot does not use it"),
        ({"restore": []}, "restore: `calls` has no checkpoint"),
        ({"kernel_family": "mnnvl"}, "kernel_family: it is for real kernels"),
    ],
    ids=str,
)
def test_a_key_that_cannot_be_exercised_is_listed(keys, line):
    result = check_protocol(scenario(**keys))[0]
    assert result.verdict == "ok"
    assert f"not exercised: {line}" in render_check(result)
    campaign = fuzz_protocol(scenario(**keys), seconds=None, examples=1)
    assert campaign.not_exercised == result.not_exercised


def test_a_harmless_change_passes_and_states_what_was_added():
    result = check_protocol(scenario(buffers=4))[0]
    assert (result.verdict, result.not_exercised) == ("ok", [])
    assert "also with calls=[2,1,1,1,2,1]" in result.bounds


def test_a_budget_that_ends_before_a_probe_says_so():
    campaign = fuzz_protocol(scenario(clear_extent="current"), seconds=None, examples=1)
    assert "budget ended before calls=" in campaign.not_exercised[0]


def test_an_interrupted_search_is_inconclusive():
    def interrupt(done, _total):
        if done > 3:
            raise KeyboardInterrupt

    checked = check_protocol(scenario(ranks=4), interrupt)[0]
    fuzzed = fuzz_protocol(scenario(), seconds=None, examples=99, on_progress=interrupt)
    assert {(each.verdict, each.interrupted) for each in (checked, fuzzed)} == {
        ("inconclusive", True)
    }


def test_the_misaligned_stage_is_found_for_that_reason():
    given = [load_scenario("stage-offset-misaligned", [f"seed={seed}"]) for seed in range(10)]
    findings = [fuzz_protocol(each, seconds=None, examples=50).finding for each in given]
    findings.append(check_protocol(given[0])[0].finding)
    assert {finding.mechanism for finding in findings} == {"misaligned address"}


@pytest.mark.parametrize(
    ("rank", "offset", "size", "expected"),
    [
        (0, 4, 8, "crash"),
        (0, 8, 8, "ok"),
        (0, 4, 12, "ok"),
        (None, 8, 16, "crash"),
        (None, 1, 4, "ok"),
    ],
)
def test_alignment(rank, offset, size, expected):
    class Stores(Protocol):
        def actors(self):
            data = {self.region("memory", 32, rank=rank).at(offset): bytes(size)}
            return {"rank 0": lambda: (op for op in [Store("store", data)])}

    assert check_model(Model(Stores(scenario())))[0].verdict == expected


def test_lamport_needs_no_common_grid():
    assert check(blocks=[1, 2], calls=[2, 1, 2]).verdict == "ok"
    assert run_in_simulator(scenario(calls=[{"packets": 2, "blocks": [2, 1]}])).verdict == "ok"


def test_an_early_trigger_is_safe_only_with_a_wait():
    early = {"pdl": True, "trigger_completion_at_end": False, "calls": [1, 1, 1]}
    assert check(**early).verdict == "ok"
    assert check(**early, pdl_wait="never").verdict != "ok"
