"""Comparing layouts."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pdsim.api.common import (
    FilePath,
    OnProgress,
    delivering,
    prepare_out,
    replay_command,
    with_seed,
)
from pdsim.core.errors import InputError
from pdsim.core.result import RunOptions
from pdsim.scenario.load import Source, open_scenario
from pdsim.scenario.schema import Scenario

if TYPE_CHECKING:
    from pdsim.study.sweep.result import SweepResult


def sweep(
    scenario: Source,
    overrides: Iterable[str] = (),
    *,
    gpus: int | Sequence[int] = (),
    tp_sizes: Sequence[int] = (),
    vary: Mapping[str, Sequence[object]] | None = None,
    ttft_ms: float = 1000,
    tpot_ms: float = 50,
    attainment_percent: float = 90,
    seeds: int = 3,
    requests: int | None = None,
    cost_error_percent: float = 20,
    full: bool = False,
    jobs: int | None = None,
    cluster: str | None = None,
    trace: FilePath | None = None,
    seed: int | None = None,
    out: FilePath | None = None,
    on_step: Callable[[str], None] = lambda step: None,
    on_progress: OnProgress | None = None,
    on_done: Callable[["SweepResult"], None] | None = None,
) -> "SweepResult":
    """Ranks layouts by goodput per GPU, as `pdsim sweep` does. It resumes from what `out` holds."""
    from pdsim.report.sweep_files import SEARCHES_FOLDER, SWEEP_FILES, write_sweep
    from pdsim.study.sweep.result import Objectives, first_finding
    from pdsim.study.sweep.run import Sweep, SweepOptions
    from pdsim.workers.choice import open_workers

    overrides = with_seed(overrides, seed)
    objectives = Objectives(float(ttft_ms), float(tpot_ms), float(attainment_percent))
    budgets = [gpus] if isinstance(gpus, int) else gpus
    options = SweepOptions(
        objectives, vary or {}, budgets, tp_sizes, seeds, requests, float(cost_error_percent), full
    )
    searches = None if out is None else Path(out, SEARCHES_FOLDER)
    with open_scenario(scenario, overrides, trace=trace) as loaded:
        if not isinstance(loaded, Scenario):
            raise InputError("`sweep` takes a serving scenario, such as quickstart")
        planned = Sweep(loaded, options)
        prepare_out(out, SWEEP_FILES, loaded, scenario)
        prepare_out(searches, [], loaded)
        with open_workers(jobs, cluster) as workers:
            result = planned.run(workers, searches, on_step, on_progress)
    if (found := first_finding(result.layouts)) and isinstance(scenario, str | os.PathLike):
        found[0].replay = replay_command(scenario, overrides + found[1], "sim", trace, RunOptions())
    with delivering(result, on_done):
        if out is not None:
            write_sweep(Path(out), result, loaded, scenario)
    return result
