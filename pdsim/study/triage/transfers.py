"""Rules for requests that failed between the two sides."""

from pdsim.core.keys import Role
from pdsim.importers.logs.evidence import Event
from pdsim.importers.logs.signs import BY_KIND
from pdsim.study.triage.failures import LOOPBACK
from pdsim.study.triage.finding import (
    Case,
    Finding,
    cite,
    duration,
    nature_of,
    seconds_between,
    side_of,
)

ECHOES = ("other_rank_failed", "prefill_failed", "session_denied", "load_failed", "timeout_advice")
_OWN_ATTEMPTS = ("write_failed", "read_failed")  # these say whose link it is
_BESIDE_S = 60.0


def lost_prefill(case: Case) -> Finding | None:
    if not (lost := case.of_kind("prefill_lost")):
        return None
    first, host = lost[0], lost[0].fields.get("host")
    at = f" at {host}" if host else ""
    prefills = [stream for stream in case.evidence.streams if stream.role == "prefill"]
    restarted = case.has_restarted("prefill")
    if prefills and not restarted and _logs_after(case, "prefill", first, every=True):
        summary = f"Decode's heartbeat to prefill{at} failed, though prefill's log goes on."
        unknown = "Whether the network or prefill's bootstrap server failed."
        return Finding("transfer_failure", summary, unknown, cite(lost), first_error=first)
    is_one = len({event.fields.get("host") for event in lost}) == 1
    suspect = host if host and is_one and not host.startswith(LOOPBACK) else "prefill"
    summary = (
        f"Decode's heartbeat to prefill{at} failed, and no error of prefill's is in the files."
    )
    unknown = "Whether prefill died, hangs or was cut off."
    return Finding("peer_died", summary, unknown, cite(lost), suspect, "prefill", first)


def failed_transfer(case: Case) -> Finding | None:
    echoes = case.of_kind(*ECHOES)
    causes = case.of_nature("transfer")
    denials = case.of_kind("session_denied")
    if not causes:
        return None
    first = causes[0]
    attempts = [event for event in causes if event.kind in _OWN_ATTEMPTS]
    # The transfer library's own line names no rank; the engine's line beside it does.
    is_beside = attempts and seconds_between(first.line, attempts[0].line) <= _BESIDE_S
    named = attempts if is_beside else [e for e in causes if e.kind == first.kind]
    suspect, side = None, side_of(named)
    if is_beside:
        suspect = case.suspect_among([e for e in named if e.rank] or named)
        other: Role = "decode" if side == "prefill" else "prefill"
        if suspect == side and not _logs_after(case, other, named[0]):
            suspect = None  # all its ranks fail alike, as they would if the other side had gone
    summary = f"On {case.names(named)}, {BY_KIND[named[0].kind].meaning}."
    if denials:
        span_s = max(event.last_s or 0 for event in denials) - (first.line.time_s or 0)
        for_long = f" for {duration(span_s)}" if first.line.time_s and span_s > 0 else ""
        summary += f" After that, prefill refused that session{for_long} without trying a write."
    unknown = "Why the first attempt failed, and whether the link has recovered."
    support = cite([first, *(e for e in named if e is not first), *denials[:1], *echoes[:1]])
    return Finding("transfer_failure", summary, unknown, support, suspect, side, first)


def expired_requests(case: Case) -> Finding | None:
    """A timeout says that the other side was late, but not why. So it has no suspect."""
    expiries = case.of_nature("expiry")
    if not (events := expiries or case.of_kind(*ECHOES)):
        return None
    first = events[0]
    alike = [event for event in events if event.kind == first.kind]
    summary = f"On {case.names(alike)}, {BY_KIND[first.kind].meaning}."
    unknown = "What failed first: only its echoes are in the files."
    if expiries:
        unknown = "Whether the other side was full, unreachable or unaware of the request."
    if waited_s := float(first.fields.get("waited_s", 0)):
        summary += f" The trouble began {duration(waited_s)} before that line."
    clues = set()
    for reports in case.evidence.rooms.values():
        if len({event.role for event in reports if nature_of(event) == "expiry"} - {None}) == 2:
            clues.add("both_timed_out")
    if clues:
        summary += " Both sides timed out in the same room, so decode's destinations were lost."
    if case.has_restarted(None):
        summary += " A server was restarted."
    return Finding(
        "transfer_failure", summary, unknown, cite(events), None, None, first, clues=clues
    )


def _logs_after(case: Case, role: Role, event: Event, every: bool = False) -> bool:
    streams = [s for s in case.evidence.streams if s.role == role and s.last_s]
    later = [(stream.last_s or 0) > (event.line.time_s or float("inf")) for stream in streams]
    return bool(later) and (all(later) if every else any(later))
