"""`pdsim confirm`."""

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import exit_with, say, show
from pdsim.report.sglang import render_confirmation
from pdsim.report.store import to_json
from pdsim.study.sglang.confirm import Confirmation


def confirm(
    scenario: options.ScenarioName,
    overrides: options.Overrides = None,
    seed: options.Seed = None,
    out: options.Out = None,
    json: options.Json = False,
    timeout: options.Timeout = None,
    sglang_python: options.SglangPython = None,
) -> None:
    """Show a counterexample on SGLang itself, beside a control without its trigger."""

    def report(confirmation: Confirmation) -> None:
        show(to_json(confirmation) if json else render_confirmation(confirmation))

    confirmation = api.confirm(
        scenario,
        overrides or (),
        seed=seed,
        out=out,
        timeout_s=timeout,
        sglang_python=sglang_python,
        on_step=say,
        on_done=report,
    )
    exit_with(confirmation.verdict)
