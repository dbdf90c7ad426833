"""Turns timings into a hardware profile, and a profile into its file."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.keys import ROLES
from pdsim.core.problems import BadKey
from pdsim.core.timings import BatchTiming, Timings, TransportTimings, WriteTiming
from pdsim.importers.benchmarks.served import Served
from pdsim.scenario.calibration import Calibration, Reach, Residual, checksum_of, shape_of
from pdsim.scenario.convert import convert
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.document import parse
from pdsim.scenario.hardware import (
    AllReduceFit,
    Efficiency,
    Hardware,
    Overhead,
    Tiles,
    TransportFit,
    bundled_hardware,
    for_own_executor,
    load_hardware,
)
from pdsim.scenario.model_config import load_model
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import CostScale, Scenario, Side
from pdsim.scenario.topology import Layout
from pdsim.scenario.workload_schema import WorkloadKeys
from pdsim.study.calibrate.checks import with_warnings
from pdsim.study.calibrate.engine_fit import fit_engine
from pdsim.study.calibrate.fit import fit_forward, fit_sum, slowness
from pdsim.study.calibrate.served_fit import fit_served
from pdsim.study.calibrate.terms import TERMS
from pdsim.study.calibrate.throttle import fit_throttle

_FEWEST_SHAPES = 3
_FASTEST_GB_PER_S = 1e5  # where size made no difference that could be measured
_PLAUSIBLE_SLOWNESS = (0.9, 200)  # beyond these, timings are not of this model on this GPU
_CARD_OFFSET_US = 1000
_HEADING = "# Written by `pdsim calibrate`. To edit it by hand, remove the checksum.\n"


def build_profile(
    scenario: Scenario,
    timings: Timings,
    served: Sequence[Served] = (),
    say: Callable[[str], None] = lambda step: None,
) -> Hardware:
    if timings.batches or not served:
        _check(scenario, timings)
    base, has_datasheet = _base(scenario, timings)
    residuals: dict[str, Residual] = {}
    all_reduce = _all_reduce(timings, residuals) or base.all_reduce
    deployment = _deployment(scenario, timings, replace(base, all_reduce=all_reduce))
    if has_datasheet and not timings.backend and timings.batches:
        _check_plausible(deployment, timings)
    throttle, batches, determined = None, timings.batches, list(TERMS)
    if not timings.backend:
        fitted, forward_residuals, determined = fit_engine(deployment, batches)
    else:
        if timings.backend == "gpu":
            throttle, batches = fit_throttle(batches)
        fitted, forward_residuals = fit_forward(
            deployment, batches, timings.token_multiple, has_datasheet
        )
    fitted = fitted if has_datasheet else _with_reached_peaks(fitted)
    model, tp_size = deployment.model, deployment.layouts["prefill"].tp_size
    device = timings.device.name if timings.device else base.name
    overhead = _host_overhead(fitted.overhead, timings, tp_size, residuals)
    transports = _transports(timings, residuals)
    profile = replace(
        fitted,
        name=f"{base.name}-{model.name}",
        origin="measured",
        efficiency=_within_limits(fitted.efficiency),
        description=f"{device}, calibrated for {model.name} from {timings.source}.",
        host_copy_gb_per_s=timings.host_copy_gb_per_s or base.host_copy_gb_per_s,
        overhead=overhead,
        throttle=throttle,
        transports=transports,
        calibration=Calibration(
            source=timings.source,
            backend=timings.backend,
            date=timings.date,
            software=timings.software,
            device=device,
            model=model.name,
            model_shape=shape_of(model),
            tp_size=tp_size,
            reach=_reach(timings.batches),
            residuals=forward_residuals | residuals,
            undetermined=tuple(term for term in TERMS if term not in determined),
        ),
    )
    if served:
        serving = replace(scenario, workload=WorkloadKeys(), engine=profile.engine, timing=None)
        profile = fit_served(resolve(serving), profile, served, say)
    return with_warnings(profile, has_datasheet)


def dump_profile(hardware: Hardware) -> str:
    """Defaults are written out too, so that a later pdsim's defaults cannot change a profile."""

    def dump(data: dict[str, Any]) -> str:
        return yaml.safe_dump(data, sort_keys=False, default_flow_style=None, width=100)

    body = dump(_plain(replace(hardware, checksum=None)))
    return f"{_HEADING}checksum: {checksum_of(parse(body, 'the profile')[0])}\n{body}"


