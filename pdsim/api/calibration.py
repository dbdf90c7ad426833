"""Fitting the cost model to a machine."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from pdsim.api.common import FilePath, serving, with_seed
from pdsim.scenario.hardware import Hardware
from pdsim.scenario.load import Source, load_scenario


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
    loaded = serving(load_scenario(scenario, with_seed(overrides, seed), validate=False))
    names = [timings] if isinstance(timings, str | os.PathLike) else timings or ()
    files = [Path(name) for name in names]
    return calibrate(loaded, backend, list(transports), files, Path(out), on_step)
