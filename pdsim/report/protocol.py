"""A flag protocol's results as plain text, with the steps in one column per rank."""

from itertools import zip_longest
from shutil import get_terminal_size
from textwrap import wrap

from msgspec.structs import replace

from pdsim.core.findings import Finding, Moment
from pdsim.protocols.results import CheckResult, ProtocolResult
from pdsim.report.terminal import render_finding
from pdsim.report.text import printable, table

_NARROWEST_COLUMN = 24


def render_check(result: CheckResult) -> str:
    rows = list(zip_longest(["bounds"], result.bounds.splitlines(), fillvalue=""))
    rows.append(("memory model", result.memory_model))
    if result.counterexample:
        length = f"{result.steps} steps" + (", a shortest one" if result.shortest else "")
        rows.append(("counterexample", f"{result.counterexample} ({length})"))
    effort = f"{result.states:,} states in {result.seconds:.2f} s"
    if result.verdict == "ok":
        effort += "; every order within the bounds is covered"
    untried = [f"not exercised: {what}" for what in result.not_exercised]
    return _render(result, [*table(rows, "<<"), *untried], effort)


def render_protocol_run(result: ProtocolResult) -> str:
    effort = f"{result.backend}, digest {result.digest[:16]}"
    if result.backend != "sim":
        return _render(result, [], effort)
    totals = f"{result.events:,} steps in {result.duration * 1e6:,.1f} simulated microseconds"
    return _render(result, [totals, "This was one order; `pdsim check` tries them all."], effort)


def render_protocol_finding(finding: Finding) -> str:
    steps = _steps_by_rank(finding.timeline)
    if not steps:
        return render_finding(finding)
    return printable("\n".join(steps)) + "\n\n" + render_finding(replace(finding, timeline=[]))


def _render(result: CheckResult | ProtocolResult, facts: list[str], effort: str) -> str:
    closing = [*facts, *(f"note: {note}" for note in result.notes)]
    paragraphs = [
        render_protocol_finding(result.finding) if result.finding else "",
        printable("\n".join(closing)),
        f"verdict: {result.verdict} ({effort})",
    ]
    return "\n\n".join(filter(None, paragraphs))


def _steps_by_rank(timeline: list[Moment]) -> list[str]:
    """Empty if the ranks do not fit side by side."""
    if not timeline:
        return []
    ranks = sorted({_rank(moment) for moment in timeline}, key=lambda name: (len(name), name))
    width = (get_terminal_size((160, 24)).columns - 10) // len(ranks) - 2
    if width < _NARROWEST_COLUMN:
        return []
    rows = [["step" if timeline[0].at_ms is None else "us", *ranks]]
    for number, moment in enumerate(timeline, 1):
        rank = _rank(moment)
        within = moment.actor.removeprefix(rank).strip()
        text = f"[{within}] {moment.what}" if within else moment.what
        when = str(number) if moment.at_ms is None else f"{moment.at_ms * 1e3:.2f}"
        lines = wrap(printable(text), width, subsequent_indent="    ", break_on_hyphens=False)
        for label, line in zip_longest([when], lines, fillvalue=""):
            rows.append([label, *(line if rank == column else "" for column in ranks)])
    return table(rows, ">" + "<" * len(ranks))


def _rank(moment: Moment) -> str:
    return " ".join(moment.actor.split()[:2])
