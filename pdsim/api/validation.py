"""Testing a prediction against real runs."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pdsim.api.common import FilePath, delivering, prepare_out, serving, store, with_seed
from pdsim.report.store import REPORTED_FILES
from pdsim.scenario.load import Source, open_scenario

if TYPE_CHECKING:
    from pdsim.study.validate.result import Validation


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
    """Sets a simulation beside real runs, or beside a served benchmark's result, `measured`."""
    from pdsim.study.validate.compare import Tolerances
    from pdsim.study.validate.run import RealRuns, validate

    overrides = with_seed(overrides, seed)
    real = RealRuns(backend, transport, runs, timeout_s)
    tolerances = Tolerances(tolerance_percent / 100, p99_tolerance_percent / 100)
    measured_file = None if measured is None else Path(measured)
    with open_scenario(scenario, overrides, trace=trace) as loaded:
        prepare_out(out, REPORTED_FILES, loaded, scenario, measured)
        validation = validate(serving(loaded), real, measured_file, tolerances, on_step)
    with delivering(validation, on_done):
        store(out, validation, loaded, scenario)
    return validation
