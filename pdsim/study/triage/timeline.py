"""Each rank's batches, queues and errors on one time axis."""

from typing import Literal

from pdsim.importers.logs.evidence import Event, Origin, Stream
from pdsim.importers.logs.signs import BY_KIND
from pdsim.study.triage.finding import Case, in_order, natural, nature_of
from pdsim.study.triage.ranks import source_of
from pdsim.study.triage.result import Lane, Mark, Timeline

_MOST_LANES = 48
_MOST_MARKS = 40  # of one lane


def timeline_of(case: Case, first_error: Event | None) -> Timeline | None:
    evidence = case.evidence
    times = [t for stream in evidence.streams for t in (stream.first_s, stream.last_s) if t]
    times += [event.line.time_s for event in evidence.events if event.line.time_s]
    times += [at_s for series in evidence.series for spell in series.spells for at_s in spell]
    if not times:
        return None
    start_s, lanes = min(times), dict[tuple[Stream, str], Lane]()

    def lane(origin: Origin) -> Lane:
        who = case.who(origin)
        return lanes.setdefault((origin.stream, who), Lane(who, [], [], []))

    for series in evidence.series:
        if timed := [load for load in series.loads if load.line.time_s]:
            own = lane(series)
            own.busy_s += [(begin - start_s, end - start_s) for begin, end in series.spells]
            points = [((load.line.time_s or 0) - start_s, load.waiting) for load in timed]
            own.waiting = sorted([*own.waiting, *points])
    for event in in_order(evidence.events):
        is_first = first_error is not None and event.line == first_error.line
        if event.line.time_s and nature_of(event) != "note":
            kind: Literal["error", "echo"] = "echo" if is_echo(event, first_error) else "error"
            text = f"{BY_KIND[event.kind].meaning}: {event.line.text[:200]}"
            if is_first or len(lane(event).marks) < _MOST_MARKS:
                mark = Mark(event.line.time_s - start_s, "first_error" if is_first else kind, text)
                lane(event).marks.append(mark)
    for stream in evidence.streams:
        for line in stream.starts:
            if line.time_s:
                mark = Mark(line.time_s - start_s, "start", "the server started")
                lane(Origin(stream, "", None)).marks.append(mark)
    names = [who for _, who in lanes]
    for (stream, who), own in lanes.items():
        if not who or names.count(who) > 1:
            own.who = f"{who} ({source_of(stream)})" if who else source_of(stream)
    telling = sorted(lanes.values(), key=lambda own: all(m.kind == "echo" for m in own.marks))
    shown = sorted(telling[:_MOST_LANES], key=lambda own: natural(own.who))
    return Timeline(start_s, max(times) - start_s, shown) if shown else None


def is_echo(event: Event, first_error: Event | None) -> bool:
    """Whether it follows from another's trouble, as waits and lost peers do."""
    is_first = first_error is not None and event.line == first_error.line
    return not is_first and nature_of(event) in ("echo", "wait", "death", "expiry")
