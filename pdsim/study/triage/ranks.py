"""The last that the files say of each rank."""

from pathlib import PurePath

from pdsim.importers.logs.clock import stamp_of
from pdsim.importers.logs.evidence import Origin, Stream
from pdsim.importers.logs.signs import BY_KIND
from pdsim.study.triage.dumps import standings
from pdsim.study.triage.finding import Case, natural, nature_of
from pdsim.study.triage.positions import described, position_of
from pdsim.study.triage.queues import queue_lengths
from pdsim.study.triage.result import RankState

_MOST_RANKS = 512
_SHOWN_FRAMES = 12


def rank_states(case: Case) -> list[RankState]:
    """A stack says more than an error, and an error more than a batch line before it."""
    states: dict[tuple[object, ...], RankState] = {}
    worked_s: dict[tuple[object, ...], float] = {}

    def key(origin: Origin) -> tuple[object, ...]:
        return origin.stream, origin.role, case.local_name(origin)

    def put(origin: Origin, state: str, stack: list[str]) -> None:
        rank = case.local_name(origin)
        states[key(origin)] = RankState(origin.role, rank, source_of(origin.stream), state, stack)

    logged = (series for series in case.evidence.series if not series.is_scraped)
    for series in sorted(logged, key=lambda each: each.loads[-1].line.number):
        last = series.loads[-1]
        worked_s[key(series)] = series.spells[-1][1] if series.spells else 0
        at = f" at {stamp_of(last.line.time_s)}" if last.line.time_s else ""
        put(series, f"last line{at}: {queue_lengths(last)}", [])
    for event in sorted(case.events, key=lambda each: nature_of(each) != "echo"):
        nature = nature_of(event)
        is_of_rank = event.rank or (nature in ("crash", "leak") and event.rank is not None)
        has_gone_on = worked_s.get(key(event), 0) > (event.last_s or float("inf"))
        if is_of_rank and nature != "note" and not has_gone_on:
            state = BY_KIND[event.kind].meaning
            if event.frames:
                verb = "was" if nature in ("death", "wait") else "failed"
                state = f"{verb} {described(position_of(event.frames))}: {state}"
            put(event, state, [frame.function for frame in event.frames[:_SHOWN_FRAMES]])
    dumped: set[tuple[object, ...]] = set()
    for stack, position, has_moved in standings(case.evidence.stacks):
        twins = [k for k in states if k[1:] == key(stack)[1:] and k not in dumped]
        if len(twins) == 1:  # its log and its dump are two files
            del states[twins[0]]
        again = {True: "; it has moved since the dump before", False: ", in two dumps", None: ""}
        frames = [f"{frame.function} ({frame.path})" for frame in stack.frames[:_SHOWN_FRAMES]]
        put(stack, described(position) + again[has_moved], frames)
        dumped.add(key(stack))
    for series in (each for each in case.evidence.series if each.is_scraped):
        queues = f"last scrape: {queue_lengths(series.loads[-1])}"
        twins = [k for k in states if k[1:] == key(series)[1:]]
        if len(twins) == 1 and "last scrape" not in states[twins[0]].state:
            states[twins[0]].state += f"; {queues}"
        else:
            put(series, queues, [])
    ordered = sorted(states.values(), key=lambda s: natural(f"{s.side or ''} {s.rank} {s.source}"))
    if len(ordered) > _MOST_RANKS:
        case.evidence.note(f"only {_MOST_RANKS} of {len(ordered):,} ranks are listed")
    return ordered[:_MOST_RANKS]


def source_of(stream: Stream) -> str:
    is_telling = stream.source and not stream.source.isdecimal()
    name = PurePath(stream.file).name
    return stream.host or (stream.source if is_telling else f"{name} {stream.source}".strip())
