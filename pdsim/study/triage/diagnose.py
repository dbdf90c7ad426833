"""Tries every rule, and takes the finding that the others can follow from."""

from collections.abc import Callable
from typing import NamedTuple

from pdsim.importers.logs.evidence import EPISODE_S, Event, Evidence
from pdsim.study.triage import collectives, dumps, failures, queues, stalls, transfers
from pdsim.study.triage.finding import Case, Finding, cite, in_order

# A rule comes before those that its finding would also set off. A crash stalls the other ranks,
# a stalled prefill fails decode's transfers, and a full decode lets prefill's requests expire.
_RULES: tuple[Callable[[Case], Finding | None], ...] = (
    failures.own_error,
    failures.dead_process,
    dumps.compared_stacks,
    collectives.flight_record,
    collectives.nccl_counts,
    collectives.held_batches,
    collectives.pipeline_stages,
    stalls.timed_out,
    transfers.lost_prefill,
    transfers.failed_transfer,
    queues.unadmitted,
    queues.overload,
    transfers.expired_requests,
    queues.untransferred,
    queues.idle_memory,
    stalls.stood_still,
)


class Diagnosis(NamedTuple):
    case: Case
    finding: Finding
    also: list[str]


def diagnose(evidence: Evidence) -> Diagnosis:
    """An error after which the server worked on for long is not what stopped it."""
    whole = Case(evidence, in_order(evidence.events))
    recent = Case(evidence, _recent(whole))
    findings = _findings(recent)
    earlier = _findings(whole) if len(recent.events) < len(whole.events) else []
    if not findings and earlier:
        earlier[0].summary += " The server went on working long after that."
        return Diagnosis(whole, earlier[0], [])
    if not findings:
        return Diagnosis(whole, _nothing(whole), [])
    finding, *others = findings
    implied = ("unknown", "peer_died", finding.category)
    also = [other.summary for other in others if other.category not in implied]
    if earlier and earlier[0].first_error not in (None, *recent.events, finding.first_error):
        also.append(f"Long before: {earlier[0].summary}")
    return Diagnosis(recent, finding, also)


def _recent(case: Case) -> list[Event]:
    recent = {event for event in case.events if not case.worked_after(event, EPISODE_S)}
    if any(event.kind == "session_denied" for event in recent):  # however old the failed write is
        recent |= set(case.of_kind("write_failed", "transport_error", *transfers.ECHOES))
    return [event for event in case.events if event in recent]


def _findings(case: Case) -> list[Finding]:
    findings = [finding for rule in _RULES if (finding := rule(case))]
    # `unknown` gives way to any category, but for a timeout, which explains all that follows it.
    timeouts = (
        i for i, each in enumerate(findings) if each.category == "unknown" and each.first_error
    )
    end = next(timeouts, len(findings))
    return sorted(findings[:end], key=lambda each: each.category == "unknown") + findings[end:]


def _nothing(case: Case) -> Finding:
    evidence = case.evidence
    if cut := [event for event in case.of_kind("cut_traceback") if "fatal" in event.fields]:
        summary = f"{case.names(cut)} ended in a traceback whose last line is not in the files."
        return Finding("unknown", summary, "Whether it is an error or an echo.", cite(cut))
    if errors := case.of_nature("refusal", "error", "death", "crash", "echo"):
        summary = "The files hold errors, but none that explains a hang."
        return Finding("unknown", summary, "What went wrong first.", cite(errors))
    if evidence.series or evidence.stacks or any(stream.engine for stream in evidence.streams):
        summary = "The files show no error and no stall."
        return Finding("unknown", summary, "A hang can be silent: with no batch, no line.", [])
    summary = "No line in the files is one that triage knows from SGLang, vLLM or torch."
    return Finding("unknown", summary, "Anything: give the servers' own output.", [])
