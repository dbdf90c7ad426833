"""NIXL's agent in memory. A read takes its bytes when it lands, which a fault may put off."""

import ctypes
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from pdsim.core import events
from pdsim.core.messages import HeadSlice
from pdsim.core.pages import Pages, join
from pdsim.core.ports import KVWrite
from pdsim_backends.engines.vllm.inside.errors import SimulatedError
from pdsim_backends.engines.vllm.inside.network import Network, News, rids_in
from pdsim_backends.engines.vllm.inside.process import here
from pdsim_backends.engines.vllm.life_cycle import HEARTBEAT_SENT, READ_FAILED

_HEARTBEAT = b"HB:"


class InvalidParameterError(SimulatedError):
    pass


class RemoteDisconnectError(SimulatedError):
    pass


@dataclass
class Descriptors:
    """Each row is an address, a length, a device, a stride and a count."""

    owner: "Agent"
    rows: list[list[int]]
    real: Any = None
    ends: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.ends = list(accumulate(row[4] for row in self.rows))

    def span(self, index: int) -> tuple[int, int]:
        if not 0 <= index < self.ends[-1]:
            raise InvalidParameterError(f"descriptor {index} of {self.ends[-1]}")
        address, size, _, stride, count = self.rows[row := bisect_right(self.ends, index)]
        address += (index - self.ends[row] + count) * stride
        if not any(start <= address <= end - size for start, end in self.owner.regions):
            raise InvalidParameterError(f"descriptor {index} is outside the registered memory")
        return address, size


@dataclass
class Read:
    peer: "Agent"
    pieces: list[tuple[int, int, int]]  # target, source and size
    notification: bytes
    blocks: list[int]  # the reader's
    state: str = "PROC"
    real: Any = None


class Agent:
    def __init__(self, name: str, config: Any) -> None:
        self.name, self.process = name, here()
        self.regions: list[tuple[int, int]] = []
        self._network = self.process.part(Network)
        self._network.agents[name] = self
        self._peers: set[str] = set()
        self._inbox: dict[str, list[bytes]] = {}

    # Setting up

    def create_backend(self, backend: str, parameters: dict[str, str]) -> None:
        pass

    def get_agent_metadata(self) -> bytes:
        return self.name.encode()

    def add_remote_agent(self, metadata: bytes) -> str:
        self._peers.add(name := metadata.decode())
        return name

    def check_remote_metadata(self, name: str) -> bool:
        return name in self._peers

    def remove_remote_agent(self, name: str) -> None:
        self._peers.discard(name)

    def get_reg_descs(self, ranges: list[tuple[Any, ...]], kind: str) -> Any:
        return ranges

    def register_memory(self, ranges: Any, backends: Any = None) -> None:
        self.regions += [(start, start + size) for start, size, *_ in ranges]

    def deregister_memory(self, ranges: Any) -> None:
        pass

    def prep_xfer_dlist(self, owner: str, rows: Any, mem_type: str | None = None) -> Descriptors:
        return Descriptors(self if owner == "NIXL_INIT_AGENT" else self._peer(owner), rows.tolist())

    def release_dlist_handle(self, descriptors: Descriptors) -> None:
        pass

    # Reads

    def make_prepped_xfer(
        self,
        operation: str,
        local: Descriptors,
        local_indices: Any,
        remote: Descriptors,
        remote_indices: Any,
        notif_msg: bytes = b"",
    ) -> Read:
        if operation != "READ":
            raise self._network.refuse(f"a NIXL {operation}")
        targets = [local.span(int(index)) for index in local_indices]
        sources = [remote.span(int(index)) for index in remote_indices]
        if [size for _, size in targets] != [size for _, size in sources]:
            raise InvalidParameterError("the two lists of descriptors differ in size")
        pieces = [
            (to, source, size) for (to, size), (source, _) in zip(targets, sources, strict=True)
        ]
        blocks = [int(index) for index in local_indices if index < local.ends[0]]  # of one layer
        return Read(self._peer(remote.owner.name), pieces, notif_msg, blocks)

    def transfer(self, read: Read) -> str:
        self._check_alive(read.peer)
        self.process.host.spawn("read", self._carry(read))
        return read.state

    def check_xfer_state(self, read: Read) -> str:
        if read.state != "DONE":
            self._check_alive(read.peer)
        return read.state

    def get_xfer_telemetry(self, read: Read) -> SimpleNamespace:
        size = sum(piece[2] for piece in read.pieces)
        return SimpleNamespace(
            xferDuration=1, postDuration=1, totalBytes=size, descCount=len(read.pieces)
        )

    def release_xfer_handle(self, read: Read) -> None:
        read.state = "RELEASED"

    def copy(self, read: Read) -> None:
        for piece in read.pieces:
            ctypes.memmove(*piece)

    async def _carry(self, read: Read) -> None:
        """To the faults it is a write of prefill's, since the KV goes the same way."""
        ours, theirs = self.process.ports, read.peer.process.ports
        rid, node = next(iter(rids_in(read.notification.decode())), -1), self.process.place.node
        runs: Pages = reduce(join, [((block, 1),) for block in read.blocks], ())
        theirs.emit(events.WriteStarted(rid, node, "kv", runs))
        # The simulated pages hold nothing, and only give the read its time on the link.
        heads = min(len(each.process.place.shard.kv_heads) for each in (self, read.peer))
        pages = ((0, len(read.blocks)),)
        write = KVWrite(rid, pages, pages, HeadSlice(0, 0, heads))
        ok = bool(await theirs.transport.write_kv(ours.mailbox.address, write))
        if read.state == "PROC":
            read.state = "DONE" if ok else "ERR"
            if ok:
                self.copy(read)
                self._notify(read.peer, read.notification)
            else:
                ours.emit(events.Reached(READ_FAILED, rid))
        theirs.emit(events.WriteEnded(rid, node, "kv", ok))
        self.process.part(News).tell()

    # Notifications

    def send_notif(self, name: str, notif_msg: bytes) -> None:
        self._check_alive(peer := self._peer(name))
        self._notify(peer, notif_msg)

    def get_new_notifs(self) -> dict[str, list[bytes]]:
        inbox, self._inbox = self._inbox, {}
        return inbox

    def carried(self, peer: "Agent", message: bytes) -> bytes:
        return message

    def _notify(self, peer: "Agent", message: bytes) -> None:
        rids, is_heartbeat = sorted(rids_in(message.decode())), message.startswith(_HEARTBEAT)
        rid, process = rids[0] if rids else -1, peer.process

        def deliver() -> None:
            peer._inbox.setdefault(self.name, []).append(self.carried(peer, message))
            if not is_heartbeat:
                self._network.notified_ns[rid] = process.host.now_ns()
            process.part(News).tell()

        name = "heartbeat" if is_heartbeat else "notification"
        self._network.send(self.process, process, name, rid, deliver)
        if is_heartbeat:
            self.process.ports.emit(events.Reached(HEARTBEAT_SENT, rid))

    def _peer(self, name: str) -> "Agent":
        if name not in self._peers:
            raise InvalidParameterError("that remote agent is not loaded")
        peer: Agent = self._network.agents[name]
        return peer

    def _check_alive(self, peer: "Agent") -> None:
        if peer.process not in self._network.alive:
            raise RemoteDisconnectError("NIXL_ERR_REMOTE_DISCONNECT")

    def __getattr__(self, name: str) -> Any:
        raise self._network.refuse(f"it used nixl_agent.{name}")
