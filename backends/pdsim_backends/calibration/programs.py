"""What each rank runs during a calibration, in place of the engine."""

import statistics
import time
from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from pdsim.core.messages import Address
from pdsim.core.ports import RankPorts
from pdsim.core.timings import AllReduceTiming
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim_backends.calibration.bench import Bench
from pdsim_backends.calibration.forward import time_decodes, time_host_copy, time_prefills
from pdsim_backends.calibration.transfers import answer_transfers, time_transfers
from pdsim_backends.executors.llama.forward import token_multiple
from pdsim_backends.groups.coordinator import GroupCoordinator
from pdsim_backends.worker.resources import RankResources

_PREFILL_BUDGET_S, _DECODE_BUDGET_S, _WRITE_BUDGET_S = 30, 20, 3
_ALL_REDUCE_SIZES_BYTES = [2**power for power in range(13, 27)]
_GRAPH_CALLS = 50


async def measure(
    ports: RankPorts,
    place: Place,
    addresses: Mapping[int, Address],
    with_forward: bool,
    resources: RankResources,
    deployment: Deployment,
) -> Any:
    bench = Bench(ports, place, addresses, resources, deployment)
    found: dict[str, object] = {"takes_turns": bench.turns is not None}
    await bench.meet()
    if place.role == "prefill":
        if with_forward:
            async with bench.beside_decode():
                found["batches"] = await time_prefills(bench, _PREFILL_BUDGET_S)
            found["token_multiple"] = token_multiple(resources.device)
            await bench.meet()
        found["transport"], found["write_spans"] = await time_transfers(bench, _WRITE_BUDGET_S)
    else:
        if with_forward:
            await bench.keep_decoding()
            found["batches"], found["lone_gap_ms"] = await time_decodes(bench, _DECODE_BUDGET_S)
            found["host_copy_gb_per_s"] = await time_host_copy(bench)
            await bench.meet()
        found["step_spans"] = await answer_transfers(bench)
    bench.executor.close()
    return msgspec.to_builtins(found)


async def measure_all_reduce(
    ports: RankPorts, place: Place, addresses: Mapping[int, Address], resources: RankResources
) -> Any:
    """Over the TP group, by whichever algorithm it chooses for each size."""
    group, timings = resources.groups.tp, []
    for size_bytes in _ALL_REDUCE_SIZES_BYTES if group.size > 1 else ():
        tensor = torch.zeros(size_bytes // 2, dtype=torch.bfloat16, device=resources.device)
        group.all_reduces.clear()
        group.all_reduce(tensor)
        (algorithm,) = group.all_reduces
        time_us = _all_reduce_us(group, tensor)
        timings.append(AllReduceTiming(group.size, algorithm, size_bytes, time_us))
    return msgspec.to_builtins(timings)


def _all_reduce_us(group: GroupCoordinator, tensor: torch.Tensor) -> float:
    graph = None
    if tensor.is_cuda:
        # In a graph, as in a decode step: launching a small call takes longer than running it.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(_GRAPH_CALLS):
                group.all_reduce(tensor)
    times_s = []
    for _ in range(3):
        group.barrier()
        began_s = time.perf_counter()
        if graph:
            graph.replay()
            torch.cuda.synchronize()
        else:
            group.all_reduce(tensor)
        times_s.append(time.perf_counter() - began_s)
    return statistics.median(times_s) * 1e6 / (_GRAPH_CALLS if graph else 1)
