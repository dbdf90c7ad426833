"""`pdsim validate`: the same requests, simulated and real."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pdsim.backends import find_backend
from pdsim.core.errors import InputError
from pdsim.core.problems import BadKey
from pdsim.core.request import Workload
from pdsim.core.result import Result, RunOptions
from pdsim.scenario.colocated import refuse_colocated
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.scenario.workload_schema import Scripted, WorkloadKeys
from pdsim.study.validate.compare import Tolerances, compare_metrics, compare_stages, figures_of
from pdsim.study.validate.measured import (
    Measured,
    are_alike,
    label_of,
    read_benchmarks,
    tells_its_workload,
    totals_of,
)
from pdsim.study.validate.rebuild import rebuild
from pdsim.study.validate.result import Comparison, Validation
from pdsim.study.validate.server import server_notes
from pdsim.workloads import open_workload, workload_notes
from pdsim.workloads.scripted import Script

_WARM_UP_REQUESTS, _WARM_UP_OUTPUT_TOKENS = 6, 4
_NOISY_TOLERANCES = 3


@dataclass(frozen=True)
class RealRuns:
    backend: str = "gpu"
    transport: str | None = None
    repeats: int = 3
    timeout_s: float | None = None
    pool: Any = None  # a WarmRanks that outlives this validation, to spare starting ranks again


def validate(
    scenario: Scenario,
    real: RealRuns,
    measured_file: Path | None,
    tolerances: Tolerances,
    say: Callable[[str], None],
) -> Validation:
    deployment = resolve(scenario)
    if measured_file:
        return _against_file(deployment, measured_file, real.transport, tolerances, say)
    refuse_colocated(scenario, "a real run")
    _check_real(deployment, real)
    choose = import_module("pdsim_backends.requirements").choose_transport
    transport = choose(real.backend, real.transport).name
    predicted = _simulate_own_workload(deployment, transport)
    measured = Measured.of(real.backend, _run_real(deployment, real, say))
    return _compared(deployment, predicted, measured, real.transport, tolerances)


def _against_file(
    deployment: Deployment,
    file: Path,
    transport: str | None,
    tolerances: Tolerances,
    say: Callable[[str], None],
) -> Validation:
    of_file: list[str] = []
    benchmarks, validations = read_benchmarks(file, of_file), []
    for number, measured in enumerate(benchmarks, 1):
        if len(benchmarks) > 1:
            say(f"benchmark {number} of {len(benchmarks)}")
        predicted = _predict(deployment, measured, file, transport or measured.transport)
        validation = _compared(deployment, predicted, measured, transport, tolerances)
        validation.notes += of_file
        if run := measured.served:
            if all(row.tolerance is None for row in validation.metrics):
                raise InputError(f"{file}:{run.line}: it has no latency or throughput to compare")
            validation.benchmark = label_of(run)
            validation.notes += server_notes(run, deployment.scenario)
        validations.append(validation)
    if len(validations) == 1:
        return validations[0]
    shown = next((each for each in validations if each.verdict != "ok"), validations[0])
    return replace(shown, benchmarks=validations)


def _predict(
    deployment: Deployment, measured: Measured, file: Path, transport: str | None
) -> Result:
    """The scenario's own workload serves if it can say more than the file, and agrees with it."""
    scenario, run = deployment.scenario, measured.served
    keys, can_rebuild = scenario.workload, run is not None and tells_its_workload(run)
    is_richer = keys.script is not None or keys.trace is not None or keys.turns != 1
    notes = []
    if is_richer or not can_rebuild:
        predicted = _simulate_own_workload(deployment, transport)
        is_whole = all(each.verdict == "ok" for each in (predicted, *measured.results))
        if not is_whole or are_alike(totals_of(predicted), measured.totals):
            return predicted
        describe = "{:,} requests of {:,} input and {:,} output tokens".format
        notes.append(
            f"{file} measured {describe(*measured.totals)}, but the scenario completes "
            + describe(*totals_of(predicted))
        )
    if run is None or not can_rebuild:
        raise InputError(f"{notes[0]}; give the scenario the same workload")
    workload = rebuild(run, scenario, deployment.model.vocab_size)
    unscripted = replace(scenario, workload=WorkloadKeys())  # a run is audited against its script
    predicted = _simulate(replace(deployment, scenario=unscripted), workload, transport)
    predicted.notes[:0] = notes
    return predicted


def _compared(
    deployment: Deployment,
    predicted: Result,
    measured: Measured,
    transport: str | None,
    tolerances: Tolerances,
) -> Validation:
    metrics = compare_metrics(figures_of(predicted), measured.figures, tolerances)
    troubled = next((run for run in (*measured.results, predicted) if run.verdict != "ok"), None)
    is_close = all(row.passed for row in metrics if row.tolerance is not None)
    notes = _notes(deployment, predicted, measured) + _noise_notes(metrics)
    if measured.served and not are_alike(totals_of(predicted)[:1], measured.totals[:1]):
        is_close = False
        notes.append(
            f"the scenario completes {predicted.completed:,} of the {measured.totals[0]:,} "
            "requests that the server did"
        )
    return Validation(
        verdict=troubled.verdict if troubled else "ok" if is_close else "mismatch",
        finding=troubled.finding if troubled else None,
        backend=measured.backend,
        transport=measured.transport or transport,
        hardware=deployment.hardware.name,
        metrics=metrics,
        stages=compare_stages(figures_of(predicted), measured.figures),
        predicted=predicted,
        measured=measured.results,
        notes=notes,
    )


