"""Rules for queues: one that never moves, one that outgrows the work done, and idle memory."""

from pdsim.importers.logs.evidence import Load, Series
from pdsim.study.triage.finding import Case, Finding, Support, cite, may_be_same
from pdsim.study.triage.result import Wait
from pdsim.study.triage.stalls import SILENCE_S, silence_s, stall_signs

_BACKLOG = 8  # requests; a shorter queue is ordinary
_FULL = 0.85
_QUEUES = (
    ("retracted", "retracted", "for memory to resume"),
    ("prealloc", "in the preallocation queue", "for a handshake or for memory"),
    ("queued", "in the waiting queue", "for a place in a batch"),
    ("transfer", "in the transfer queue", "for prefill's KV"),
    ("bootstrap", "in the bootstrap queue", "for decode's destinations"),
    ("inflight", "in flight", "for their transfer to end"),
)


def queue_lengths(load: Load) -> str:
    counts = [(getattr(load, field), name) for field, name, _ in _QUEUES]
    parts = [f"{load.running:,} running", *(f"{n:,} {name}" for n, name in counts if n)]
    if load.usage is not None:
        parts.append(f"pool {load.usage:.0%} full")
    return ", ".join(parts)


def _waits(case: Case, series: Series, load: Load) -> list[Wait]:
    others = {"transfer": ["prefill"], "bootstrap": ["decode"]}
    who = case.who(series) or "the server"
    return [
        Wait([f"{getattr(load, field):,} on {who}"], others.get(field, []), f"{name}, {what}")
        for field, name, what in _QUEUES
        if getattr(load, field)
    ]


def unadmitted(case: Case) -> Finding | None:
    for series in _stuck(case):
        last = series.loads[-1]
        if last.retracted or (last.unadmitted and not last.transfer):
            how = "nothing runs"
            if last.running and series.is_scraped:
                how = "they are preempted over and over"
            elif last.running:
                how = "no batch has run since"
            clues = {"retracted" if last.retracted or last.running else "never_admitted"}
            return Finding(
                "admission_deadlock",
                f"On {case.names([series])} requests wait, yet {how}: {queue_lengths(last)}.",
                "Which request blocks the queue, and how large it is.",
                _last_loads(series) + cite(case.of_nature("expiry")[:1]),
                series.role,
                series.role,
                waits=_waits(case, series, last),
                clues=clues,
            )
    return None


def untransferred(case: Case) -> Finding | None:
    for series in _stuck(case):
        last = series.loads[-1]
        if last.transfer or last.inflight:
            return Finding(
                "transfer_failure",
                f"On {case.names([series])} transfers do not end: {queue_lengths(last)}.",
                "Whether the other side never sent, or the link lost it.",
                _last_loads(series),
                waits=_waits(case, series, last),
                clues={"transfers_stuck"},
            )
    return None


def _stuck(case: Case) -> list[Series]:
    """Those in which requests wait and nothing advances. One look is not enough to say so."""
    resting = [series for series in case.evidence.series if _is_resting(series)]
    has_timeouts = bool(case.of_nature("expiry") or case.of_kind("unhealthy"))
    stuck = []
    for series in resting:
        before = series.loads[-2:][0]
        is_seen_twice = len(series.loads) > 1 and before.waiting and not _advanced(series)
        is_seconded = any(s is not series and s.role == series.role and s.rank == series.rank
                          for s in resting)  # fmt: skip
        if is_seen_twice or is_seconded or has_timeouts or silence_s(case, series) >= SILENCE_S:
            stuck.append(series)
    stuck += filter(_is_thrashing, case.evidence.series)
    stuck += [series for series in case.evidence.series if _fell_silent(case, series)]
    return sorted(stuck, key=lambda series: not series.is_scraped)


def _is_resting(series: Series) -> bool:
    last = series.loads[-1]
    if last.running or not last.waiting or last.is_working:
        return False
    if series.role == "prefill" and series.is_scraped:  # it never counts a request as running
        return last.tokens is not None and len(series.loads) > 1 and not _advanced(series)
    return not (series.is_scraped and _advanced(series))


def _advanced(series: Series) -> bool:
    before, last = series.loads[-2:][0], series.loads[-1]
    return last.tokens != before.tokens


def _is_thrashing(series: Series) -> bool:
    before, last = series.loads[-2:][0], series.loads[-1]
    return last.preemptions > before.preemptions + _BACKLOG and not _advanced(series)


