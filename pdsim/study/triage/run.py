"""Diagnoses the evidence, and puts the account together."""

from collections import Counter

from pdsim.core.keys import ROLES
from pdsim.importers.logs.clock import stamp_of
from pdsim.importers.logs.evidence import Event, Evidence
from pdsim.study.triage.advice import collect_next
from pdsim.study.triage.candidates import candidates_for
from pdsim.study.triage.diagnose import diagnose
from pdsim.study.triage.finding import Case, Finding, Support, cite, in_order, nature_of
from pdsim.study.triage.layout import layout_of
from pdsim.study.triage.ranks import rank_states
from pdsim.study.triage.result import Quote, Room, Triage
from pdsim.study.triage.timeline import is_echo, timeline_of

_MOST_QUOTES = 12
_MOST_ROOMS = 8
_CLOCKS_APART_S = 1800


def triage(evidence: Evidence) -> Triage:
    case, finding, also = diagnose(evidence)
    engines = Counter(stream.engine for stream in evidence.streams if stream.engine)
    engine = engines.most_common(1)[0][0] if engines else None
    layout, logged = layout_of(evidence)
    first = finding.first_error or _earliest_error(case, finding)
    _note_gaps(evidence)
    if any(key.split(".")[0] not in logged for key in layout):
        evidence.note("no server arguments were logged, so the layout is that of the ranks seen")
    return Triage(
        category=finding.category,
        suspect=finding.suspect,
        suspect_side=finding.side if finding.suspect else None,
        summary=_sentence(finding.summary),
        cannot_tell=finding.cannot_tell,
        engine=engine,
        first_error=_quote(case, cite([first])[0]) if first else None,
        echoes=_echoes(case, first),
        evidence=[_quote(case, support) for support in finding.support[:_MOST_QUOTES]],
        also=list(map(_sentence, also)),
        rooms=_rooms(case, first),
        ranks=rank_states(case),
        waits=finding.waits,
        layout=layout,
        candidates=candidates_for(case, finding, layout, engine),
        collect_next=collect_next(case, finding, engine, logged),
        timeline=timeline_of(case, first),
        files=evidence.files,
        notes=list(evidence.notes),
    )


def _sentence(text: str) -> str:
    return text if text.startswith("rank") else text[0].upper() + text[1:]


def _earliest_error(case: Case, finding: Finding) -> Event | None:
    errors = [e for e in case.events if nature_of(e) not in ("note", "echo", "error")]
    if finding.category == "unknown":
        errors = errors or case.of_nature("error")
    return errors[0] if errors else None


def _quote(case: Case, support: Support) -> Quote:
    origin, line, meaning, repeats = support
    time = stamp_of(line.time_s) if line.time_s else None
    return Quote(line.file, line.number, time, case.who(origin), line.text, meaning, repeats)


def _echoes(case: Case, first: Event | None) -> list[Quote]:
    """One line of each kind, and how many there are."""
    kinds: dict[str, list[Event]] = {}
    for event in case.events:
        if is_echo(event, first) and not (first and event.kind == first.kind):
            kinds.setdefault(event.kind, []).append(event)
    quotes = []
    for events in list(kinds.values())[:_MOST_QUOTES]:
        quote = _quote(case, cite(events)[0])
        quote.count = sum(event.count for event in events)
        if len(events) > 1:
            quote.who = case.names(events)
        quotes.append(quote)
    return quotes


def _rooms(case: Case, first: Event | None) -> list[Room]:
    """From the first error on, those that both sides report before the others."""
    since_s = (first.line.time_s if first else None) or 0
    rooms = {
        room: sorted(in_order(reports), key=lambda e: nature_of(e) in ("echo", "note"))
        for room, reports in case.evidence.rooms.items()
        if any(nature_of(event) != "note" for event in reports)
    }

    def order(room: str) -> tuple[bool, bool, float]:
        time_s = rooms[room][0].line.time_s or since_s
        return time_s < since_s, len({event.role for event in rooms[room]}) < 2, time_s

    shown = []
    for room in sorted(rooms, key=order)[:_MOST_ROOMS]:
        alike: dict[object, list[Event]] = {}
        for event in rooms[room]:
            alike.setdefault((event.role, event.kind), []).append(event)
        quotes = [_quote(case, cite(events)[0]) for events in alike.values()]
        for quote, events in zip(quotes, alike.values(), strict=True):
            quote.who, quote.count = case.names(events), len(events)
        shown.append(Room(room, quotes))
    return shown


def _note_gaps(evidence: Evidence) -> None:
    understood = {stream.file for stream in evidence.streams if stream.engine}
    understood |= {each.stream.file for each in (*evidence.events, *evidence.stacks)}
    understood |= {series.stream.file for series in evidence.series}
    for file in [file for file in evidence.files if file not in understood][:8]:
        evidence.note(f"{file} has no line that triage knows")
    spans = [
        [t for s in evidence.streams if s.role == role for t in (s.first_s, s.last_s) if t]
        for role in ROLES
    ]
    if all(spans) and max(map(min, spans)) - min(map(max, spans)) > _CLOCKS_APART_S:
        evidence.note(
            "the two sides' logs cover different times; if their time zones differ, the order of "
            "their errors is wrong"
        )
