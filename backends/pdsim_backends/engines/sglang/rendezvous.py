"""Where the ranks of one life of a replica meet: in collectives, and point to point."""

from collections import defaultdict
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any

from pdsim.judge.judge import Judge
from pdsim.scenario.topology import Place
from pdsim.sim.groups import Meeting
from pdsim.sim.kernel import Future, Kernel, Task
from pdsim_backends.engines.sglang import wire


@dataclass
class _Channel:
    sent: dict[int, bytes] = field(default_factory=dict)  # by index, until they are received
    sends: int = 0
    receives: int = 0
    waiting: list[Future[None]] = field(default_factory=list)


@dataclass
class _Peer:
    operation: str
    name: str

    def describe_wait(self, task: Task) -> tuple[str, tuple[str, ...]]:
        return self.operation, (self.name,)


class Rendezvous:
    def __init__(self, kernel: Kernel, judge: Judge, places: tuple[Place, ...]) -> None:
        self._kernel, self._judge, self._places = kernel, judge, places
        self._meetings: dict[tuple[str, tuple[int, ...]], Meeting] = {}
        self._channels: dict[str, _Channel] = defaultdict(_Channel)

    def join(self, rank: int, call: wire.Collective) -> Awaitable[Any]:
        key = call.group, call.members
        if key not in self._meetings:
            members = [self._places[member] for member in call.members]
            self._meetings[key] = Meeting(self._kernel, self._judge, members)
        signature = "collective", call.call, 0, ()
        return self._meetings[key].join(call.members.index(rank), signature, call.payload, list)

    def post(self, posted: wire.Posted) -> None:
        channel = self._channels[posted.channel]
        if posted.payload is None:
            channel.receives += 1
        else:
            channel.sent[channel.sends] = posted.payload
            channel.sends += 1
        while channel.waiting:
            channel.waiting.pop().resolve(None)

    async def match(self, call: wire.Match) -> list[bytes]:
        channel = self._channels[call.channel]
        while min(channel.sends, channel.receives) <= call.index:
            peer = _Peer("send" if call.is_send else "recv", self._places[call.peer].name)
            channel.waiting.append(Future(self._kernel, peer))
            await channel.waiting[-1]
        return [] if call.is_send else [channel.sent.pop(call.index)]
