"""What a patch declares, what it is laid over, and what it costs."""

from pathlib import Path

import pytest

import pdsim
from pdsim import InputError
from pdsim.core import events
from tests.support import Log, simulate, with_patch

CASES = Path(__file__).parents[1] / "cases" / "false_passes" / "patches.py"
RETRACTING = {"max_total_tokens": 28, "num_reserved_decode_tokens": 0, "clip_max_new_tokens": 1}


def patches(*names):
    return [f"{CASES}:{name}" for name in names]


def test_the_pipeline_loop_reaches_a_patch_of_poll_inflight():
    result = simulate([(0, 8, 4)], prefill={"pp_size": 2}, patches=patches("RaisesOnPoll")).result
    assert result.finding.mechanism == "RuntimeError in poll_inflight"


def test_a_patch_may_replace_what_the_scheduler_replaces():
    keys = {"scheduler": "sglang-0.5.23", "decode": RETRACTING}
    plain = simulate([(0, 4, 14)] * 2, **keys).result
    patched = simulate([(0, 4, 14)] * 2, patches=patches("SameVictim"), **keys).result
    assert (patched.verdict, patched.digest) == ("ok", plain.digest)
    assert patched.retractions


def test_private_helpers_that_would_collide_are_refused():
    with pytest.raises(InputError, match="LimitA and LimitB each have their own `_limit`"):
        simulate([(0, 8, 4)], patches=patches("LimitA", "LimitB"))
    assert simulate([(0, 8, 4)], patches=patches("LimitA")).result.verdict == "ok"


def with_state(folder, name):
    folder.mkdir(exist_ok=True)
    source = f"class D(DecodeScheduler):\n def setup(self):\n  super().setup()\n  self.{name} = 0"
    return with_patch(folder, source)


@pytest.mark.parametrize("name", ["count", "_count"])
def test_state_that_would_collide_is_refused(tmp_path, name):
    both = with_state(tmp_path / "a", name) + with_state(tmp_path / "b", name)
    with pytest.raises(InputError, match=f"each have their own `{name}`"):
        simulate([(0, 8, 4)], patches=both)


def test_a_private_name_of_the_scheduler_is_refused(tmp_path):
    with pytest.raises(InputError, match="Planted and Intake each have their own `_inbox`"):
        simulate([(0, 8, 4)], scheduler="sglang-base", patches=with_state(tmp_path, "_inbox"))


def test_overwriting_the_engines_state_is_noted(tmp_path):
    [note] = simulate([(0, 8, 4)], patches=with_state(tmp_path, "last_batch_size")).result.notes
    assert "Planted.D.setup overwrites the scheduler's own `last_batch_size`" in note


PARKS = """
    class Decode(DecodeScheduler):
        def join(self, req):
            self.move(req, "decode.parked")
            super().join(req)
    queues = (Queue("decode.parked", "It waits.", (DECODE_RUNNING,)),)
"""


@pytest.mark.parametrize(
    ("moves", "verdict", "notes"),
    [("None", "ok", 1), ("()", "corruption", 0), ('((DECODE_WAITING, "decode.parked"),)', "ok", 0)],
)
def test_a_patch_is_held_to_the_moves_that_it_declares(tmp_path, moves, verdict, notes):
    patch = with_patch(tmp_path, f"{PARKS}    moves = {moves}")
    result = simulate([(0, 8, 4)], patches=patch).result
    assert (result.verdict, len(result.notes)) == (verdict, notes)


def test_a_move_to_no_queue_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"decode\.attic"):
        simulate(
            [(0, 8, 4)], patches=with_patch(tmp_path, 'moves = [(DECODE_WAITING, "decode.attic")]')
        )


def decode_launches(patch):
    log, script = Log(), [(0, 8, 60), (0.01, 8, 30)]
    keys = {"patches": patch, "timing": {"prefill_ms": 1, "decode_ms": 1}}
    run, literal = simulate(script, observers=[log], **keys), simulate(script, literal=True, **keys)
    assert run.requests == literal.requests
    return len(log.of(events.Launched, kind="decode"))


def passing_on(part, piece):
    return f"class P({part}):\n def {piece}(self, *a):\n  return super().{piece}(*a)"


@pytest.mark.parametrize(
    ("source", "keeps_multi_steps"),
    [
        (passing_on("DecodeScheduler", "setup"), True),
        (passing_on("DecodeScheduler", "commit"), True),
        (passing_on("DecodeMemory", "pick_victim"), True),
        (passing_on("PrefillBatcher", "order_waiting"), True),
        (passing_on("DecodeScheduler", "next_step"), False),
        (passing_on("DecodeScheduler", "finish"), False),
        (passing_on("Scheduler", "check_invariants"), False),
        ("class P(DecodeScheduler):\n def setup(self):\n  self.launch = self.launch", False),
    ],
)
def test_a_patch_loses_only_the_shortcuts_that_rest_on_its_pieces(
    tmp_path, source, keeps_multi_steps
):
    launches = decode_launches(with_patch(tmp_path, source))
    assert launches < 20 if keeps_multi_steps else launches >= 59


@pytest.mark.parametrize(("declares", "ranks"), [(True, 2), (False, 8)])
def test_a_slice_stands_for_a_group_only_by_declaration(tmp_path, declares, ranks):
    log, sides = Log(), {role: {"tp_size": 4} for role in ("prefill", "decode")}
    patch = with_patch(
        tmp_path, f"treats_ranks_alike = {declares}\n{passing_on('DecodeScheduler', 'join')}"
    )
    simulate(
        None, "workload.requests=1", model="llama-3.1-8b", patches=patch, observers=[log], **sides
    )
    assert len({node for _, node, _ in log.of(events.Moved)}) == ranks


def test_a_search_simulates_every_rank(tmp_path):
    source = """
    treats_ranks_alike = True
    class Decode(DecodeScheduler):
        def join(self, req):
            assert self.place.rank == 0
            super().join(req)
    """
    scenario = {"patches": with_patch(tmp_path, source), "fuzz": {"max_faults": 0}}
    keys = ["prefill.tp_size=2", "decode.tp_size=2", "fuzz.ranges={model: [llama-3.1-8b]}"]
    assert pdsim.fuzz(scenario, keys, examples=10, out=tmp_path).verdict == "crash"


def test_a_patch_may_bring_its_own_transfer_pair():
    log, patch = Log(), f"{Path(__file__).with_name('prefill_first.py')}:PrefillFirst"
    run = simulate([(0, 8, 4), (0, 5, 3)], patches=[patch], observers=[log])
    assert run.result.verdict == "ok"
    assert run.result.tokens_digest == simulate([(0, 8, 4), (0, 5, 3)]).result.tokens_digest
    order = [event.queue for _, _, event in log.of(events.Moved, rid=0)]
    assert order.index("prefill.inflight") < order.index("decode.prealloc")
