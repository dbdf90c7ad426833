"""Starts ranks, runs the microbenchmarks on them, and gathers the timings."""

import datetime
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import msgspec
from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.timings import AllReduceTiming, BatchTiming, Timings, TransportTimings
from pdsim.scenario.calibration import shape_of
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Decode, Prefill, Scenario
from pdsim.scenario.workload_schema import WorkloadKeys
from pdsim_backends.calibration.bench import Span
from pdsim_backends.calibration.device import describe_device
from pdsim_backends.calibration.host_loop import time_host_loop
from pdsim_backends.calibration.transfers import with_card_time
from pdsim_backends.launch.process import RankLost
from pdsim_backends.requirements import choose_transport
from pdsim_backends.warm_ranks import WarmRanks

_PROGRAMS = "pdsim_backends.calibration.programs"
_USUAL_TRANSPORTS = {
    "cpu": ("gloo", "mooncake"),
    "gpu": ("symm-mem", "mooncake-intra", "mooncake", "nccl"),
}
_TIMEOUT_S = 180


def measure(
    scenario: Scenario, backend: str, transports: Sequence[str], say: Callable[[str], None]
) -> Timings:
    """With no `transports`, each of the usual ones that works here."""
    deployment = resolve(_one_of_each(scenario))
    if deployment.model.is_toy:
        raise InputError("the toy model's speed means nothing; calibrate a real model's shape")
    device, notes = describe_device(backend), []
    for name in transports:
        choose_transport(backend, name)
    timings: Timings | None = None
    measured: dict[str, TransportTimings] = {}
    with WarmRanks(backend) as pool:
        for name in dict.fromkeys(transports or _USUAL_TRANSPORTS[backend]):
            say(f"timing {name}" if timings else f"timing forward passes, the host and {name}")
            try:
                found = _call(pool, deployment, "measure", name, timings is None)
            except InputError as error:
                if transports:
                    raise
                notes.append(f"{name} was left out: {str(error).splitlines()[0]}")
                failure = error
                continue
            prefill, decode = found["prefill0/rank0"], found["decode0/rank0"]
            measured[name] = with_card_time(
                msgspec.convert(prefill["transport"], TransportTimings),
                msgspec.convert(prefill["write_spans"], list[Span]),
                msgspec.convert(decode["step_spans"], list[Span]),
            )
            if timings is None:
                timings = _forward_timings(prefill, decode)
                timings = time_host_loop(pool, deployment, name, timings, decode["takes_turns"])
        if timings is None:
            raise failure
        all_reduces = []
        for ranks in (2, 4, 8):
            if ranks <= device.count:
                say(f"timing all-reduce on {ranks} GPUs")
                all_reduces += time_all_reduce(pool, ranks)
    if device.count == 1:
        notes.append("collectives need several GPUs, so they keep the base profile's figures")
    return replace(
        timings,
        backend="gpu" if backend == "gpu" else "cpu",
        date=datetime.date.today().isoformat(),
        software=f"torch {version('torch')}",
        device=device,
        model_shape=shape_of(deployment.model),
        tp_size=deployment.layouts["prefill"].tp_size,
        transports=measured,
        all_reduces=all_reduces,
        notes=notes,
    )


def time_all_reduce(pool: WarmRanks, ranks: int) -> list[AllReduceTiming]:
    deployment = resolve(Scenario(model="toy", prefill=Prefill(tp_size=ranks)))
    found = _call(pool, deployment, "measure_all_reduce", "gloo")
    return msgspec.convert(found["prefill0/rank0"], list[AllReduceTiming])


def _call(
    pool: WarmRanks, deployment: Deployment, program: str, transport: str, argument: Any = None
) -> dict[str, Any]:
    try:
        return pool.call(deployment, f"{_PROGRAMS}:{program}", transport, argument, _TIMEOUT_S)
    except TimeoutError:
        cause = f"the ranks did not finish in {_TIMEOUT_S} s"
    except RankLost as lost:
        last_line = lost.traceback.rstrip().rpartition("\n")[2] or "its process ended"
        cause = f"{deployment.name(lost.rank.node)} failed ({last_line})"
    raise InputError(f"while timing over {transport}, {cause}; try `pdsim doctor`")


def _one_of_each(scenario: Scenario) -> Scenario:
    """One prefill and one decode replica, alike, and nothing that would disturb them."""
    tp_size = max(scenario.prefill.tp_size, scenario.decode.tp_size)
    sides = {
        role: kind(
            tp_size=tp_size,
            max_total_tokens=side.max_total_tokens,
            mem_fraction_static=side.mem_fraction_static,
            all_reduce=side.all_reduce,
            max_running_requests=256,
        )
        for role, kind, side in (
            ("prefill", Prefill, scenario.prefill),
            ("decode", Decode, scenario.decode),
        )
    }
    plain = {"scheduler": "reference", "patches": (), "faults": (), "timing": None}
    return replace(scenario, workload=WorkloadKeys(), **sides, **plain)


def _forward_timings(prefill: dict[str, Any], decode: dict[str, Any]) -> Timings:
    prefills, decodes = (
        msgspec.convert(x["batches"], list[BatchTiming]) for x in (prefill, decode)
    )
    gap_ms = decode["lone_gap_ms"]
    prefills = [replace(t, time_ms=max(t.time_ms - gap_ms, t.time_ms / 2)) for t in prefills]
    return Timings(
        source="pdsim's executor",
        batches=prefills + decodes,
        token_multiple=prefill["token_multiple"],
        host_copy_gb_per_s=decode["host_copy_gb_per_s"],
    )
