"""What every PD deployment must live through, tried in turn on an outside engine.

Each takes two or three moves in the right order. The simulator is fast enough to come upon them,
but an engine gets a few hundred executions in all.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from random import Random

from msgspec.structs import replace

from pdsim.core.keys import ROLES
from pdsim.core.pages import round_up
from pdsim.scenario import faults
from pdsim.scenario.fuzz_keys import FuzzKeys
from pdsim.scenario.schema import Scenario, Timing
from pdsim.scenario.workload_schema import Scripted
from pdsim.search.execution import Execution
from pdsim.search.keys import with_keys
from pdsim.search.sweeps import least_tried

Ordeal = tuple[Hashable, tuple[faults.Fault, ...]]  # by name

_PER_PLAN = 3  # of the late writes, and of the outages
_QUEUED_KEYS = frozenset({"decode.max_running_requests", "prefill.max_total_tokens"})
_STEPS_IN_A_TIMER = 4  # of a long answer
# In lengths of the longest timer. The first may yet pay for the outage, but the second must not.
_PROBES_AFTER = (1.2, 3.6)


def ordeals(
    parent: Execution,
    kinds: tuple[str, ...],
    keys: FuzzKeys,
    tried: Counter[Hashable],
    random: Random,
) -> Iterator[Scenario]:
    """The few that have been tried least."""
    scenario, writes = parent.scenario, parent.visits.get("prefill.write")
    if not writes:
        return
    request = random.choice(writes)[2]

    def choose(candidates: Iterator[Ordeal], most: int) -> Iterator[tuple[faults.Fault, ...]]:
        allowed = [
            (("ordeal", name), added)
            for name, added in candidates
            if len(added) <= keys.max_faults
            and all(fault.__struct_config__.tag in kinds for fault in added)
        ]
        return least_tried(allowed, most, tried, random)

    for added in choose(_late_writes(parent, request), _PER_PLAN):
        yield replace(scenario, faults=added)
    probed = _with_probes(parent, request, keys)
    for added in choose(_outages(parent, request, random), _PER_PLAN):
        yield replace(probed, faults=added)
    if keys.max_requests >= 3 and _QUEUED_KEYS.isdisjoint(keys.ranges or ()):
        for added in choose(_outages_while_queued(parent), 1):
            yield replace(_with_a_long_queue(parent, request), faults=added)


def _late_writes(parent: Execution, request: int) -> Iterator[Ordeal]:
    """One part of a transfer comes after the rest, or after its client has given up."""
    timing, timeouts = parent.scenario.timing or Timing(), parent.scenario.timeouts
    late_ms = timing.prefill_ms + 2.5 * timing.decode_ms
    yield "metadata", (faults.DelayWrite(request=request, part="metadata", by_ms=late_ms),)
    for role, key in zip(ROLES, ("rank", "to_rank"), strict=True):
        size = parent.deployment.layouts[role].world_size
        for rank in range(size) if size > 1 else ():
            late = faults.DelayWrite(request=request, by_ms=late_ms)
            yield (key, rank), (replace(late, **{key: rank}),)
    abort = faults.Abort(request=request, when=faults.Anchor("prefill.write", request))
    for name, by_ms in (("briefly", late_ms), ("past a timer", 1100 * timeouts.waiting_s)):
        yield name, (faults.DelayWrite(request=request, by_ms=round(by_ms, 1)), abort)


def _outages(parent: Execution, request: int, random: Random) -> Iterator[Ordeal]:
    stays = sorted(queue for queue, visit in parent.stays if visit[2] == request)
    when = faults.Anchor(random.choice(stays) if stays else "prefill.write", request)
    timeouts = parent.scenario.timeouts
    unheard_ms = 1000 * timeouts.heartbeat_interval_s * (timeouts.heartbeat_max_failures + 2)
    yield "write", (faults.FailWrite(request=request),)
    yield "partition", (faults.Partition(when=when, role="prefill", for_ms=unheard_ms),)
    for role in ROLES:
        yield ("leg", role), (faults.LoseLeg(request=request, role=role),)
        for name, after_ms in (("unnoticed", 5.0), ("noticed", unheard_ms)):
            yield (name, role), (faults.Crash(when=when, role=role, restart_after_ms=after_ms),)


def _with_probes(parent: Execution, request: int, keys: FuzzKeys) -> Scenario:
    """Later requests, which show damage that has outlasted the fault."""
    scenario, timeouts = parent.scenario, parent.scenario.timeouts
    script = scenario.workload.script or ()
    timer_s = max(timeouts.bootstrap_s, timeouts.waiting_s, timeouts.heartbeat_interval_s * 4)
    like = replace(script[request], output_tokens=2, max_new_tokens=None, samples=1)
    end_s = parent.events[-1][0] / 1e9
    probes = [replace(like, at_s=round(end_s + each * timer_s, 3)) for each in _PROBES_AFTER]
    script = (*script, *probes[: max(0, keys.max_requests - len(script))])
    return replace(scenario, workload=replace(scenario.workload, script=script))


def _outages_while_queued(parent: Execution) -> Iterator[Ordeal]:
    """Whatever keeps a waiting request alive is held up until its timer has run out."""
    timer_s = parent.scenario.timeouts.waiting_s
    at_s, for_ms = round(0.8 * timer_s, 3), round(1100 * timer_s, 1)
    yield "queued, cut off", (faults.Partition(at_s=at_s, role="prefill", for_ms=for_ms),)
    for role in ROLES:
        yield ("queued, paused", role), (faults.Pause(at_s=at_s, role=role, for_ms=for_ms),)


def _with_a_long_queue(parent: Execution, request: int) -> Scenario:
    """A request waits behind a long answer for three timers, and another needs prefill's pages."""
    scenario, timer_s = parent.scenario, parent.scenario.timeouts.waiting_s
    tokens = (scenario.workload.script or ())[request].input_tokens
    script = (
        Scripted(0, 1, 3 * _STEPS_IN_A_TIMER),
        Scripted(round(0.3 * timer_s, 3), tokens, 2),
        Scripted(round(2.2 * timer_s, 3), tokens, 2),
    )
    pool_tokens = round_up(tokens + 8, scenario.page_size)  # engines keep a few back
    changes = {
        "workload.script": script,
        "timing.decode_ms": 1000 * timer_s / _STEPS_IN_A_TIMER,
        "prefill.max_total_tokens": pool_tokens,
        "decode.max_total_tokens": 4 * pool_tokens + 16 * scenario.page_size,
        "decode.max_running_requests": 1,
    }
    return with_keys(scenario, changes)
