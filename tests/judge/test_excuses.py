"""A fault excuses what it can cause, where it can reach, and nothing else."""

import pytest

from tests.support import simulate, with_patch

TIMEOUTS = {"bootstrap_s": 2, "waiting_s": 2, "heartbeat_interval_s": 0.5, "http_s": 0.2}
# Request 0 is on the first replica of each side, and request 1 on the second.
TWO_PAIRS = {"prefill": {"replicas": 2}, "decode": {"replicas": 2}}
MUTE = """
    class Sender(KVSender):
        def send(self, req, end_page, is_last):
            if req.rid:
                super().send(req, end_page, is_last)
"""
FAILS = """
    class Decode(DecodeScheduler):
        def commit(self, req):
            super().commit(req)
            if not req.rid:
                self.fail(req, "failed", "corrupt")
"""


def finding_of(folder, source, *faults, script=((0, 8, 4), (0, 8, 4)), **keys):
    patches = with_patch(folder, source)
    run = simulate(script, patches=patches, faults=list(faults), timeouts=TIMEOUTS, **keys)
    return run.result.finding


def delay(by_ms):
    return {"kind": "delay_message", "message": "destinations", "request": 0, "by_ms": by_ms}


def on(replica, kind, **keys):
    return {"kind": kind, "role": "prefill", "replica": replica, "at_s": 0.01, **keys}


@pytest.mark.parametrize("source", [MUTE, FAILS], ids=["timeout", "failure"])
@pytest.mark.parametrize(
    ("fault", "is_excused"),
    [
        (delay(10), False),
        (delay(1500), True),
        (on(0, "pause", for_ms=10), False),
        (on(0, "pause", for_ms=1500, at_s=0), True),
        (on(1, "pause", for_ms=1500), False),
        (on(0, "partition", for_ms=10), True),
        (on(1, "partition", for_ms=1500), False),
        (on(1, "crash"), False),
        (on(0, "clock_skew", by_ms=10), False),
        ({"kind": "fail_write", "request": 1}, False),
    ],
)
def test_in_proportion_and_within_reach(tmp_path, source, fault, is_excused):
    finding = finding_of(tmp_path, source, fault, **TWO_PAIRS)
    assert (finding and finding.verdict) == (None if is_excused else "stall")


def test_a_failed_write_excuses_no_wait_for_a_timer(tmp_path):
    source = """
    class Sender(KVSender):
        def on_write_failed(self, room, to):
            pass
    """
    finding = finding_of(tmp_path, source, {"kind": "fail_write", "request": 0})
    assert finding.mechanism.startswith("decode moves only by its waiting timeout")


def test_a_router_that_keeps_choosing_a_dead_replica_is_not_excused(tmp_path):
    source = """
    class Gateway(Router):
        def can_dispatch(self):
            return len(self.loads["prefill"]) == 2
    """
    finding = finding_of(tmp_path, source, on(1, "crash"), script=[(1, 8, 4)], **TWO_PAIRS)
    assert finding.mechanism == "a request failed for no fault: no replica is up"


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_an_abort_must_reach_both_workers(tmp_path, role):
    source = f"""
    class Gateway(Router):
        def abort_leg(self, rid, role, leg):
            if role != "{role}":
                super().abort_leg(rid, role, leg)
    """
    abort = {"kind": "abort", "request": 1, "at_s": 0.01}
    keys = {"script": [(0, 8, 100), (0, 8, 100)], "decode": {"max_total_tokens": 620}}
    keys["decode"] |= {"max_total_tokens": 600 if role == "prefill" else 2000}
    if role == "decode":
        abort["at_s"] = 0.1
    finding = finding_of(tmp_path, source, abort, **keys)
    assert finding.mechanism == f"an abort does not reach {role}"


@pytest.mark.parametrize(("late_ms", "is_found"), [(20, False), (1000, True)])
def test_memory_that_is_freed_long_after_its_reason(tmp_path, late_ms, is_found):
    source = f"""
    class Prefill(PrefillScheduler):
        def release_slot(self, req):
            self.host.spawn("reaper", self.reap(req))

        async def reap(self, req):
            await self.host.sleep({late_ms} * 10**6)
            self.kv.release_slot(req)
    """
    finding = finding_of(tmp_path, source)
    expected = "prefill holds memory long after its request has ended"
    assert (finding and finding.mechanism) == (expected if is_found else None)


