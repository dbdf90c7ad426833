"""Results and findings as plain text."""

from collections.abc import Sequence
from textwrap import indent

from pdsim.core.findings import Finding
from pdsim.core.request import rid_label, rid_text
from pdsim.core.result import RequestRecord, Result
from pdsim.report.stages import TTFT_STAGES
from pdsim.report.text import printable, table

_BAR_WIDTH = 30
_EXPLAINED_SHARE = 0.1  # of TTFT
_MAX_LISTED = 12  # of a finding's requests, waits or stuck requests; the JSON has them all
_LATENCIES = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "itl": "inter-token latency",
    "e2e_latency": "end to end",
}


def render_result(result: Result, requests: Sequence[RequestRecord] = ()) -> str:
    """The verdict comes last, where the eye lands."""
    notes = [f"note: {note}" for note in (*_first_reasons(requests), *result.notes)]
    if result.submitted and not result.completed and not result.finding:
        notes.append("note: no request completed; was the scenario written for another --backend?")
    notes += [f"trust: {line}" for line in result.trust]
    if result.skipped_checks:
        notes.append(f"not checked on this backend: {'; '.join(result.skipped_checks)}")
    where = "/".join(filter(None, (result.backend, result.transport)))
    verdict = f"verdict: {result.verdict} ({where}, digest {result.digest[:16]})"
    finding = [render_finding(result.finding)] if result.finding else []
    return _paragraphs(
        _totals(result), _latencies(result), _ttft_breakdown(result), notes, finding, [verdict]
    )


def render_finding(finding: Finding) -> str:
    head = [f"{finding.verdict}: {finding.summary}"]
    if finding.requests:
        head.append("  requests: " + ", ".join(_first_few(list(map(rid_text, finding.requests)))))
    stuck = [
        f"{rid_label(entry.request)} on {entry.rank}, in {entry.queue}: "
        f"holds {entry.holds or 'nothing'}; needs {entry.needs}"
        for entry in finding.stuck
    ]
    return _paragraphs(
        head,
        _section("who waits for whom", _first_few(_waits(finding))),
        _section("stuck requests", _first_few(stuck)),
        _section("details", finding.details),
        _section("timeline", _timeline(finding)),
        [f"replay: {finding.replay}"] if finding.replay else [],
    )


def _first_reasons(requests: Sequence[RequestRecord]) -> list[str]:
    firsts: dict[str, RequestRecord] = {each.outcome: each for each in reversed(requests)}
    return [
        f"the first that {verb} is request {first.id}: {first.reason}"
        for outcome, verb in (("rejected", "was rejected"), ("failed", "failed"))
        if (first := firsts.get(outcome))
    ]


def _totals(result: Result) -> list[str]:
    outcomes = ("rejected", "failed", "aborted", "unfinished")
    counts = [f"{result.completed:,} of {result.submitted:,} completed"]
    counts += [f"{getattr(result, name):,} {name}" for name in outcomes if getattr(result, name)]
    tokens = f"{result.total_input_tokens:,} in, {result.total_output_tokens:,} out"
    if result.total_cached_tokens and result.total_input_tokens:
        tokens += f"; {result.total_cached_tokens / result.total_input_tokens:.1%} of input cached"
    rates = (
        f"{result.request_throughput:,.2f} requests/s and {result.output_throughput:,.0f} "
        f"output tokens/s over {result.duration:,.2f} s"
    )
    rows = [("requests", ", ".join(counts)), ("tokens", tokens), ("throughput", rates)]
    if result.retractions:
        rows.append(("retractions", f"{result.retractions:,}"))
    rows += feature_rows(result)
    return table(rows, "<<")


def feature_rows(result: Result) -> list[tuple[str, str]]:
    return [
        (
            name.replace("_ttft_ms", " TTFT, ms").replace("_", " "),
            f"{value:,}" if isinstance(value, int) else f"{value:,.2f}",
        )
        for name, value in result.features.items()
    ]


def _latencies(result: Result) -> list[str]:
    statistics = ("mean", "median", "p99")
    rows = []
    for key, label in _LATENCIES.items():
        values = [getattr(result, f"{statistic}_{key}_ms") for statistic in statistics]
        if None not in values:
            rows.append((f"  {label}", *(f"{value:,.2f}" for value in values)))
    return table([("latency, ms", *statistics), *rows], "<>>>") if rows else []


def _ttft_breakdown(result: Result) -> list[str]:
    total_ms = sum(result.ttft_breakdown_ms.values())
    if total_ms <= 0:
        return []
    rows = [
        (
            f"  {stage}",
            f"{ms:,.2f}",
            f"{ms / total_ms:.0%}",
            "#" * round(_BAR_WIDTH * ms / total_ms),
        )
        for stage, ms in result.ttft_breakdown_ms.items()
    ]
    meanings = [
        f"  {stage} is the time spent {TTFT_STAGES[stage]}."
        for stage, ms in result.ttft_breakdown_ms.items()
        if stage in TTFT_STAGES and ms >= _EXPLAINED_SHARE * total_ms
    ]
    return table([("where TTFT goes, ms", "mean", "share", ""), *rows], "<>><") + meanings


def _waits(finding: Finding) -> list[str]:
    entries = []
    for wait in finding.waits:
        whom = f" for {', '.join(wait.waits_for)}" if wait.waits_for else ""
        frames = (f"    at {frame}" for frame in wait.stack)
        entries.append("\n".join([f"{wait.waiter} waits{whom}: {wait.operation}", *frames]))
    return entries


def _timeline(finding: Finding) -> list[str]:
    rows = [
        (
            f"{step}." if moment.at_ms is None else f"{moment.at_ms:,.3f} ms",
            moment.actor,
            moment.what,
        )
        for step, moment in enumerate(finding.timeline, 1)
    ]
    return table(rows, "><<")


def _first_few(entries: list[str]) -> list[str]:
    if len(entries) <= _MAX_LISTED + 1:
        return entries
    return [*entries[:_MAX_LISTED], f"and {len(entries) - _MAX_LISTED:,} more"]


def _section(title: str, entries: list[str]) -> list[str]:
    return [title, *(indent(entry, "  ") for entry in entries)] if entries else []


def _paragraphs(*paragraphs: list[str]) -> str:
    return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))
