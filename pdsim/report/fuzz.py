"""A search's result, for the terminal."""

from textwrap import fill

from pdsim.core.findings import Finding
from pdsim.report.gate import engine_lines
from pdsim.report.protocol import render_protocol_finding
from pdsim.report.terminal import render_finding
from pdsim.report.text import printable
from pdsim.search.results import FoundBug, FuzzResult


def render_fuzz(result: FuzzResult) -> str:
    paragraphs = [_finding(result, result.finding) if result.finding else _headline(result)]
    if len(result.findings) > 1 or any(bug.status for bug in result.findings):
        paragraphs.append("\n".join(["Findings by mechanism", *map(_line, result.findings)]))
    if result.bounds and not result.finding:
        paragraphs.append("\n  ".join(["Sizes that were run", *result.bounds.splitlines()]))
    if result.not_exercised:
        paragraphs.append("\n  ".join(["Not exercised", *result.not_exercised]))
    paragraphs.append("\n".join(_effort(result)))
    return printable("\n\n".join(paragraphs))


def _finding(result: FuzzResult, finding: Finding) -> str:
    is_serving = result.events_per_execution is not None
    return render_finding(finding) if is_serving else render_protocol_finding(finding)


def _headline(result: FuzzResult) -> str:
    if result.verdict == "inconclusive" and not result.interrupted and result.not_exercised:
        return "inconclusive: nothing was found, but part of what you changed never ran"
    if result.verdict == "inconclusive":
        return "inconclusive: the search was stopped before it had found anything"
    nothing = "nothing new" if result.findings else "nothing"
    return f"ok: {nothing} was found in {result.executions:,} executions, which is not a proof"


def _line(bug: FoundBug) -> str:
    status = f"{bug.status}: " if bug.status else ""
    return (
        f"  {status}{bug.finding.verdict}, {bug.finding.mechanism}\n"
        f"    {bug.finding.summary}\n"
        f"    {_count(bug.hits, 'execution')}; {bug.counterexample or 'not saved'}"
    )


def _effort(result: FuzzResult) -> list[str]:
    effort = f"{result.executions:,} executions in {result.seconds:.1f} s"
    if result.events_per_execution is None:
        return [effort]
    lines = [f"{effort}, of {result.events_per_execution:.0f} events each"]
    if result.cut_off:
        lines.append(f"{result.cut_off:,} of them reached the limit on steps, and were cut off")
    if result.finding:
        bug = result.findings[0]
        lines.append(
            f"Another {_count(result.shrink_executions, 'execution')} reduced the case to "
            f"{_count(bug.requests, 'request')} and {_count(bug.faults, 'fault')}: "
            f"{result.counterexample or 'not saved'}"
        )
    if result.interrupted:
        lines.append("Interrupted: the search and the shrinking may be incomplete")
    for title, names in (
        ("Rare states reached", list(result.reached)),
        ("Not reached, and so not tested", result.not_reached),
        ("Lines of the patch that never ran", result.lines_not_run or []),
    ):
        if names:
            lines.append(fill(f"{title}: {', '.join(names)}", 100, subsequent_indent="  "))
    if result.lines_not_run == []:
        lines.append("Every line of the patch ran")
    return lines + engine_lines(result.engine)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
