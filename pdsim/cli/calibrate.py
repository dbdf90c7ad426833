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
        Argument(
            metavar="[SCENARIO]",
            help="The scenario whose model, tp_size and shared_card are timed.",
        ),
    ] = None,
    backend: Annotated[str, Option("--backend", metavar="NAME", help="gpu or cpu.")] = "gpu",
    transports: Annotated[
        list[str] | None,
        Option(
            "--transport",
            metavar="NAME",
            help="Time this transport. Repeatable. By default, all that work here are timed.",
        ),
    ] = None,
    timings: Annotated[
        list[Path] | None,
        Option(
            "--from",
            metavar="FILE",
            help="Fit the profile to this SGLang or vLLM benchmark file, and do not time this "
            "machine. Repeatable.",
        ),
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
