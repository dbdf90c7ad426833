"""Disturbances that are tried in turn, since they are too telling to leave to chance."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from random import Random
from typing import TypeVar

from msgspec.structs import replace

from pdsim.core.events import Acquired
from pdsim.core.pages import round_up
from pdsim.core.request import request_of
from pdsim.scenario import faults
from pdsim.scenario.fuzz_keys import FuzzKeys
from pdsim.scenario.schema import Scenario, Timing
from pdsim.scenario.workload_schema import Scripted
from pdsim.search.execution import Execution
from pdsim.search.keys import with_keys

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
    parent: Execution, kinds: tuple[str, ...], keys: FuzzKeys, tried: Counter[Hashable], quota: int
) -> Iterator[Scenario]:
    """A client leaves just as its request reaches a rare point, `quota` times for each point.

    The replica pauses there, so that it hears of the abort before it does anything else.
    """
    scenario, may_pause = parent.scenario, "pause" in kinds and keys.max_faults > 1
    for point in parent.deployment.life_cycle.rare_points if "abort" in kinds else ():
        _, node, request = parent.visits.get(point, [(0, 0, -1)])[0]
        if node and request >= 0 and tried["sweep", point] < quota:
            tried["sweep", point] += 1
            place, when = parent.deployment.place(node), faults.Anchor(point, request)
            pause = faults.Pause(when=when, role=place.role, replica=place.replica, for_ms=5)
            abort = faults.Abort(when=when, request=request)
            yield replace(scenario, faults=(*scenario.faults, abort, *[pause] * may_pause))


def crowd(parent: Execution, keys: FuzzKeys) -> Iterator[Scenario]:
    """Up to twice the requests, in a pool as much larger, so that a shortage has more victims."""
    scenario, pool_key = parent.scenario, "decode.max_total_tokens"
    script = scenario.workload.script or ()
    doubled = (script * 2)[: keys.max_requests]
    if len(doubled) > len(script) and pool_key not in (keys.ranges or ()):
        tokens = (scenario.decode.max_total_tokens or 0) * len(doubled) // len(script)
        changes = {"workload.script": doubled, pool_key: round_up(tokens, scenario.page_size)}
        yield with_keys(scenario, changes)


def stale_slot(parent: Execution) -> Iterator[Scenario]:
    """The first request to get a slot on decode that another has had gets its metadata late."""
    scenario, used = parent.scenario, set[object]()
    for _, node, event in parent.events:
        if type(event) is Acquired and event.pool == "slots":
            if (node, event.runs) in used and parent.deployment.place(node).role == "decode":
                by_ms = 2.5 * (scenario.timing or Timing()).decode_ms
                request = request_of(event.owner)
                late = faults.DelayWrite(request=request, part="metadata", by_ms=by_ms)
                yield replace(scenario, faults=(*scenario.faults, late))
                return
            used.add((node, event.runs))


def orphaned_transfer(parent: Execution, random: Random) -> Iterator[Scenario]:
    """A client leaves during a slow transfer, which lands while the next request is running."""
    if not parent.transfer_starts:
        return
    scenario, timing = parent.scenario, parent.scenario.timing or Timing()
    point = "decode.read" if "decode.read" in parent.visits else "prefill.write"
    tokens = (scenario.workload.script or ())[random.choice(parent.transfer_starts)[2]].input_tokens
    follower = Scripted(round(1.5 * timing.prefill_ms / 1000, 4), max(1, tokens // 2), 6)
    late = faults.DelayWrite(request=0, by_ms=1.5 * timing.prefill_ms + 2.5 * timing.decode_ms)
    abort = faults.Abort(request=0, when=faults.Anchor(point, 0))
    script = (Scripted(0, tokens, 1), follower)
    yield with_keys(replace(scenario, faults=(late, abort)), {"workload.script": script})
