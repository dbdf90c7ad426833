"""Verdicts, and the evidence that comes with one that is not `ok`."""

from typing import Literal

from msgspec import Struct

Verdict = Literal[
    "ok",
    "deadlock",
    "livelock",
    "stall",
    "divergence",
    "leak",
    "corruption",
    "crash",
    "inconclusive",
]


class Wait(Struct, frozen=True):
    """One edge of the wait graph."""

    waiter: str
    waits_for: tuple[str, ...]
    operation: str
    stack: tuple[str, ...] = ()  # "file:line in function", outermost first


class Stuck(Struct, frozen=True):
    """A request that cannot move, on one rank."""

    request: int
    rank: str
    queue: str
    holds: str
    needs: str


class Moment(Struct, frozen=True):
    """One line of a timeline. A checked protocol has no clock, only an order."""

    at_ms: float | None
    actor: str
    what: str


class Finding(Struct, kw_only=True):
    verdict: Verdict
    summary: str
    # Free of request ids and times, so that a search can group findings by it.
    mechanism: str
    requests: list[int] = []
    waits: list[Wait] = []
    stuck: list[Stuck] = []
    details: list[str] = []
    timeline: list[Moment] = []
    replay: str | None = None


def exit_status(verdict: Verdict) -> int:
    return {"ok": 0, "inconclusive": 3}.get(verdict, 1)
