"""Searches and runs that once passed, or failed, for the wrong reason."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import find, settings

import pdsim
from pdsim.core import events
from pdsim.search.strategies import faulted_plans, plans
from pdsim.shortcuts import lookahead
from tests.incidents.support import EXPECTED
from tests.support import Log, with_patch

CASES = Path(__file__).parents[1] / "cases" / "false_passes"


def patched(name):
    return [f"patches=[{CASES}/patches.py:{name}]"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_prompts_are_drawn_relative_to_the_page():
    result = pdsim.fuzz("chunk-sent-before-forward-finishes", ["fuzz.ranges={page_size: [16]}"])
    assert result.verdict == "corruption"


@pytest.mark.slow
def test_faults_are_drawn_for_ranks_that_exist():
    keys = ["prefill.tp_size=4", "decode.tp_size=2"]
    assert pdsim.fuzz("quickstart", keys, seed=1, examples=1500).verdict == "ok"


@pytest.mark.slow
def test_a_search_and_its_replay_see_the_same_first_tokens():
    result = pdsim.fuzz(CASES / "fuzz_exits_70.yaml", seed=1, examples=1000)
    assert (result.verdict, result.finding) == ("ok", None)


@pytest.mark.slow
def test_h2_is_found_within_3000_executions():
    result = pdsim.fuzz("h2-transfers-unpolled-while-retracted", seed=1, examples=3000)
    assert result.verdict == "deadlock"


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_the_default_search_finds_every_incident(name):
    with pytest.raises(
        AssertionError, match=r"^(deadlock|livelock|stall|divergence|leak|corruption|crash)"
    ):
        pdsim.assert_no_findings(name)


@pytest.mark.parametrize("against", [None, "toy"])
def test_a_piece_that_never_ran_is_named(against):
    result = pdsim.fuzz("toy", patched("RaisesInPipeline"), examples=10, against=against)
    assert result.verdict == "inconclusive"
    assert result.not_exercised == [
        "RaisesInPipeline.Stage.sends_first never ran; it needs prefill.pp_size: 2"
    ]


def test_a_search_too_short_to_reach_a_piece_is_no_pass():
    assert pdsim.fuzz("toy", patched("RaisesOnVictim"), examples=1).verdict == "inconclusive"
    with pytest.raises(AssertionError, match=r"RaisesOnVictim\.Memory\.pick_victim never ran"):
        pdsim.assert_no_findings("toy", patched("RaisesOnVictim"), examples=1)


def test_pieces_of_the_scheduler_need_not_run():
    result = pdsim.fuzz("toy", ["scheduler=sglang-base", *patched("LimitA")], examples=5)
    assert (result.verdict, result.not_exercised) == ("ok", [])


def test_requests_of_the_scenarios_own_sizes_are_drawn():
    assert pdsim.fuzz("quickstart", patched("RaisesOnLongPrompt"), examples=30).verdict == "crash"


def test_every_token_of_a_row_is_costed_and_checked():
    def first_step(*keys):
        log = Log()
        result = pdsim.run(
            "quickstart", ["workload.requests=1", *keys], observers=[log], literal=False
        )
        launched_ns = log.of(events.Launched, kind="decode")[0][0]
        return result.result, log.of(events.Streamed)[0] and (
            log.of(events.Streamed)[0],
            launched_ns,
        )

    wide, ((at_ns, _, _), launched_ns) = first_step(*patched("WideDecodeRows"))
    assert wide.finding.mechanism == "decode reads memory past its last page"
    assert (at_ns - launched_ns) / 1e6 > 5 * first_step()[0].median_tpot_ms


@pytest.mark.parametrize("kind", ["slow", "pause"])
def test_a_parked_rank_is_slowed_as_a_polling_one_is(kind):
    keys = ["faults=[{kind: pause, role: prefill, at_s: 0.01, for_ms: 30.0123}]"] * (
        kind == "pause"
    )
    keys.append("workload.output_tokens=2")
    parked, polling = (
        pdsim.run(CASES / "slow-fault.yaml", keys, literal=each) for each in (False, True)
    )
    assert parked.requests == polling.requests


def test_pages_taken_ahead_of_need_evict_nothing(monkeypatch):
    scenario = {
        "model": "llama-3.1-8b",
        "colocated": True,
        "timing": {"prefill_ms": 0.3, "decode_ms": 0.1},
        "decode": {"max_total_tokens": 380},
        "workload": {
            "script": [
                {
                    "at_s": n / 400,
                    "input_tokens": 80,
                    "output_tokens": 40,
                    "prefix": (0, 1, 2, 3, 0, 2)[n % 6],
                    "prefix_tokens": 75,
                }
                for n in range(12)
            ]
        },
    }
    ahead, literal = pdsim.run(scenario), pdsim.run(scenario, literal=True)
    monkeypatch.setattr(lookahead, "_LOOKAHEAD_TOKENS", 1)
    assert ahead.requests == literal.requests == pdsim.run(scenario).requests
    assert ahead.result.total_cached_tokens == 6 * 75


def test_a_swallowed_interrupt_still_ends_the_search(tmp_path):
    source = """
    class Decode(DecodeScheduler):
        def commit(self, req):
            import signal
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                pass
            super().commit(req)
    """
    result = pdsim.fuzz({"model": "toy", "patches": with_patch(tmp_path, source)}, examples=200)
    assert (result.verdict, result.interrupted) == ("inconclusive", True)
    assert result.executions < 5


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_findings_are_on_disk_as_soon_as_they_are_made(tmp_path, number):
    words = ["fuzz", "h4-abort-unseen-in-ready-prealloc", "--keep-going", "--seconds", "200"]
    command = [sys.executable, "-m", "pdsim", *words, "--out", "found", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as search:
        while not list(tmp_path.glob("found/*.yaml")):
            assert search.poll() is None
            time.sleep(0.05)
        search.send_signal(number)
        printed = search.communicate(timeout=100)[0]
    [case, *_] = sorted(tmp_path.glob("found/*.yaml"))
    assert pdsim.run(case).result.verdict == "leak"
    if number == signal.SIGTERM:
        assert (search.returncode, json.loads(printed)["interrupted"]) == (1, True)
        assert json.loads((tmp_path / "found/result.json").read_text())["verdict"] == "leak"


def test_a_past_failure_is_tried_first_unless_a_seed_is_given(tmp_path):
    name = "metadata-ready-checked-after-consensus"
    first = pdsim.fuzz(name, seed=1)
    assert first.findings[0].first_execution > 1
    assert pdsim.fuzz(name, examples=1).verdict == first.verdict
    assert pdsim.fuzz(name, examples=1, seed=1).finding is None
    assert len(list(tmp_path.glob("counterexamples/*"))) == 1


@pytest.mark.slow
def test_plans_are_strategies_that_shrink():
    quick = settings(database=None, derandomize=True, max_examples=100, deadline=None)
    least = find(plans("toy"), lambda plan: len(plan.workload.script) > 1, settings=quick)
    assert [each.input_tokens for each in least.workload.script] == [1, 1]
    once = settings(quick, phases=["generate"])
    assert (
        pdsim.run(
            find(faulted_plans("toy"), lambda plan: plan.faults, settings=once)
        ).result.verdict
        == "ok"
    )
