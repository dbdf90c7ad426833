"""Fitting the cost model to a machine, and testing it there."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pdsim.api.common import FilePath, delivering, deployable, prepare_out, store, with_seed
from pdsim.core.errors import InputError
from pdsim.report.store import REPORTED_FILES
from pdsim.scenario.hardware import Hardware
from pdsim.scenario.load import Source, load_scenario, open_scenario
from pdsim.scenario.schema import Scenario

if TYPE_CHECKING:
    from pdsim.study.validate.result import Validation


def calibrate(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    out: FilePath,
    backend: str = "gpu",
    transports: Iterable[str] = (),
    timings: FilePath | Iterable[FilePath] | None = None,
    seed: int | None = None,
    on_step: Callable[[str], None] = lambda step: None,
) -> Hardware:
    """Times the scenario's model here, or fits `timings`, and writes `out`/profile.yaml."""
    from pdsim.study.calibrate.run import calibrate

    # Unchecked, since its hardware may be an old calibration that this one is to replace.
    loaded = load_scenario(scenario, with_seed(overrides, seed), validate=False)
    if not isinstance(loaded, Scenario):
        raise InputError("this is a protocol scenario; name a serving one, such as quickstart")
    names = [timings] if isinstance(timings, str | os.PathLike) else timings or ()
    files = [Path(name) for name in names]
    return calibrate(loaded, backend, list(transports), files, Path(out), on_step)


def validate(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    backend: str = "gpu",
    transport: str | None = None,
    measured: FilePath | None = None,
    runs: int = 3,
    tolerance_percent: float = 5,
    p99_tolerance_percent: float = 15,
    trace: FilePath | None = None,
    seed: int | None = None,
    out: FilePath | None = None,
    timeout_s: float | None = None,
    on_step: Callable[[str], None] = lambda step: None,
    on_done: Callable[["Validation"], None] | None = None,
) -> "Validation":
    """Sets a simulation beside real runs, or beside the bench_serving result `measured`."""
    from pdsim.study.validate.compare import Tolerances
    from pdsim.study.validate.run import RealRuns, validate

    overrides = with_seed(overrides, seed)
    real = RealRuns(backend, transport, runs, timeout_s)
    tolerances = Tolerances(tolerance_percent / 100, p99_tolerance_percent / 100)
    measured_file = None if measured is None else Path(measured)
    with open_scenario(scenario, overrides, trace=trace) as loaded:
        prepare_out(out, REPORTED_FILES, loaded, scenario, measured)
        validation = validate(deployable(loaded), real, measured_file, tolerances, on_step)
    with delivering(validation, on_done):
        store(out, validation, loaded, scenario)
    return validation
