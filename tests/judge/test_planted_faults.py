"""Every check of the judge fails on a fault that was planted for it."""

import pytest

from pdsim.core.request import sample_rid
from pdsim.judge.histogram import Histogram
from pdsim.report.terminal import render_finding
from tests.support import simulate, with_patch

TP2 = {"prefill": {"tp_size": 2}, "decode": {"tp_size": 2}}
PLANTED = {
    "a slot is not returned": (
        "leak",
        "prefill leaks slots",
        "class P(PrefillScheduler):\n def release_slot(self, req): pass",
    ),
    "the router does not tell the clients of an end": (
        "deadlock",
        "the clients wait for the router",
        "class R(Router):\n def submit(self, request):\n"
        "  self.on_request_end = None; super().submit(request)",
    ),
    "a probe is repeated without a pause": (
        "livelock",
        "decode calls the bootstrap server in a tight loop",
        "class R(KVReceiver):\n async def look_up(self, replica):\n"
        "  while True: await self.probe(replica)",
    ),
    "a room is not closed": (
        "leak",
        "decode leaks rooms",
        "class R(KVReceiver):\n def close(self, req): pass",
    ),
    "pages are freed twice": (
        "corruption",
        "decode freed pages that were already free",
        "class M(DecodeMemory):\n def release(self, req):\n"
        "  self.pool.give(req.rid, req.pages); super().release(req)",
    ),
    "pages are handed out twice": (
        "corruption",
        "decode was given pages that are still in use",
        "class M(DecodeMemory):\n def allocate(self, req, tokens):\n"
        "  self.pool._starts[0] = 0; super().allocate(req, tokens)",
    ),
    "KV is not sent": (
        "corruption",
        "decode reads memory that was never written",
        "class S(KVSender):\n def start_kv(self, chunk): return []",
    ),
    "KV is sent to the wrong place": (
        "corruption",
        "decode reads KV of another position",
        "class S(KVSender):\n def start_kv(self, chunk):\n"
        "  (first, count), = chunk.pages\n"
        "  chunk.pages = ((first + 1, count - 1), (first, 1))\n"
        "  return super().start_kv(chunk)",
    ),
    "decode starts from the wrong token": (
        "corruption",
        "wrong token",
        "class D(DecodeScheduler):\n def join(self, req): req.last_token += 1; super().join(req)",
    ),
    "the output is cut short": (
        "corruption",
        "wrong number of tokens",
        "class D(DecodeScheduler):\n def commit(self, req):\n"
        "  super().commit(req); req.final_kv_tokens -= 1",
    ),
    "the client is answered before its last token": (
        "corruption",
        "wrong number of tokens",
        "class R(Router):\n def on_leg_ended(self, ended): self.resolve(ended.rid, 'completed')",
    ),
    "a timer runs out at once": (
        "stall",
        "decode's waiting timer runs out early",
        "class D(DecodeScheduler):\n def is_due(self, deadline_ns): return True",
    ),
    "one rank skips a vote": (
        "divergence",
        "decode: intake against transfer in a collective",
        "class D(DecodeScheduler):\n async def poll_transfer(self):\n"
        "  if self.is_leader: await super().poll_transfer()",
    ),
    "one rank orders its batch differently": (
        "divergence",
        "prefill: different batches in a forward pass",
        "class B(PrefillBatcher):\n def order_waiting(self):\n"
        "  return list(super().order_waiting())[:: 1 if self.scheduler.is_leader else -1]",
    ),
    "one rank waits for a signal that never comes": (
        "deadlock",
        "blocked: ",
        "class D(DecodeScheduler):\n async def schedule(self):\n"
        "  if self.waiting and not self.is_leader: await self.host.signal('never').wait()\n"
        "  return await super().schedule()",
    ),
    "nothing leaves the waiting queue": (
        "deadlock",
        "stuck in: decode.waiting",
        "class D(DecodeScheduler):\n def join(self, req): pass",
    ),
    "a request goes round and round": (
        "livelock",
        "stuck in: decode.waiting",
        "class D(DecodeScheduler):\n def join(self, req):\n"
        "  self.move(req, 'decode.running'); self.move(req, 'decode.waiting')",
    ),
    "the answer is never sent": (
        "deadlock",
        "a request is lost",
        "class R(Router):\n def on_leg_ended(self, ended): pass",
    ),
    "only a timeout ends the wait": (
        "stall",
        "prefill moves only by its bootstrap timeout",
        "class D(DecodeScheduler):\n async def preallocate(self): pass",
    ),
    "a request that fits is turned away": (
        "stall",
        "a request was rejected for no fault",
        "class D(DecodeScheduler):\n def screen(self, req): return 'no'",
    ),
    "a patch raises": (
        "crash",
        "ZeroDivisionError in commit",
        "class D(DecodeScheduler):\n def commit(self, req): 1 / 0",
    ),
    "a patch awaits asyncio": (
        "crash",
        "TypeError in __sleep0",
        "class D(DecodeScheduler):\n async def preallocate(self):\n"
        "  import asyncio; await asyncio.sleep(0)",
    ),
    "a patch's own invariant fails": (
        "leak",
        "invariant: one at a time",
        "class D(DecodeScheduler):\n def check_invariants(self):\n"
        "  if len(self.running) > 1: self.violate('leak', 'one at a time')",
    ),
}


