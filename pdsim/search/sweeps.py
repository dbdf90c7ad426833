"""Disturbances that are tried in turn, since they are too telling to leave to chance."""

from collections import Counter
from collections.abc import Hashable, Iterator
from random import Random

from msgspec.structs import replace

from pdsim.scenario import faults
from pdsim.scenario.schema import Scenario
from pdsim.search.execution import Execution


def stragglers(parent: Execution) -> Iterator[Scenario]:
    """Each request's KV in turn comes last of all, so the others run without its memory."""
    scenario, run_ms = parent.scenario, 1 + parent.events[-1][0] // 1_000_000
    starts = parent.visits.get("prefill.write", []) + parent.visits.get("decode.read", [])
    written = dict.fromkeys(request for _, _, request in starts)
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
