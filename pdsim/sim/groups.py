"""Host-side collectives and the sends between pipeline stages. Their time is part of the tick."""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pdsim.core.batch import Turn
from pdsim.core.messages import Message
from pdsim.core.request import rids_label
from pdsim.judge.judge import Judge
from pdsim.scenario.topology import Place
from pdsim.sim.kernel import Kernel, Task, ready, suspend

Signature = tuple[str, str, int, Sequence[int]]  # kind, tag, length, rids


class Meeting:
    """The state that a group's members share."""

    def __init__(self, kernel: Kernel, judge: Judge, members: Sequence[Place]) -> None:
        self.kernel = kernel
        self.judge = judge
        self.members = members
        self.arrived: dict[int, Task] = {}
        self.signature: Signature = ("", "", 0, ())  # of those that have arrived
        self._others = len(members) - 1
        self.values: list[Any] = [None] * len(members)
        self.unreceived: defaultdict[tuple[int, int], deque[tuple[Turn, Task | None]]] = (
            defaultdict(deque)
        )
        self.receivers: dict[tuple[int, int], Task] = {}

    def join(
        self, rank: int, signature: Signature, value: Any, combine: Callable[[list[Any]], Any]
    ) -> Awaitable[Any]:
        task, arrived = self.kernel.current, self.arrived
        self.values[rank] = value
        if not arrived:
            self.signature = signature
        elif signature != self.signature:
            self._report_mismatch(next(iter(arrived.values())), task, signature)
        elif len(arrived) == self._others:
            result = combine(self.values)
            for waiter in arrived.values():
                waiter.value = result[:]
                self.kernel.ready.append(waiter)
            arrived.clear()
            return ready(result[:])
        arrived[rank], task.blocker = task, self
        return suspend()

    def _report_mismatch(self, first: Task, task: Task, signature: Signature) -> None:
        other = self.signature
        self.judge.mismatch(
            f"{' against '.join(sorted({other[1], signature[1]}))} in a collective",
            {first.node: _describe(other), task.node: _describe(signature)},
            [*other[3], *signature[3]],
        )

    def describe_wait(self, task: Task) -> tuple[str, tuple[str, ...]]:
        absent = [place for rank, place in enumerate(self.members) if rank not in self.arrived]
        return f"{self.signature[0]} {self.signature[1]!r}", tuple(place.name for place in absent)


class _Peer:
    def __init__(self, operation: str, peer: Place) -> None:
        self._wait = operation, (peer.name,)

    def describe_wait(self, task: Task) -> tuple[str, tuple[str, ...]]:
        return self._wait


class SimGroup:
    def __init__(self, meeting: Meeting, rank: int) -> None:
        self.rank = rank
        self.size = len(meeting.members)
        self._meeting = meeting

    def broadcast(self, tag: str, messages: list[Message]) -> Awaitable[list[Message]]:
        if self.size == 1:
            return ready(messages)
        return self._meeting.join(self.rank, ("broadcast", tag, 0, ()), messages, _first)

    def all_reduce_min(
        self, tag: str, votes: list[int], rids: Sequence[int]
    ) -> Awaitable[list[int]]:
        if self.size == 1:
            return ready(votes)
        signature = ("all_reduce", tag, len(votes), tuple(rids))
        return self._meeting.join(self.rank, signature, votes, _lowest)

    def all_gather(self, tag: str, values: list[int]) -> Awaitable[list[list[int]]]:
        if self.size == 1:
            return ready([values])
        return self._meeting.join(self.rank, ("all_gather", tag, len(values), ()), values, list)

    def send(self, to: int, turn: Turn, blocking: bool = False) -> Awaitable[None]:
        meeting, task = self._meeting, self._meeting.kernel.current
        if receiver := meeting.receivers.pop((self.rank, to), None):
            receiver.wake(turn)
            return ready(None)
        meeting.unreceived[self.rank, to].append((turn, task if blocking else None))
        if not blocking:
            return ready(None)
        task.blocker = _Peer("send", meeting.members[to])
        return suspend()

    def recv(self, source: int) -> Awaitable[Turn]:
        meeting, task = self._meeting, self._meeting.kernel.current
        if unreceived := meeting.unreceived[source, self.rank]:
            turn, sender = unreceived.popleft()
            if sender:
                sender.wake()
            return ready(turn)
        meeting.receivers[source, self.rank] = task
        task.blocker = _Peer("recv", meeting.members[source])
        return suspend()


def _first(values: list[Any]) -> Any:
    return values[0]


def _lowest(values: list[list[int]]) -> list[int]:
    return values[0] if values.count(values[0]) == len(values) else list(map(min, *values))


def _describe(signature: Signature) -> str:
    kind, tag, length, rids = signature
    about = f" about {rids_label(rids)}" if rids else f" of {length} values" * bool(length)
    return f"{kind} {tag!r}{about}"