def finding_of(folder, name, **keys):
    patches = with_patch(folder, PLANTED[name][2])
    return simulate([(0, 8, 4), (0, 6, 4)], patches=patches, **TP2 | keys).result.finding


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(tmp_path, name):
    finding = finding_of(tmp_path, name)
    assert finding.verdict == PLANTED[name][0]
    assert finding.mechanism.startswith(PLANTED[name][1])


def test_the_same_scenario_passes_unpatched():
    assert simulate([(0, 8, 4), (0, 6, 4)], **TP2).result.verdict == "ok"


def test_an_abort_that_the_router_ignores_is_found_unless_it_came_too_late(tmp_path):
    def verdict(point, tokens):
        patches = with_patch(tmp_path, "class R(Router):\n def abort(self, request_id): pass")
        faults = [{"kind": "abort", "request": 0, "when": {"point": point}}]
        timing = {"prefill_ms": 20, "decode_ms": 20}
        result = simulate([(0, 8, tokens)], patches=patches, faults=faults, timing=timing).result
        assert not result.notes
        return result.verdict

    assert verdict("decode.running", 12) == "leak"
    assert verdict("decode.running", 2) == "ok"


def test_a_dp_group_that_announces_too_few_tokens_diverges(tmp_path):
    source = "class P(PrefillScheduler):\n def token_count(self, batch): return int(bool(batch))"
    prefill = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
    run = simulate([(0, 8, 4)], patches=with_patch(tmp_path, source), prefill=prefill)
    assert run.result.finding.mechanism == "prefill: more tokens than announced in a forward pass"


@pytest.mark.parametrize("model", ["toy", "llama-3.1-8b"])
def test_a_host_copy_holds_only_the_tokens_that_were_asked_for(tmp_path, model):
    source = """
    class D(DecodeScheduler):
        async def retract(self, req):
            req.kv_tokens -= 1
            await super().retract(req)
            req.kv_tokens += 1
    """
    keys = {"model": model, "decode": {"max_total_tokens": 100, "num_reserved_decode_tokens": 0}}
    script = [(0, 10, 60)] * 4
    assert simulate(script, **keys).result.verdict == "ok"
    run = simulate(script, patches=with_patch(tmp_path, source), **keys)
    assert run.result.verdict == "corruption"


