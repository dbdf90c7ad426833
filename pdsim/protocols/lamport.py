"""Lamport all-reduce: the payload is its own arrival flag.

A receive buffer starts out full of sentinels, and a reader spins on a packet until they are gone.
Buffers rotate, and each must hold sentinels again before a peer comes back to it. Offsets here
are in packets, which this file calls slots.
"""

from collections.abc import Iterable
from typing import NamedTuple

from pdsim.protocols.allreduce import AllReduce
from pdsim.protocols.kernels import Block
from pdsim.protocols.ops import PACKET_BYTES, Address, Load, Program, Steps, Store
from pdsim.protocols.sentinel import Sentinel


class Round(NamedTuple):
    buffer: int
    dirty_slots: tuple[int, int]  # what to clear in each stage of the buffer before this one


def used_slots(ranks: int, packets: int, two_shot: bool) -> tuple[int, int]:
    """How far a call writes into each stage of its buffer."""
    return (-(-packets // ranks) * ranks, packets) if two_shot else (ranks * packets, 0)


def buffer_slots(ranks: int, packets: int, two_shot: bool) -> int:
    """The size of one buffer. Two-shot's second stage starts halfway, whatever the message."""
    slots = ranks * packets
    return max(slots + slots % 2, 2 * used_slots(ranks, packets, True)[0]) if two_shot else slots


class Lamport(AllReduce):
    def setup(self) -> None:
        self.sentinel = Sentinel(self.keys)
        super().setup()

    def data_bytes(self) -> int:
        two_shot = any(call.two_shot for call in self.calls)
        self.buffer_slots = buffer_slots(len(self.ranks), self.capacity_packets, two_shot)
        return self.keys.buffers * self.buffer_slots * PACKET_BYTES

    def fill_pattern(self) -> bytes | None:
        return self.sentinel.fill

    def one_shot(self, block: Block) -> Program:
        packets = block.call.packets
        mine = block.share(packets)
        buffer, dirty_slots = yield from self.begin(block)
        payload = {block.rank * packets + p: self.input(block, p) for p in mine}
        yield from self.broadcast(block, buffer, payload)
        yield from self.clear_dirty(block, buffer, 0, dirty_slots[0])
        yield from self.clear_dirty(block, buffer, 1, dirty_slots[1])
        for packet in mine:
            copies = []
            for source in self.ranks:
                slot = source * packets + packet
                copies.append((yield from self.receive(block, buffer, slot, source)))
            yield from self.output(block, packet, self.format.add(copies))
        yield from self.finish(block, buffer)

    def two_shot(self, block: Block) -> Program:
        """Packet p belongs to rank p mod N, which adds the copies and sends everyone the sum."""
        count = len(self.ranks)
        mine = block.share(block.call.packets)
        sums_start = self.buffer_slots // 2
        buffer, dirty_slots = yield from self.begin(block)
        for owner in self.ranks:
            owned = [p for p in mine if p % count == owner]
            payload = {p - owner + block.rank: self.input(block, p) for p in owned}
            yield from self.push(block, buffer, [owner], payload)
        yield from self.clear_dirty(block, buffer, 0, dirty_slots[0])
        for packet in (p for p in mine if p % count == block.rank):
            copies = []
            for source in self.ranks:
                slot = packet - block.rank + source
                copies.append((yield from self.receive(block, buffer, slot, source)))
            yield from self.broadcast(block, buffer, {sums_start + packet: self.format.add(copies)})
        yield from self.clear_dirty(block, buffer, 1, dirty_slots[1])
        for packet in mine:
            total = yield from self.receive(block, buffer, sums_start + packet, packet % count)
            yield from self.output(block, packet, total)
        yield from self.finish(block, buffer)

    def begin(self, block: Block) -> Steps[Round]:
        call = block.call
        if self.keys.round_state == "host":
            buffer = call.host_round % self.keys.buffers
            dirty = self._used(*call.host_previous) if call.host_previous else (0, 0)
        else:
            buffer, first, second = yield from self.read_round(block)
            dirty = first, second
        if self.keys.clear == "same-call":
            dirty = 0, 0
        elif self.keys.clear_extent == "current":
            dirty = self._used(call.packets, call.two_shot)
        return Round(buffer, dirty)

    def finish(self, block: Block, buffer: int) -> Program:
        if self.keys.round_state == "device":
            used = self._used(block.call.packets, block.call.two_shot)
            yield from self.advance_round(block, [(buffer + 1) % self.keys.buffers, *used])

    def broadcast(self, block: Block, buffer: int, payload: dict[int, bytes]) -> Program:
        """A multicast store is one step, but its deliveries are as independent as unicast ones."""
        for targets in [self.ranks] if self.multicast else [[rank] for rank in self.ranks]:
            yield from self.push(block, buffer, targets, payload)

    def push(
        self, block: Block, buffer: int, targets: Iterable[int], payload: dict[int, bytes]
    ) -> Program:
        targets = list(targets)
        data = {
            self.address(block, target, buffer, slot): self.sentinel.sanitize(packet)
            for target in targets
            for slot, packet in payload.items()
        }
        if data:
            to = f"rank {targets[0]}" if len(targets) == 1 else "all ranks"
            what = block.says(f"push to {to}, buffer {buffer}")
            yield Store(what, data, tag=block.tag("push"))

    def clear_dirty(self, block: Block, current: int, stage: int, slots: int) -> Program:
        start = stage * (self.buffer_slots // 2)
        dirty = (current - 1) % self.keys.buffers
        yield from self.clear(block, dirty, [start + slot for slot in block.share(slots)])

    def clear(self, block: Block, buffer: int, slots: list[int]) -> Program:
        if slots:
            data = {self.address(block, block.rank, buffer, s): self.sentinel.clear for s in slots}
            extent = f"slots {slots[0]}-{slots[-1]}" if slots[1:] else f"slot {slots[0]}"
            what = block.says(f"clear buffer {buffer}, {extent}")
            yield Store(what, data, tag=block.tag("clear"))

    def receive(self, block: Block, buffer: int, slot: int, source: int) -> Steps[bytes]:
        packet: bytes = yield Load(
            block.says(f"poll buffer {buffer}, slot {slot}"),
            self.address(block, block.rank, buffer, slot),
            PACKET_BYTES,
            until=self.sentinel.has_arrived,
            waits_for=(f"rank {source}",),
            tag=block.tag("poll"),
        )
        if self.keys.clear == "same-call":
            yield from self.clear(block, buffer, [slot])
        return packet

    def address(self, block: Block, rank: int, buffer: int, slot: int) -> Address:
        return block.workspace.data[rank].at((buffer * self.buffer_slots + slot) * PACKET_BYTES)

    def _used(self, packets: int, two_shot: bool) -> tuple[int, int]:
        return used_slots(len(self.ranks), packets, two_shot)
