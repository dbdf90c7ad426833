"""What shows that a server has stopped, without showing why."""

from pdsim.core.keys import Role
from pdsim.importers.logs.evidence import Series
from pdsim.study.triage.finding import (
    TIMEOUTS,
    Case,
    Finding,
    Support,
    cite,
    duration,
    may_be_same,
    side_of,
)

SILENCE_S = 60.0


def stall_signs(case: Case, role: Role | None) -> list[Support]:
    events = [
        event
        for event in case.of_nature("wait")
        if may_be_same(event.role, role)
        and (event.kind in TIMEOUTS or not case.worked_after(event, 0))
    ]
    signs = cite(sorted(events, key=lambda event: event.kind not in TIMEOUTS))
    for series in case.evidence.series:
        if may_be_same(series.role, role) and (meaning := _standstill(case, series)):
            signs.append(Support(series, series.loads[-1].line, meaning))
    return signs


def silence_s(case: Case, series: Series) -> float:
    """How long its log goes on after its server's last batch."""
    siblings = (each for each in case.evidence.series if each.stream is series.stream)
    ends_s = [each.spells[-1][1] for each in siblings if each.spells and each.role == series.role]
    return (series.stream.last_s or 0) - max(ends_s) if ends_s else 0.0


def _standstill(case: Case, series: Series) -> str | None:
    last = series.loads[-1]
    if series.is_scraped:
        before = series.loads[-2:][0]
        is_still = before is not last and last.tokens is not None and before.tokens == last.tokens
        if is_still and before.running and last.running:
            return "requests are running, yet no token was counted between two scrapes"
    elif last.is_working is False and last.running and not last.batch:
        return "requests are running, yet no token came of them"
    elif last.unadmitted and (silent_s := silence_s(case, series)) >= SILENCE_S:
        return f"requests were waiting, and the log goes on for {duration(silent_s)} with no batch"
    return None


def timed_out(case: Case) -> Finding | None:
    if not (events := case.of_kind(*TIMEOUTS)):
        return None
    alike = [event for event in events if event.kind == events[0].kind]
    summary = f"{case.names(alike)} stopped and timed out, and nothing singles out a cause."
    unknown = "Who is late. Those that report are waiting, and their order means nothing."
    return Finding("unknown", summary, unknown, cite(alike), None, side_of(alike), events[0])


def stood_still(case: Case) -> Finding | None:
    if not (signs := stall_signs(case, None)):
        return None
    summary = f"The server seems to have stopped: {signs[0].meaning}. The files do not say why."
    side = side_of(sign.origin for sign in signs)
    return Finding("unknown", summary, "Where each rank stands.", signs, None, side)
