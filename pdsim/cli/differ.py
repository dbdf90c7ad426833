"""`pdsim differ`."""

from typing import Annotated

from typer import Exit, Option

from pdsim import api
from pdsim.cli import options
from pdsim.cli.output import ProgressBar, show
from pdsim.report.store import to_json
from pdsim.report.text import printable, table
from pdsim.study.sglang.differential import Differential


def differ(
    scenario: options.ScenarioName,
    examples: Annotated[
        int, Option("--examples", metavar="N", min=1, help="How many scenarios to draw.")
    ] = 100,
    overrides: options.Overrides = None,
    seed: options.Seed = None,
    out: options.Out = None,
    json: options.Json = False,
    sglang_python: options.SglangPython = None,
) -> None:
    """Run drawn scenarios on a model of SGLang and on SGLang itself. Exit 1 if any differ."""

    def report(result: Differential) -> None:
        bar.close()
        show(to_json(result) if json else _render(result))

    with ProgressBar("scenarios") as bar:
        result = api.differ(
            scenario,
            overrides or (),
            examples=examples,
            seed=seed,
            out=out,
            sglang_python=sglang_python,
            on_progress=bar.callback,
            on_done=report,
        )
    raise Exit(int(result.verdict != "ok"))


def _render(result: Differential) -> str:
    counts = result.agree | {
        "verdict and outcomes": result.agree_on_verdict_and_outcomes,
        "everything": result.agree_on_everything,
    }
    lines = []
    for difference in result.differences:
        lines.append(f"scenario {difference.number} differs: {difference.scenario}")
        lines += [f"  {aspect}: {where}" for aspect, where in difference.aspects.items()]
    lines += [""] * bool(lines)
    rows = [(f"  {aspect}", str(count)) for aspect, count in counts.items()]
    lines += table([("they agree on", f"of {result.scenarios}"), *rows], "<>")
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in result.verdicts.items())
    lines.append(f"\n{result.disturbed} had a fault or a retraction. On SGLang: {verdicts}")
    lines += [f"note: {note}" for note in result.notes]
    return printable("\n".join(lines))
