"""What `pdsim triage` gives."""

from typing import Literal

from msgspec import Struct

from pdsim.core.keys import Role
from pdsim.importers.logs.evidence import Engine

Category = Literal[
    "collective_mismatch",
    "blocked_peer",
    "admission_deadlock",
    "overload",
    "transfer_failure",
    "peer_died",
    "leak",
    "crash",
    "unknown",
]


class Quote(Struct):
    """A line of one of the files."""

    file: str
    line: int
    time: str | None  # as logged, without the year
    who: str  # the side and the rank, as far as the files say
    text: str
    meaning: str
    count: int = 1  # of lines like it


class Room(Struct):
    """One request's errors on both sides, with the one that tells most first."""

    room: str
    reports: list[Quote]


class RankState(Struct):
    side: Role | None
    rank: str
    source: str  # the pod, the container or the file
    state: str
    stack: list[str] = []  # innermost first


class Wait(Struct):
    waiters: list[str]
    waits_for: list[str]  # empty if the files do not say
    where: str


class Candidate(Struct):
    """A bundled scenario whose signs fit. That is a lead, and no proof of a common cause."""

    name: str
    kind: Literal["incident", "live bug"]
    description: str
    source: str | None
    fits: list[str]
    command: str


class Step(Struct):
    why: str
    command: str


class Mark(Struct):
    at_s: float
    kind: Literal["first_error", "error", "echo", "start"]
    text: str


class Lane(Struct):
    """One rank over time. Times count from the timeline's start."""

    who: str
    busy_s: list[tuple[float, float]]
    marks: list[Mark]
    waiting: list[tuple[float, int]]  # when, and how many requests in all its queues


class Timeline(Struct):
    start_s: float  # the logged time, read as if in UTC
    length_s: float
    lanes: list[Lane]


class Triage(Struct, kw_only=True):
    schema: int = 1
    kind: Literal["triage"] = "triage"
    category: Category
    suspect: str | None  # where to look next: a part of a rank's name, a side or a host
    suspect_side: Role | None
    summary: str
    cannot_tell: str
    engine: Engine | None
    first_error: Quote | None
    echoes: list[Quote]
    evidence: list[Quote]
    also: list[str]  # what else the files show
    rooms: list[Room]
    ranks: list[RankState]
    waits: list[Wait]
    layout: dict[str, int | bool]  # scenario keys
    candidates: list[Candidate]
    collect_next: list[Step]
    timeline: Timeline | None
    files: dict[str, int]  # and their lines
    notes: list[str]
