"""Times the scheduler's own loop, on one small decode batch whose device time is already known."""

import statistics
from itertools import pairwise

from msgspec.structs import replace

from pdsim.core.events import Event, Launched, Streamed
from pdsim.core.result import RunOptions
from pdsim.core.timings import Timings
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.resolve import resolve
from pdsim.scenario.workload_schema import Scripted, WorkloadKeys
from pdsim.workloads import open_workload
from pdsim_backends.warm_ranks import WarmRanks

_BATCH_SIZE, _CONTEXT, _STEPS = 8, 128, 96  # the context half-way; this shape is in the decode grid
_TIMEOUT_S = 60


def time_host_loop(
    pool: WarmRanks, deployment: Deployment, transport: str, timings: Timings, takes_turns: bool
) -> Timings:
    """An iteration lies between a step's tokens and the next launch. A turn costs what the steps
    take beyond their device time, which includes sharing the interpreter with the scheduler."""
    request = Scripted(input_tokens=_CONTEXT - _STEPS // 2, output_tokens=_STEPS)
    scenario = deployment.scenario
    decode = replace(
        scenario.decode, num_reserved_decode_tokens=0, max_running_requests=_BATCH_SIZE
    )
    scenario = replace(
        scenario, decode=decode, workload=WorkloadKeys(script=(request,) * _BATCH_SIZE)
    )
    leader = deployment.replica("decode", 0)[0].node
    steps: list[tuple[int, Event]] = []

    def observe(at_ns: int, node: int, event: Event) -> None:
        if node == leader and isinstance(event, Launched | Streamed):
            steps.append((at_ns, event))

    options = RunOptions(transport=transport, timeout_s=_TIMEOUT_S, observers=(observe,))
    pool.run(resolve(scenario), open_workload(scenario), options)
    ticks_ns = [
        later_ns - at_ns
        for (at_ns, event), (later_ns, later) in pairwise(steps)
        if isinstance(event, Streamed) and isinstance(later, Launched)
    ]
    if ticks_ns:
        timings = replace(timings, tick_us=statistics.median(ticks_ns) / 1e3)
    full_ns = [at for at, e in steps if isinstance(e, Streamed) and len(e.rids) == _BATCH_SIZE]
    device_ms = [
        each.time_ms
        for each in timings.batches
        if (each.kind, each.batch_size, each.cached_tokens) == ("decode", _BATCH_SIZE, _CONTEXT - 1)
    ]
    if takes_turns and len(full_ns) > 1 and device_ms:
        period_us = statistics.median(b - a for a, b in pairwise(full_ns)) / 1e3
        timings = replace(timings, turn_us=max(0, period_us - statistics.median(device_ms) * 1e3))
    return timings