def _fell_silent(case: Case, series: Series) -> bool:
    """Decode's last line has requests to admit, and long after it they time out, with no batch."""
    last = series.loads[-1]
    if series.role != "decode" or not series.spells or not (last.prealloc or last.retracted):
        return False
    later = [each for each in case.evidence.series if each.role == "decode" and each.spells]
    end_s = max(each.spells[-1][1] for each in later)
    timeouts = case.of_kind("bootstrap_timeout")
    is_logged = silence_s(case, series) >= SILENCE_S  # or the paste may just end there
    return is_logged and any((event.last_s or 0) >= end_s + SILENCE_S for event in timeouts)


def _last_loads(series: Series) -> list[Support]:
    return [Support(series, load.line, queue_lengths(load)) for load in series.loads[-2:]]


def overload(case: Case) -> Finding | None:
    if stall_signs(case, None):
        return None
    # Once a backlog has drained it matters only if requests timed out behind it.
    has_expired = bool(case.of_nature("expiry"))
    backlogs = [
        (series, loads)
        for series in case.evidence.series
        if (loads := _backlog(series, "unadmitted", has_expired))
    ]
    if not backlogs:
        return _overload_elsewhere(case)
    # A decode whose pool is full of transfers is itself waiting for prefill.
    own = [each for each in backlogs if not _holds_transfers(each[1][-1])]
    series, loads = max(own or backlogs, key=lambda each: (not each[0].is_scraped, _peak(each[1])))
    is_one_side = len({each.role for each, _ in own}) == 1
    finding = _overloaded(case, series, loads, "unadmitted")
    finding.suspect = finding.side = series.role if is_one_side else None
    for other in case.evidence.series:
        if not may_be_same(other.role, series.role) and other.loads[-1].waiting >= _BACKLOG:
            finding.support += _last_loads(other)[-1:]
            finding.waits += _waits(case, other, other.loads[-1])
            break
    return finding


def _overload_elsewhere(case: Case) -> Finding | None:
    for series in case.evidence.series:
        for queue in ("bootstrap", "transfer"):
            if loads := _backlog(series, queue, False):
                finding = _overloaded(case, series, loads, queue)
                finding.summary += " They wait for the other side."
                finding.cannot_tell = "Whether the other side is full, or the link is."
                return finding
    return None


def _overloaded(case: Case, series: Series, loads: list[Load], queue: str) -> Finding:
    first, last = loads[0], loads[-1]
    sizes = getattr(first, queue), getattr(last, queue)
    trend = "grew from {:,} to {:,}" if sizes[1] > sizes[0] else "stayed near {1:,}"
    summary = (
        f"On {series.role or 'the server'} work still completes, while its queue "
        f"{trend.format(*sizes)}: {queue_lengths(last)}."
    )
    support = [Support(series, load.line, queue_lengths(load)) for load in (first, last)]
    return Finding(
        "overload",
        summary,
        "How much more capacity the load needs.",
        support + cite(case.of_nature("expiry")[:1]),
        waits=_waits(case, series, last),
    )


def _backlog(series: Series, queue: str, at_its_peak: bool) -> list[Load]:
    """The loads over which the queue grew, or stayed long behind a full pool, with work done."""
    loads = series.loads
    sizes: list[int] = [getattr(load, queue) for load in loads]
    if at_its_peak:
        end = max(range(len(sizes)), key=lambda index: (sizes[index], index)) + 1
        loads, sizes = loads[:end], sizes[:end]
    least = 2 if series.is_scraped else 3
    if len(loads) < least or sizes[-1] < _BACKLOG or loads[-1].is_working is False:
        return []
    if series.is_scraped and not (loads[-1].tokens or 0) > (loads[-2].tokens or 0):
        return []
    start = next((i for i in reversed(range(len(sizes))) if sizes[i] < _BACKLOG), 0)
    loads, sizes = loads[start:], sizes[start:]
    has_grown = sizes[-1] >= max(1.25 * sizes[0], sizes[0] + _BACKLOG / 2, 0.8 * max(sizes))
    is_full = all((load.usage or 0) >= _FULL for load in loads[-least:])
    return loads if len(loads) >= least and (has_grown or is_full) else []


def _holds_transfers(load: Load) -> bool:
    return load.preallocated > (load.usage or 0) / 2 or load.transfer > load.unadmitted


def _peak(loads: list[Load]) -> int:
    return max(load.unadmitted for load in loads)


def idle_memory(case: Case) -> Finding | None:
    for series in case.evidence.series:
        pair = series.loads[-2:]
        is_idle = all(not load.running and not load.waiting and load.usage for load in pair)
        if series.is_scraped and len(pair) == 2 and is_idle and not _advanced(series):
            return Finding(
                "leak",
                f"In two scrapes {case.names([series])} has no request, yet "
                f"{pair[-1].usage:.1%} of its pool is in use.",
                "Whether a lease or a session still holds it: scrape again after their timeouts.",
                _last_loads(series),
                series.role,
                series.role,
                clues={"idle_memory"},
            )
    return None
