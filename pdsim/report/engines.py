"""Comparisons with an engine itself, for the terminal."""

from pdsim.report.terminal import render_finding
from pdsim.report.text import printable, table
from pdsim.study.engines.confirm import Confirmation
from pdsim.study.engines.differential import Differential


def render_confirmation(confirmation: Confirmation) -> str:
    simulated, finding = confirmation.simulated, confirmation.finding
    paragraphs = [
        f"in simulation, {simulated.verdict}: {simulated.summary}",
        f"on {confirmation.engine}, {render_finding(finding)}" if finding else "",
        "\n".join(f"note: {note}" for note in confirmation.notes),
        f"{confirmation.status}: {confirmation.reason}",
        f"reproducer: {confirmation.reproducer}" if confirmation.reproducer else "",
    ]
    return printable("\n\n".join(filter(None, paragraphs)))


def render_differential(result: Differential) -> str:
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
    lines.append(f"\n{result.disturbed} had a fault or a retraction. On the engine: {verdicts}")
    lines += [f"note: {note}" for note in result.notes]
    return printable("\n".join(lines))