def _plain(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item not in (None, "")}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _check(scenario: Scenario, timings: Timings) -> None:
    shape = shape_of(load_model(scenario))
    if timings.model_shape not in ("", shape):
        raise InputError(
            f"the timings are of another model ({timings.model_shape}) than the scenario's "
            f"({shape}); name the scenario that they were measured with"
        )
    shapes = {(t.kind, t.batch_size, t.new_tokens, t.cached_tokens) for t in timings.batches}
    if len(shapes) < _FEWEST_SHAPES:
        raise InputError(
            f"{timings.source} gave {len(shapes)} shapes of batch, and a fit needs at least "
            f"{_FEWEST_SHAPES}; time more batch sizes and lengths"
        )


def _base(scenario: Scenario, timings: Timings) -> tuple[Hardware, bool]:
    """The profile to start from, and whether its peaks are those of the measured device."""
    base, device = load_hardware(scenario.hardware), timings.device
    has_datasheet = device is None
    if device:
        words = re.split(r"\W+", device.name.lower())
        for each in (base, *map(load_hardware, bundled_hardware())):
            if each.name.split("-")[0] in words and not each.calibration:
                base, has_datasheet = each, True
                break
        else:
            name = "cpu" if timings.backend == "cpu" else "-".join(filter(None, words))
            base = replace(base, name=name, fp8_tflops=None, multicast=False)
        base = replace(
            base,
            memory_gb=device.memory_gb or base.memory_gb,
            compute_capability=device.compute_capability or base.compute_capability,
        )
    if base.calibration:  # of which only the peaks carry over
        base = _uncalibrated(base)
    if timings.backend:
        return for_own_executor(base), has_datasheet
    is_sglangs = any(batch.clock != "device" for batch in timings.batches)
    if is_sglangs and scenario.engine not in (None, "sglang"):
        raise BadKey(("engine",), f"{timings.source} is not {scenario.engine}'s; remove this key")
    engine = "sglang" if is_sglangs else scenario.engine or base.engine or "sglang"
    return replace(base, engine=engine), has_datasheet


def _uncalibrated(profile: Hardware) -> Hardware:
    """A fit starts from the bundled profile that this one came from, if there is one."""
    plain = replace(profile, tiles=Tiles(), engines={}, calibration=None)
    for name in bundled_hardware():
        if profile.name.startswith(f"{name}-"):
            origin = load_hardware(name)
            kept = ("name", "efficiency", "kernels", "overhead", "engine", "all_to_all")
            return replace(plain, **{key: getattr(origin, key) for key in kept})
    return replace(plain, efficiency=Efficiency(), overhead=Overhead())


def _deployment(scenario: Scenario, timings: Timings, hardware: Hardware) -> Deployment:
    """All that a cost model reads."""
    layouts = {role: Layout.of(scenario.side(role)) for role in ROLES}
    if timings.tp_size:
        layouts = dict.fromkeys(layouts, Layout(1, timings.tp_size, 1, 1))
    elif scenario.colocated:
        layouts["prefill"] = layouts["decode"]
        shape = {name: getattr(scenario.decode, name) for name in Side.__struct_fields__}
        scenario = replace(scenario, prefill=replace(scenario.prefill, **shape))
    scenario = replace(scenario, timing=None, engine=hardware.engine, cost_scale=CostScale())
    return Deployment(scenario, load_model(scenario), hardware, (), layouts, {})


def _check_plausible(deployment: Deployment, timings: Timings) -> None:
    ratio, (least, most) = slowness(deployment, timings.batches), _PLAUSIBLE_SLOWNESS
    if not least <= ratio <= most:
        raise InputError(
            f"{timings.source} took {ratio:.2g} times as long as {deployment.model.name} would at "
            f"the peaks of {deployment.hardware.name}; check the units, and that the scenario has "
            "the model, tp_size and hardware that gave them"
        )


def _with_reached_peaks(fitted: Hardware) -> Hardware:
    """Without a datasheet, the best rates that the device reached stand for its peaks."""
    shares = fitted.efficiency
    kv_memory = shares.kv_memory or shares.memory
    compute, memory = max(shares.matmul, shares.attention), max(shares.memory, kv_memory)
    relative = Efficiency(
        shares.matmul / compute,
        shares.attention / compute,
        shares.memory / memory,
        kv_memory / memory,
    )
    return replace(
        fitted,
        bf16_tflops=fitted.bf16_tflops * compute,
        memory_gb_per_s=fitted.memory_gb_per_s * memory,
        efficiency=relative,
    )


