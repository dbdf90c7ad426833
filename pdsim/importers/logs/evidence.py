"""What is kept of the files. Every collection here has a cap, so memory is bounded."""

import re
from collections import deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pdsim.core.keys import ROLES, Role

Engine = Literal["sglang", "vllm"]

MAX_STREAMS = 2_048
MAX_RANKS = 4_096  # in one stream
MAX_EVENTS = 20_000
MAX_STACKS = 4_096
MAX_SERIES = 1_024
MAX_ROOMS = 2_000
MAX_QUOTED_CHARACTERS = 600
EPISODE_S = 600.0  # a sign that returns after this long is counted apart
_EPISODES_KEPT = 6
_REPORTS_OF_A_ROOM = 32


class Line(NamedTuple):
    file: str
    number: int
    time_s: float | None
    text: str


class Frame(NamedTuple):
    function: str
    path: str  # of a library, for a native frame


@dataclass(eq=False)
class Stream:
    """The lines of one file that came from one pod, container, actor or task."""

    file: str
    source: str
    host: str = ""
    engine: Engine | None = None
    roles: set[Role] = field(default_factory=set)  # those that its lines showed
    ranks: dict[str, None] = field(default_factory=dict)  # such as "DP2 TP2"
    rank_of_pid: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, None] = field(default_factory=dict)  # lines with the server's arguments
    starts: deque[Line] = field(default_factory=lambda: deque(maxlen=8))
    first_s: float | None = None
    last_s: float | None = None

    @property
    def role(self) -> Role | None:
        """What its lines say, and failing that its name."""
        if self.roles:
            return next(iter(self.roles)) if len(self.roles) == 1 else None
        *_, folder, name = ["", *re.split(r"[/\\]", self.file)]
        return role_named(self.source) or role_named(name) or role_named(folder)

    def add_rank(self, rank: str, pid: str = "") -> None:
        if rank and len(self.ranks) < MAX_RANKS:
            self.ranks[rank] = None
        if pid and len(self.rank_of_pid) < MAX_RANKS:
            self.rank_of_pid[pid] = rank


def role_named(name: str) -> Role | None:
    named = [role for role in ROLES if role in name.lower()]
    return named[0] if len(named) == 1 else None


@dataclass(eq=False)
class Origin:
    stream: Stream
    rank: str | None  # empty where a server has one rank; None if the line does not say
    own_role: Role | None

    @property
    def role(self) -> Role | None:
        return self.own_role or self.stream.role


@dataclass(eq=False)
class Event(Origin):
    """A sign, and its repeats on the same rank."""

    kind: str
    line: Line
    fields: dict[str, str] = field(default_factory=dict)
    frames: tuple[Frame, ...] = ()  # innermost first
    count: int = 1
    last_s: float | None = None


@dataclass(eq=False)
class Stack(Origin):
    """The main thread of one process at one moment."""

    line: Line
    process: str  # its title
    pid: str
    frames: tuple[Frame, ...]  # innermost first


class Load(NamedTuple):
    """One batch line, statistics line or scrape. What it does not give is 0, or None."""

    line: Line
    running: int = 0
    queued: int = 0  # for a place in a batch
    prealloc: int = 0
    transfer: int = 0  # for KV to arrive
    retracted: int = 0
    bootstrap: int = 0
    inflight: int = 0
    usage: float | None = None
    preallocated: float = 0.0  # the part of the pool that transfers hold
    is_working: bool | None = None
    tokens: float | None = None  # a counter
    preemptions: float = 0.0  # a counter
    batch: tuple[int, ...] = ()  # a prefill batch's requests, new tokens and cached tokens

    @property
    def unadmitted(self) -> int:
        """The requests that wait for this side itself."""
        return self.queued + self.prealloc + self.retracted

    @property
    def waiting(self) -> int:
        return self.unadmitted + self.transfer + self.bootstrap + self.inflight


@dataclass(eq=False)
class Series(Origin):
    """One rank's load over time: all of its latest lines, and ever fewer of the earlier."""

    loads: list[Load]
    is_scraped: bool = False
    spells: list[list[float]] = field(default_factory=list)  # from when to when it ran batches


@dataclass
class Evidence:
    streams: list[Stream] = field(default_factory=list)
    stacks: deque[Stack] = field(default_factory=lambda: deque(maxlen=MAX_STACKS))
    series: list[Series] = field(default_factory=list)
    rooms: dict[str, list[Event]] = field(default_factory=dict)  # the earliest and the latest
    files: dict[str, int] = field(default_factory=dict)  # and their lines
    notes: dict[str, None] = field(default_factory=dict)
    _episodes: dict[tuple[object, ...], list[Event]] = field(default_factory=dict)
    _late_rooms: deque[str] = field(default_factory=deque)

    @property
    def events(self) -> list[Event]:
        return [event for episodes in self._episodes.values() for event in episodes]

    def note(self, text: str) -> None:
        if len(self.notes) < 40:
            self.notes[text] = None

    def add(self, event: Event) -> None:
        event.last_s = time_s = event.line.time_s
        if room := event.fields.get("room"):
            self._add_to_room(room, event)
        apart = tuple(event.fields.get(name) for name in ("error", "group", "host", "pid"))
        key = (event.stream, event.rank, event.own_role, event.kind, apart)
        if key not in self._episodes and len(self._episodes) >= MAX_EVENTS:
            self.note(f"only {MAX_EVENTS:,} kinds of error were kept: the first half and the last")
            for stale in list(self._episodes)[MAX_EVENTS // 2 : MAX_EVENTS * 3 // 4]:
                del self._episodes[stale]
        episodes = self._episodes.setdefault(key, [])
        last_s = episodes[-1].last_s if episodes else None
        if episodes and (time_s is None or last_s is None or time_s - last_s < EPISODE_S):
            episodes[-1].count += 1
            episodes[-1].last_s = last_s if time_s is None else max(time_s, last_s or time_s)
            return
        episodes.append(event)
        if len(episodes) > _EPISODES_KEPT:
            episodes[0].count += episodes.pop(1).count

    def _add_to_room(self, room: str, event: Event) -> None:
        if room not in self.rooms and len(self.rooms) >= MAX_ROOMS // 2:
            self._late_rooms.append(room)
            if len(self._late_rooms) > MAX_ROOMS // 2:
                del self.rooms[self._late_rooms.popleft()]
                self.note(f"only the first and the last {MAX_ROOMS // 2:,} rooms were joined")
        reports = self.rooms.setdefault(room, [])
        if len(reports) < _REPORTS_OF_A_ROOM:
            reports.append(event)
