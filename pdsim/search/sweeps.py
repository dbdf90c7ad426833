"""Disturbances that are tried in turn, since they are too telling to leave to chance."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from random import Random
from typing import TypeVar

from msgspec.structs import replace

from pdsim.scenario import faults
from pdsim.scenario.schema import Scenario
from pdsim.search.execution import Execution

T = TypeVar("T")


def least_tried(
    named: Iterable[tuple[Hashable, T]], most: int, tried: Counter[Hashable], random: Random
) -> Iterator[T]:
    choices = list(named)
    random.shuffle(choices)
    for name, choice in sorted(choices, key=lambda each: tried[each[0]])[:most]:
        tried[name] += 1
        yield choice


def stragglers(parent: Execution) -> Iterator[Scenario]:
    """Each request's KV in turn comes last of all, so the others run without its memory."""
    scenario, run_ms = parent.scenario, 1 + parent.events[-1][0] // 1_000_000
    written = dict.fromkeys(request for _, _, request in parent.transfer_starts)
    for request in written if len(written) > 1 else ():
        late = faults.DelayWrite(request=request, by_ms=run_ms)
        yield replace(scenario, faults=(*scenario.faults, late))


def abort_sweep(parent: Execution, random: Random) -> Iterator[Scenario]:
    """The same run with one abort, for each queue that some request was seen to enter."""
    for queue in parent.deployment.life_cycle.queues:
        if queue.is_abortable and (visits := parent.visits.get(queue.name)):
            request = random.choice(visits)[2]
            abort = faults.Abort(request=request, when=faults.Anchor(queue.name, request))
            yield replace(parent.scenario, faults=(*parent.scenario.faults, abort))


def queue_sweep(
    parent: Execution, kinds: tuple[str, ...], tried: Counter[Hashable], quota: int
) -> Iterator[Scenario]:
    """While a request waits in a queue: its client leaves, or one rank's timers all run out, by a
    jump of its clock or by a long pause. Each is tried `quota` times for each queue in a search.
    """
    scenario, timeouts = parent.scenario, parent.scenario.timeouts
    long_ms = round(1100 * max(scenario.prefill_timeout_s, timeouts.waiting_s), 1)
    for queue, (_, node, request) in dict(sorted(parent.stays)).items():
        place, when = parent.deployment.place(node), faults.Anchor(queue, request)
        role, replica, rank = place.role, place.replica, place.rank
        for fault in (
            faults.Abort(when=when, request=request),
            faults.ClockSkew(when=when, role=role, replica=replica, rank=rank, by_ms=long_ms),
            faults.Pause(when=when, role=role, replica=replica, for_ms=long_ms),
        ):
            key = "sweep", queue, fault.__struct_config__.tag
            if key[2] in kinds and tried[key] < quota:
                tried[key] += 1
                yield replace(scenario, faults=(*scenario.faults, fault))


def rare_point_sweep(
    parent: Execution, kinds: tuple[str, ...], tried: Counter[Hashable], quota: int
) -> Iterator[Scenario]:
    """A client leaves just as its request reaches a rare point, `quota` times for each point."""
    scenario = parent.scenario
    for point in parent.deployment.life_cycle.rare_points if "abort" in kinds else ():
        request = parent.visits[point][0][2] if point in parent.visits else -1
        if request >= 0 and tried["sweep", point] < quota:
            tried["sweep", point] += 1
            abort = faults.Abort(request=request, when=faults.Anchor(point, request))
            yield replace(scenario, faults=(*scenario.faults, abort))