def _within_limits(shares: Efficiency) -> Efficiency:
    return Efficiency(*(min(max(share, 1e-6), 2.0) for share in msgspec.structs.astuple(shares)))


def _host_overhead(
    overhead: Overhead, timings: Timings, tp_size: int, residuals: dict[str, Residual]
) -> Overhead:
    if timings.tick_us is not None:
        # One measurement cannot part an iteration from its votes, so they keep their ratio.
        assumed = Overhead()
        scale = timings.tick_us / (assumed.tick_us + assumed.control_us * math.log2(tp_size))
        overhead = replace(overhead, tick_us=assumed.tick_us * scale)
        if tp_size > 1:
            overhead = replace(overhead, control_us=assumed.control_us * scale)
    if launches := [(t, t.launch_ms * 1e3) for t in timings.batches if t.launch_ms]:
        rows = [(1, t.batch_size, _prefill_tokens(t)) for t, _ in launches]
        (fixed, request, token), residuals["launch"] = fit_sum(rows, [us for _, us in launches])
        overhead = replace(
            overhead, launch_us=fixed, launch_request_us=request, launch_token_us=token
        )
    return replace(overhead, turn_us=timings.turn_us or 0)


def _transports(timings: Timings, residuals: dict[str, Residual]) -> dict[str, TransportFit]:
    fits = {}
    for name, transport in timings.transports.items():
        if writes := transport.writes:
            rows = [(1, write.pieces, write.size_bytes) for write in writes]
            costs, residuals[name] = fit_sum(rows, [write.time_ms * 1e3 for write in writes])
            write_us, piece_us, byte_us = costs
            wait_us = min(write_us, _card_wait_us(transport))
            speeds = (transport.message_us, write_us - wait_us, piece_us, _gb_per_s(byte_us))
            fits[name] = TransportFit(*speeds, wait_us, *_card_costs(writes))
    return fits


def _card_wait_us(transport: TransportTimings) -> float:
    if transport.idle_card_ms is None:
        return 0
    first = transport.writes[0]
    busy_ms = statistics.median(
        write.time_ms
        for write in transport.writes
        if (write.size_bytes, write.pieces) == (first.size_bytes, first.pieces)
    )
    return max(0, busy_ms - transport.idle_card_ms) * 1e3


def _card_costs(writes: list[WriteTiming]) -> list[float]:
    shared = [write for write in writes if write.card_ms is not None]
    if not shared:
        return []
    # Each is a difference of noisy times, often near zero, so errors are weighed beside an offset.
    totals_us = [max(write.card_ms or 0, 0) * 1e3 + _CARD_OFFSET_US for write in shared]
    (card_us, per_gb_us), _ = fit_sum([(1, write.size_bytes / 1e9) for write in shared], totals_us)
    return [max(0, card_us - _CARD_OFFSET_US), per_gb_us]


def _all_reduce(timings: Timings, residuals: dict[str, Residual]) -> tuple[AllReduceFit, ...]:
    groups = defaultdict(list)
    for timing in timings.all_reduces:
        groups[timing.ranks, timing.algorithm].append(timing)
    fits = []
    for (ranks, algorithm), calls in groups.items():
        rows, times_us = [(1, call.size_bytes) for call in calls], [call.time_us for call in calls]
        (latency_us, byte_us), residuals[f"{algorithm} on {ranks}"] = fit_sum(rows, times_us)
        keys = {"ranks": ranks, "latency_us": latency_us, "gb_per_s": _gb_per_s(byte_us)}
        # On a CPU, gloo stands where NCCL would.
        named = {} if algorithm == "gloo" else {"algorithm": algorithm}
        fits.append(convert(keys | named, AllReduceFit))
    return tuple(fits)


def _gb_per_s(byte_us: float) -> float:
    return 1 / max(byte_us * 1e3, 1 / _FASTEST_GB_PER_S)


def _prefill_tokens(timing: BatchTiming) -> int:
    return timing.batch_size * timing.new_tokens if timing.kind == "prefill" else 0


def _reach(batches: list[BatchTiming]) -> Reach:
    prefills = [batch for batch in batches if batch.kind == "prefill"]
    decodes = [batch for batch in batches if batch.kind == "decode"]
    return Reach(
        prefill_tokens=max(map(_prefill_tokens, prefills), default=0),
        prefill_context=max((t.cached_tokens + t.new_tokens for t in prefills), default=0),
        decode_batch_size=max((t.batch_size for t in decodes), default=0),
        decode_context=max((t.batch_size * (t.cached_tokens + 1) for t in decodes), default=0),
    )
