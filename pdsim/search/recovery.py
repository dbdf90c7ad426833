"""Pairs of faults that are tried in turn: one breaks a request, and one hinders the recovery.

A scheduler has several ways to recover, so a broken one shows only when the others are taken away.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from random import Random

from msgspec.structs import replace

from pdsim.core.events import FaultStarted
from pdsim.core.keys import ROLES
from pdsim.scenario import faults
from pdsim.scenario.schema import Scenario, Timing
from pdsim.search.execution import Execution
from pdsim.search.keys import with_keys
from pdsim.search.sweeps import least_tried

_SETBACKS_PER_BREAKAGE = 3
_MOMENT_MS = 5


def broken(
    parent: Execution, kinds: tuple[str, ...], tried: Counter[Hashable], random: Random
) -> Iterator[Scenario]:
    """The undisturbed run, with the breakage that has been tried least."""
    if transfers := parent.transfer_starts:
        request = random.choice(transfers)[2]
        allowed = [(_name(each), each) for each in _breakages(parent, request) if _is(each, kinds)]
        for fault in least_tried(allowed, 1, tried, random):
            yield replace(parent.scenario, faults=(fault,))


def hindered(
    parent: Execution, kinds: tuple[str, ...], tried: Counter[Hashable], random: Random
) -> Iterator[Scenario]:
    """A run of `broken`, with each of the setbacks that its breakage has met least."""
    scenario = parent.scenario
    [breakage] = scenario.faults
    struck_ns = [at_ns for at_ns, _, event in parent.events if type(event) is FaultStarted]
    if parent.finding or not struck_ns:
        return
    script = scenario.workload.script or ()
    earliest = min(range(len(script)), key=lambda index: script[index].at_s)
    request = getattr(breakage, "request", earliest)
    choices = [
        ((_name(breakage), _name(each)), replace(scenario, faults=(breakage, each)))
        for each in _setbacks(parent, request, struck_ns[0])
        if _is(each, kinds)
    ]
    choices += [
        ((_name(breakage), when), _arriving(scenario, request, at_s))
        for when, at_s in _awkward_times_s(parent).items()
    ]
    yield from least_tried(choices, _SETBACKS_PER_BREAKAGE, tried, random)


def _breakages(parent: Execution, request: int) -> Iterator[faults.Fault]:
    yield faults.FailWrite(request=request)
    yield faults.FailWrite(request=request, part="metadata")
    late_ms = round(500 * parent.scenario.timeouts.late_write_s)
    yield faults.TimeoutWrite(request=request, by_ms=max(1, late_ms))
    yield faults.FailLookup(times=3)
    for role in ROLES:
        yield faults.LoseLeg(request=request, role=role)
        yield faults.DelayLeg(request=request, role=role, by_ms=2 * _MOMENT_MS)
    for message in _between_sides(parent):
        yield faults.LoseMessage(request=request, message=message)


def _setbacks(parent: Execution, request: int, struck_ns: int) -> Iterator[faults.Fault]:
    """They begin where the request first left its usual path, or else where it last waited."""
    timing = parent.scenario.timing or Timing()
    rare_points = parent.deployment.life_cycle.rare_points
    noticed = [
        (at_ns, point)
        for point in rare_points
        for at_ns, _, about in parent.visits.get(point, ())
        if about == request and at_ns >= struck_ns
    ]
    stays = [(at_ns, queue) for queue, (at_ns, _, about) in parent.stays if about == request]
    marks = sorted(noticed)[:1] or sorted(stays)[-1:]
    when = faults.Anchor(marks[0][1], request) if marks else None
    late_ms = 2 * timing.prefill_ms + 4.5 * timing.decode_ms
    yield faults.DelayMessage(request=request, message="abort", by_ms=late_ms)
    for message in _between_sides(parent):
        yield faults.LoseMessage(request=request, message=message, when=when)
    nodes = {node for _, (_, node, about) in parent.stays if about == request}
    replicas = {(place.role, place.replica) for place in map(parent.deployment.place, nodes)}
    for role, replica in sorted(replicas):
        yield faults.Crash(role=role, replica=replica, when=when, after_ms=2)


def _awkward_times_s(parent: Execution) -> dict[str, float]:
    """For an arrival: when the tasks that watch over requests rest, or are just about to look."""
    scenario, waiting_s = parent.scenario, parent.scenario.timeouts.waiting_s
    rested_s = parent.events[-1][0] / 1e9 + 2.5 * max(scenario.prefill_timeout_s, waiting_s)
    return {"after a rest": rested_s, "before a look": max(0, waiting_s - _MOMENT_MS / 1000)}


def _arriving(scenario: Scenario, request: int, at_s: float) -> Scenario:
    script = list(scenario.workload.script or ())
    script[request] = replace(script[request], at_s=round(at_s, 3))
    return with_keys(scenario, {"workload.script": tuple(script)})


def _between_sides(parent: Execution) -> list[str]:
    return [name for name, side in parent.deployment.life_cycle.messages.items() if side]


def _is(fault: faults.Fault, kinds: tuple[str, ...]) -> bool:
    return fault.__struct_config__.tag in kinds


def _name(fault: faults.Fault) -> Hashable:
    return type(fault), *(getattr(fault, key, None) for key in ("part", "role", "message"))
