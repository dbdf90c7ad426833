import json
import subprocess
import sys

import pytest

import pdsim
from pdsim import InputError
from pdsim.search.execution import execute
from pdsim.search.explore import Budget, Explorer
from tests.support import with_patch

SLOT_LEAK = """
class Prefill(PrefillScheduler):
    def release_slot(self, req):
        if req.queue != "prefill.quarantine":
            super().release_slot(req)
        if req.input_tokens > 10**6:
            print("never")
"""
LOST_COPY = """
class Decode(DecodeScheduler):
    def drop_host_copy(self, req):
        req.host_copy = None
"""


def patched(folder, *sources):
    patches = []
    for source in sources:
        (own := folder / str(len(source))).mkdir(exist_ok=True)
        patches += with_patch(own, source)
    return {"model": "toy", "patches": patches}


def test_the_reference_survives_a_slice_of_all_topologies():
    result = pdsim.assert_no_findings("all-topologies", examples=400)
    assert (result.executions, result.cut_off) == (400, 0)
    assert {"decode_pool_full", "cancel_during_write", "decode.retracted"} <= set(result.reached)
    assert set(result.reached).isdisjoint(result.not_reached)


def test_a_counterexample_is_small_and_replays_in_a_fresh_process(tmp_path):
    result = pdsim.fuzz(patched(tmp_path, SLOT_LEAK), examples=1000, out=tmp_path)
    [bug] = result.findings
    assert (result.verdict, bug.requests) == ("leak", 1) and bug.faults <= 1
    command = [sys.executable, "-m", *result.finding.replay.split(), "--json"]
    replay = subprocess.run(command, capture_output=True, timeout=120)
    assert replay.returncode == 1
    assert [json.loads(replay.stdout)[key] for key in ("verdict", "digest")] == ["leak", bug.digest]
    assert pdsim.run(result.counterexample, ["patches=[]"]).result.verdict == "ok"
    assert json.loads((tmp_path / "result.json").read_text())["executions"] == result.executions


def test_a_case_that_will_not_shrink_gives_way_to_a_small_one(tmp_path):
    source = """
    class Decode(DecodeScheduler):
        def release_slot(self, req):
            if req.request.id != 5 and req.request.input_tokens != 13:
                super().release_slot(req)
    """
    crowd = {"workload": {"script": [{"input_tokens": 2, "output_tokens": 1}] * 6}}
    scenario = pdsim.load(patched(tmp_path, source) | crowd)

    def requests(**keys):
        [case] = Explorer(scenario, Budget(examples=1, **keys)).run().cases.values()
        return len(case.scenario.workload.script)

    assert (requests(most_executions_for_a_small_case=0), requests()) == (6, 1)


def test_a_wrong_token_is_found_with_a_model_that_has_none(tmp_path):
    source = "class Decode(DecodeScheduler):\n def note_tokens(self, reqs, tokens): pass"
    scenario = patched(tmp_path, source) | {"model": "llama-3.1-8b"}
    result = pdsim.fuzz(scenario, examples=2000, out=tmp_path)
    assert result.finding.mechanism == "wrong token"
    assert pdsim.load(result.counterexample).model == "toy"


def test_a_bug_that_another_way_of_recovery_hides_is_found(tmp_path):
    """Decode never asks after its metadata. That shows only if the failure's status is lost too."""
    source = """
    class Receiver(KVReceiver):
        def cancel(self, req):
            if req.room in self.transfers and self.transfers[req.room].unanswered:
                super().cancel(req)
    """
    result = pdsim.fuzz(patched(tmp_path, source), examples=1500, out=tmp_path)
    kinds = {fault.__struct_config__.tag for fault in pdsim.load(result.counterexample).faults}
    assert result.verdict == "leak"
    assert "lose_message" in kinds and len(kinds) == 2


def test_the_same_seed_gives_the_same_search():
    def events(seed):
        return pdsim.fuzz({"model": "toy"}, examples=40, seed=seed).events_per_execution

    assert events(1) == events(1) != events(2)


def test_against_sorts_findings_and_lists_lines_that_never_ran(tmp_path):
    def statuses(scenario, base):
        result = pdsim.fuzz(scenario, examples=300, against=base, out=tmp_path)
        # Once its slots have run out, a leak shows as a stall too.
        leaks = [bug for bug in result.findings if bug.finding.verdict == "leak"]
        return result, {bug.finding.mechanism: bug.status for bug in leaks}

    old, both = patched(tmp_path, LOST_COPY), patched(tmp_path, LOST_COPY, SLOT_LEAK)
    result, found = statuses(both, old)
    assert found == {"prefill leaks slots": "new", "decode leaks host_copies": "already there"}
    assert (result.verdict, result.lines_not_run) == ("leak", ["planted.py:10"])
    result, found = statuses(old, both)
    assert found == {"prefill leaks slots": "fixed", "decode leaks host_copies": "already there"}
    assert result.verdict == "ok"


def test_the_test_helper_fails_with_the_finding(tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)leak: .*replay: pdsim run"):
        pdsim.assert_no_findings(patched(tmp_path, SLOT_LEAK), out=tmp_path)


def test_an_interrupt_keeps_the_best_case_so_far(tmp_path):
    failures = []

    def interrupted(scenario, with_tokens):
        if failures:
            raise KeyboardInterrupt
        execution = execute(scenario, with_tokens)
        failures.extend([scenario] * bool(execution.finding))
        return execution

    scenario = pdsim.load(patched(tmp_path, SLOT_LEAK))
    found = Explorer(scenario, Budget(examples=1000), interrupted).run()
    assert found.was_interrupted
    assert [case.scenario for case in found.cases.values()] == failures


def test_a_run_that_is_cut_off_makes_the_search_inconclusive(tmp_path):
    source = """
    class Decode(DecodeScheduler):
        async def poll_transfer(self):
            while True:
                await self.host.sleep(1)
    """
    result = pdsim.fuzz(patched(tmp_path, source), examples=1, out=tmp_path)
    assert (result.verdict, result.cut_off) == ("inconclusive", 1)


def test_the_topology_stays_unless_it_is_given_a_range():
    def seen(**keys):
        search = Explorer(pdsim.load({"decode": {"tp_size": 2}, **keys}), Budget()).executions()
        return [next(search).scenario for _ in range(150)]

    assert {each.decode.tp_size for each in seen()} == {2}
    drawn = seen(
        fuzz={"ranges": {"decode.tp_size": [1, 4], "page_size": [2]}, "fault_kinds": ["abort"]}
    )
    assert {(each.decode.tp_size, each.page_size) for each in drawn} == {(1, 2), (4, 2)}
    assert {type(fault).__name__ for each in drawn for fault in each.faults} == {"Abort"}


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"fault_kinds": ["abrot"]}, "did you mean abort"),
        ({"ranges": {"decode.tp_sise": [1]}}, "did you mean tp_size"),
        ({"ranges": {"decode.tp_size": [0]}}, "tp_size"),
        ({"ranges": {"decode.tp_size": [3]}}, "no combination can run"),
        ({"ranges": {"workload.requests": [1]}}, "cannot be given a range"),
    ],
)
def test_a_bad_fuzz_block_is_refused(block, message):
    with pytest.raises(InputError, match=message):
        pdsim.fuzz({"model": "toy", "fuzz": block}, examples=5)
