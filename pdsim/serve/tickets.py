"""What passes between an HTTP handler and the simulation."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

from pdsim.core.events import Event, FirstToken, Streamed
from pdsim.core.keys import Role
from pdsim.core.messages import Outcome
from pdsim.core.request import Request, sample_rid


class Worker(NamedTuple):
    """A replica with a port of its own."""

    role: Role
    replica: int


@dataclass(frozen=True)
class Ask:
    """One prompt of an HTTP call."""

    name: str  # SGLang's `rid`
    token_ids: list[int]
    max_new_tokens: int | None  # None: until the model stops; 0: the prompt is only prefilled
    ignore_eos: bool = False
    samples: int = 1
    room: int | None = None
    bootstrap_port: int | None = None


@dataclass(eq=False)
class Stream:
    """One sample's answer so far."""

    ticket: "Ticket"
    tokens: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    outcome: Outcome | None = None
    reason: str = ""


class Ticket:
    """`news` is set whenever one of its streams changes."""

    def __init__(self, ask: Ask, worker: Worker | None, news: asyncio.Event) -> None:
        self.ask = ask
        self.worker = worker
        self.role: Role = worker.role if worker else "decode"
        self.news = news
        self.streams = [Stream(self) for _ in range(ask.samples)]
        self.request: Request | None = None  # once the simulation has taken it in

    @property
    def is_open(self) -> bool:
        return any(stream.outcome is None for stream in self.streams)

    def end(self, outcome: Outcome, reason: str) -> None:
        for stream in self.streams:
            if stream.outcome is None:
                stream.outcome, stream.reason = outcome, reason
        self.news.set()


class Streams:
    """The open streams, which it feeds from the run's events."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._open: dict[Role, dict[int, Stream]] = {"prefill": {}, "decode": {}}

    def bind(self, ticket: Ticket, request: Request) -> None:
        ticket.request = request
        for sample, stream in enumerate(ticket.streams):
            self._open[ticket.role][sample_rid(request.id, sample)] = stream

    def end(self, rid: int, role: Role, outcome: Outcome, reason: str) -> None:
        if stream := self._open[role].pop(rid, None):
            stream.outcome, stream.reason = outcome, reason
            stream.ticket.news.set()

    def observe(self, at_ns: int, node: int, event: Event) -> None:
        decoding = self._open["decode"]
        if isinstance(event, Streamed):
            tickets = []
            for index, rid in enumerate(event.rids):
                if stream := decoding.get(rid):
                    # Where no token is computed, count on from the first.
                    token = event.tokens[index] if event.tokens else stream.tokens[-1] + 1
                    stream.tokens.append(token % self._vocab_size)
                    tickets.append(stream.ticket)
            # A first token follows a step at once, and must not wait for the whole batch's writes.
            asyncio.get_running_loop().call_soon(_wake, tickets)
        elif isinstance(event, FirstToken) and (stream := decoding.get(event.rid)):
            if stream.ticket.ask.max_new_tokens != 0:
                stream.tokens.append(event.token % self._vocab_size)
            stream.cached_tokens = event.cached_tokens
            stream.ticket.news.set()


def _wake(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        ticket.news.set()
