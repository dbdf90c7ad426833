"""A search's result for CI: JUnit XML, and Markdown for a job summary or a pull request."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pdsim.core.files import prepare_folder, write_atomic
from pdsim.report.terminal import render_finding
from pdsim.report.text import printable
from pdsim.search.results import EngineSearch, FoundBug, FuzzResult


class CiReports:
    """Made before the search, so that a path that cannot be written is refused at once."""

    def __init__(self, junit_path: Path | None, markdown_path: Path | None, source: str) -> None:
        asked = (junit_path, junit), (markdown_path, markdown)
        self._wanted = [(path, render) for path, render in asked if path]
        for path, _ in self._wanted:
            prepare_folder(path.parent, [path.name], [source])

    def write(self, result: FuzzResult) -> None:
        for path, render in self._wanted:
            write_atomic(path, render(result))


def junit(result: FuzzResult) -> str:
    """A test for the search and one for each finding. Those that the base has too are skipped."""
    group = f"pdsim.{result.engine.name if result.engine else 'fuzz'}"
    suite = Element("testsuite", name=group, time=f"{result.seconds:.3f}")
    search = SubElement(
        suite, "testcase", classname=group, name="search", time=suite.attrib["time"]
    )
    if result.verdict == "inconclusive":
        SubElement(search, "error", message=printable(_headline(result)), type=result.verdict)
    SubElement(search, "system-out").text = printable("\n".join(_facts(result)))
    for bug in result.findings:
        name = f"{bug.status or 'found'}: {bug.finding.verdict}, {bug.finding.mechanism}"
        case = SubElement(suite, "testcase", classname=group, name=printable(name))
        summary, account = printable(bug.finding.summary), printable(render_finding(bug.finding))
        if bug.status == "already there":
            SubElement(case, "skipped", message=f"already there: {summary}").text = account
        elif bug.status != "fixed":
            SubElement(case, "failure", message=summary, type=bug.finding.verdict).text = account
    counts = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    suite.attrib["tests"] = str(len(suite))
    suite.attrib |= {name: str(len(suite.findall(f"*/{tag}"))) for name, tag in counts.items()}
    (root := Element("testsuites")).append(suite)
    indent(root)
    return tostring(root, "unicode", xml_declaration=True) + "\n"


def markdown(result: FuzzResult) -> str:
    parts = [f"## pdsim: {result.verdict}", _inline(_headline(result))]
    if result.findings:
        header = [
            "| Status | Verdict | Mechanism | Executions | Counterexample |",
            "|---" * 5 + "|",
        ]
        parts.append("\n".join([*header, *map(_row, result.findings)]))
    parts += [
        _block(render_finding(bug.finding))
        for bug in result.findings
        if bug.status in (None, "new")
    ]
    parts.append("\n".join(f"- {_inline(fact)}" for fact in _facts(result)))
    return "\n\n".join(parts) + "\n"


def engine_lines(engine: EngineSearch | None) -> list[str]:
    if engine is None:
        return []
    lines = [
        f"{engine.runs_per_cpu_second:.1f} runs a CPU-second; a plan had "
        f"{engine.mean_requests:.1f} requests, {engine.mean_tokens:.0f} tokens and "
        f"{engine.mean_faults:.1f} faults"
    ]
    if engine.changed_statements is not None:
        ran, changed = engine.changed_statements_run, engine.changed_statements
        lines.append(f"Changed statements that ran: {ran} of {changed}")
    if engine.features:
        lines.append(f"Features turned on: {', '.join(engine.features)}")
    return lines + [f"note: {note}" for note in engine.notes]


def _headline(result: FuzzResult) -> str:
    if result.finding:
        return result.finding.summary
    if result.verdict == "ok":
        return "Nothing new was found, which is not a proof."
    return "The search was stopped." if result.interrupted else "None of the changes ever ran."


def _facts(result: FuzzResult) -> list[str]:
    facts = [f"{result.executions:,} executions in {result.seconds:.0f} s"]
    facts += engine_lines(result.engine)
    return facts + [f"Never ran: {each}" for each in result.not_exercised]


def _row(bug: FoundBug) -> str:
    finding = bug.finding
    cells = bug.status or "found", finding.verdict, finding.mechanism, bug.hits, bug.counterexample
    return f"| {' | '.join(_inline(str(cell or '')) for cell in cells)} |"


def _inline(text: str) -> str:
    """An engine's own words stay text."""
    return re.sub(r"([\\`*_\[\]<>|&~!@#])", r"\\\1", " ".join(printable(text).split()))


def _block(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{printable(text)}\n{fence}"