FLUSH = {"kind": "flush_cache", "role": "prefill", "at_s": 0.5}


@pytest.mark.parametrize(
    ("source", "fault", "mechanism"),
    [
        (
            "def flush_cache(self): pass",
            FLUSH,
            "prefill keeps its cache though a flush was granted",
        ),
        (
            "def can_flush(self): return False",
            FLUSH,
            "prefill refuses flush_cache though it is idle",
        ),
        (
            "async def on_control(self, c): self.flush_cache(); await super().on_control(c)",
            FLUSH | {"kind": "health_check"},
            "prefill empties its pool though no flush was asked for",
        ),
        (
            "def close_transfer(self, req): self.emit(Released('rooms', req.rid))",
            FLUSH,
            "prefill never clears KVSender.rooms",
        ),
        (
            "def release(self, req): super().release(req); self.kv.cache.reset()",
            FLUSH | {"kind": "health_check"},
            "prefill loses pages",
        ),
    ],
)
def test_wrong_flushes_and_tables_that_only_grow(tmp_path, source, fault, mechanism):
    script = [(0, 8, 4), (1, 8, 4)]
    finding = finding_of(tmp_path, f"class P(PrefillScheduler):\n {source}", fault, script=script)
    assert finding.mechanism == mechanism


@pytest.mark.parametrize(
    ("event", "what"),
    [("Launched", "forward passes"), ("Moved", "moves between queues"), ("AbortSeen", "aborts")],
)
def test_a_judge_that_is_not_told_vouches_for_nothing(tmp_path, event, what):
    source = f"""
    class Rank(Scheduler):
        def setup(self):
            super().setup()
            tell = self.emit
            self.emit = lambda event: type(event).__name__ == "{event}" or tell(event)
    """
    abort = {"kind": "abort", "request": 1, "at_s": 0.2}
    finding = finding_of(tmp_path, source, abort, script=[(0, 8, 4), (0, 8, 100)])
    assert finding.verdict == "inconclusive"
    assert what in finding.mechanism


@pytest.mark.parametrize(
    ("piece", "needs"),
    [
        ("def fits(self, req, tokens): return False", "to be accepted by `fits`, which refused it"),
        (
            "def admit(self, req, spent): return False",
            "to be accepted by `admit`, which refused it",
        ),
        ("def has_row(self, size): return False", "a row; 0 are in use"),
        (
            "def tokens_needed(self, n): return n + 99 * bool(self.scheduler.waiting)",
            "107 tokens; 19 are available",
        ),
        ("def order_waiting(self): return []", "to be considered by `order_waiting`"),
    ],
)
def test_what_a_request_needs_comes_from_the_decision_that_refused_it(tmp_path, piece, needs):
    source = f"class B(PrefillBatcher):\n {piece}"
    finding = finding_of(tmp_path, source, script=[(0, 8, 4)], prefill={"max_total_tokens": 19})
    [stuck] = [each for each in finding.stuck if each.queue == "prefill.waiting"]
    assert stuck.needs.startswith(needs)


def test_a_timeout_does_not_excuse_a_failure_that_came_before_it(tmp_path):
    source = """
    class Gateway(Router):
        def submit(self, request):
            super().submit(request)
            self.resolve(request.id, "failed", "impatient")
    """
    late = {"kind": "delay_leg", "role": "decode", "request": 0, "by_ms": 10}
    finding = finding_of(tmp_path, source, late, script=[(0, 8, 4)])
    assert finding.mechanism == "a request failed for no fault: impatient"


@pytest.mark.parametrize(("at_s", "is_excused"), [(0.055, True), (0.3, False)])
def test_a_crash_of_prefill_excuses_nothing_once_decode_has_the_kv(tmp_path, at_s, is_excused):
    source = """
    class Prefill(PrefillScheduler):
        def answer(self, req, outcome, reason=""):
            pass
    """
    finding = finding_of(tmp_path, source, on(0, "crash", at_s=at_s), script=[(0, 8, 100)])
    assert (finding is None) == is_excused