def _simulate(deployment: Deployment, workload: Workload, transport: str | None) -> Result:
    is_timed = transport in deployment.hardware.transports
    options = RunOptions(transport=transport if is_timed else None)
    run = find_backend("sim")(deployment, workload, options)
    result = run.result
    result.notes[:0] = workload_notes(workload)
    if transport and not is_timed:
        result.notes.append(f"the profile has no timings of {transport}, so `link` stands for it")
    if reason := next((each.reason for each in run.requests if each.reason), ""):
        result.notes.append(f"the first request that did not complete: {reason}")
    return result


def _simulate_own_workload(deployment: Deployment, transport: str | None) -> Result:
    result = _simulate(deployment, open_workload(deployment.scenario), transport)
    if result.verdict == "ok" and not result.completed:
        raise InputError("no request completes, so there is nothing to compare; try `pdsim run`")
    return result


def _check_real(deployment: Deployment, real: RealRuns) -> None:
    if real.backend not in ("cpu", "gpu"):
        raise InputError(
            f"real runs are on cpu or gpu, not {real.backend!r}; for another engine, give its "
            "bench_serving result with --measured"
        )
    if real.repeats < 1:
        raise InputError(f"there must be at least one real run, not {real.repeats}")
    device = import_module("pdsim_backends.calibration.device").describe_device(real.backend)
    hardware, scenario = deployment.hardware, deployment.scenario
    calibration = hardware.calibration
    if calibration and calibration.backend and calibration.device != device.name:
        raise BadKey(
            ("hardware",),
            f"{hardware.name} was calibrated on {calibration.device}, and this machine has "
            f"{device.name}; run `pdsim calibrate --backend {real.backend}` here",
        )
    if scenario.shared_card and any(side.tp_size > 1 for side in deployment.layouts.values()):
        raise BadKey(
            ("shared_card",),
            "a TP group cannot take turns on one card, since its ranks wait for each other; "
            "set tp_size to 1, or use a GPU for each rank",
        )
    if real.backend == "gpu" and device.count < len(deployment.places) and not scenario.shared_card:
        raise BadKey(
            ("shared_card",),
            f"{len(deployment.places)} ranks on {device.count} GPU would slow each other in ways "
            "that are not modelled; set shared_card: true, so that they take turns",
        )


def _run_real(deployment: Deployment, real: RealRuns, say: Callable[[str], None]) -> list[Result]:
    """Up to the first that is not ok. The ranks stay alive, but each run starts from empty."""
    options = RunOptions(transport=real.transport, timeout_s=real.timeout_s)
    scenario, results = deployment.scenario, []
    with ExitStack() as stack:
        pool = real.pool or stack.enter_context(
            import_module("pdsim_backends.run").open_ranks(real.backend)
        )
        say("starting the ranks and warming them")
        faultless = replace(deployment, scenario=replace(scenario, faults=()))
        warm_up = pool.run(faultless, _warm_up(scenario), options).result
        if warm_up.verdict != "ok":
            return [warm_up]
        for repeat in range(real.repeats):
            say(f"real run {repeat + 1} of {real.repeats}")
            results.append(pool.run(deployment, open_workload(scenario), options).result)
            if results[-1].verdict != "ok":
                break
    return results


def _warm_up(scenario: Scenario) -> Script:
    """A transport's first write to a peer opens the connection, which no later one pays for."""
    count = max(_WARM_UP_REQUESTS, scenario.prefill.replicas * scenario.decode.replicas)
    first = [each.request for each in islice(open_workload(scenario).arrivals(), count)]
    return Script(
        tuple(
            Scripted(input_tokens=request.input_tokens, output_tokens=_WARM_UP_OUTPUT_TOKENS)
            for request in first
        )
    )


def _notes(deployment: Deployment, predicted: Result, measured: Measured) -> list[str]:
    hardware, notes = deployment.hardware, list(predicted.notes)
    if not hardware.calibration and not deployment.scenario.timing:
        notes.append(f"{hardware.name} is not calibrated; run `pdsim calibrate` for a closer fit")
    elif hardware.calibration and hardware.calibration.backend and not measured.results:
        notes.append(
            f"{hardware.name} was calibrated on pdsim's own executor; for another engine, "
            "use `pdsim calibrate --from` with its timings"
        )
    return list(dict.fromkeys(notes + [note for run in measured.results for note in run.notes]))


def _noise_notes(metrics: list[Comparison]) -> list[str]:
    return [
        f"the real runs differ by {row.spread:.0%} in {row.name}, so it proves little; "
        "use more requests or a quieter machine"
        for row in metrics
        if row.tolerance and row.spread and row.spread > _NOISY_TOLERANCES * row.tolerance
    ]
