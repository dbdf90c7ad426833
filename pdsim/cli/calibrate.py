"""`pdsim calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import say, show
from pdsim.report.store import to_json


def calibrate(
    scenario: Annotated[
        str | None,
        Argument(metavar="[SCENARIO]", help="Gives the model, tp_size and shared_card to time."),
    ] = None,
    backend: Annotated[str, Option("--backend", metavar="NAME", help="gpu or cpu.")] = "gpu",
    transports: Annotated[
        list[str] | None,
        Option("--transport", metavar="NAME", help="Repeatable. Default: all that work here."),
    ] = None,
    timings: Annotated[
        list[Path] | None,
        Option("--from", metavar="FILE", help="Repeatable. Fit an engine's results instead."),
    ] = None,
    overrides: options.Overrides = None,
    seed: options.Seed = None,
    out: Annotated[
        Path, Option("--out", metavar="DIR", help="Where profile.yaml and timings.json go.")
    ] = Path("calibration"),
    json: options.Json = False,
) -> None:
    """Time this machine, and write a hardware profile."""
    from pdsim.report.calibration import render_profile
    from pdsim.study.calibrate.run import PROFILE_FILE

    profile = api.calibrate(
        scenario or {},
        overrides or (),
        backend=backend,
        transports=transports or (),
        timings=timings,
        seed=seed,
        out=out,
        on_step=say,
    )
    show(to_json(profile) if json else render_profile(profile, out / PROFILE_FILE))