def test_a_write_that_copied_anothers_kv_names_that_request(tmp_path):
    source = """
    class P(PrefillScheduler):
        async def poll_inflight(self):
            for req in self.inflight.values():
                self.batcher.release(req)
            await super().poll_inflight()
    """
    finding = simulate(
        [(0, 8, 4), (0.1, 8, 4)],
        patches=with_patch(tmp_path, source),
        prefill={"disable_radix_cache": True},
        faults=[{"kind": "delay_write", "request": 0, "by_ms": 500}],
    ).result.finding
    assert (finding.verdict, finding.requests) == ("corruption", [0, 1])
    assert "written by a forward pass for request 1 on prefill0/rank0" in finding.details[2]


def test_a_sample_is_named_and_not_numbered(tmp_path):
    source = """
    class B(PrefillBatcher):
        def order_waiting(self):
            return list(super().order_waiting())[:: -1 if self.scheduler.place.rank else 1]
    """
    script = [{"input_tokens": 8, "output_tokens": 2, "samples": 2}]
    run = simulate(script, patches=with_patch(tmp_path, source), **TP2)
    text = render_finding(run.result.finding)
    assert "(0 sample 1, 0, 8)" in text
    assert str(sample_rid(0, 1)) not in text


def test_provenance_needs_no_tokens(tmp_path):
    assert finding_of(tmp_path, "KV is not sent", model="llama-3.1-8b").verdict == "corruption"


def test_a_deadlock_says_who_waits_for_whom_and_where(tmp_path):
    finding = finding_of(tmp_path, "one rank waits for a signal that never comes")
    waits = {wait.waiter: wait for wait in finding.waits}
    assert waits["decode0/rank0"].waits_for == ("decode0/rank1",)
    assert waits["decode0/rank1"].stack[-1] == "planted.py:6 in schedule"
    assert any("ranks first differed" in line for line in finding.details)


def test_a_starved_request_says_what_it_holds_and_needs(tmp_path):
    stuck = finding_of(tmp_path, "nothing leaves the waiting queue").stuck[0]
    assert (stuck.holds, stuck.needs) == ("8 pages", "a place in the running batch")


def test_a_patch_that_never_yields_is_stopped_and_named(tmp_path, monkeypatch):
    monkeypatch.setattr("pdsim.sim.runaway._CPU_LIMIT_S", 0.2)
    source = "class D(DecodeScheduler):\n def commit(self, req):\n  while True: pass"
    finding = simulate([(0, 8, 4)], patches=with_patch(tmp_path, source)).result.finding
    assert finding.verdict == "livelock"
    assert "without yielding" in finding.summary and "planted.py:6" in finding.summary


def test_a_timeout_behind_work_that_progresses_is_no_finding():
    decode = {"max_total_tokens": 400, "num_reserved_decode_tokens": 0}
    run = simulate([(0, 100, 300), (0.1, 350, 4)], decode=decode, timeouts={"bootstrap_s": 1})
    assert (run.result.verdict, run.result.completed, run.result.failed) == ("ok", 1, 1)


def test_a_budget_that_runs_out_is_no_pass(monkeypatch):
    monkeypatch.setattr("pdsim.sim.run.simulate.__defaults__", (True, 1000, True))
    result = simulate([(0, 8, 4), (9, 8, 4)], literal=True).result
    assert result.verdict == "inconclusive"


def test_a_ramp_of_gaps_is_close_to_its_single_gaps():
    ramp, singly = Histogram(), Histogram()
    ramp.add_ramp(7_000_000, 700, 5000, 3)
    for step in range(5000):
        singly.add(7_000_000 + 700 * step, 3)
    assert ramp.mean() == pytest.approx(singly.mean())
    assert singly.quantile(0.99) == pytest.approx(7_000_000 + 700 * 4950, rel=0.002)
    assert ramp.quantile(0.99) == pytest.approx(singly.quantile(0.99), rel=0.002)


def test_arrivals_that_the_history_has_forgotten_were_still_told(monkeypatch):
    monkeypatch.setattr("pdsim.judge.history._PAGES_KEPT", 1)
    assert simulate([(0, 8, 40)] * 60).result.verdict == "ok"
