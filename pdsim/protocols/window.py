"""NCCL window registration from a pool that grows on each rank by itself.

Registrations pair up by their order, and so do kernels. A symmetric kernel reads every peer at its
own window and offset. An ordinary kernel sends its data, so placement does not matter to it.
"""

from dataclasses import dataclass, field
from functools import partial

from pdsim.core.problems import BadKey
from pdsim.protocols.bits import Format
from pdsim.protocols.model import Actors, Protocol
from pdsim.protocols.ops import (
    PACKET_BYTES,
    WORD_BYTES,
    Address,
    Choose,
    Fail,
    Fence,
    Load,
    Program,
    Steps,
    Store,
    number,
    word,
)
from pdsim.scenario.protocol import PoolStep, WindowScenario

_PRESENT = 1 << 31  # in a word of an exchange; the other bits carry its value
_CHANNELS = ("window registration", "vote", "symmetric kernel", "ordinary kernel")


@dataclass
class Segment:
    next_slot: int
    stop_slot: int
    peer_starts: list[int] | None = None  # where its window begins on each rank


@dataclass
class WindowAllocator:
    """One rank's allocator, and how many exchanges the rank has had on each channel."""

    rank: int
    used_slots: int = 0
    segments: list[Segment] = field(default_factory=list)
    tensors: dict[str, tuple[Segment, int]] = field(default_factory=dict)
    exchanges: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_CHANNELS, 0))


class Windows(Protocol[WindowScenario]):
    def setup(self) -> None:
        keys = self.keys
        self.ranks = range(keys.ranks)
        self.format = Format("bf16")
        self.sizes = _tensor_sizes(keys)
        largest = [max(*sizes, keys.segment_packets) for sizes in self.sizes.values()]
        # Twice the pool, since a symmetric kernel may apply one rank's offset to another's window.
        slots = 2 * (keys.initial_segments * keys.segment_packets + sum(largest))
        self.heaps = [self.region(f"rank {r}'s pool", slots * PACKET_BYTES) for r in self.ranks]
        words = (keys.initial_segments + 2 * len(keys.steps)) * keys.ranks
        self.channels = {name: self.region(f"{name}s", words * WORD_BYTES) for name in _CHANNELS}

    def actors(self) -> Actors:
        return {f"rank {rank}": partial(self.program, rank) for rank in self.ranks}

    def bounds(self) -> str:
        return f"window registration, {self.keys.ranks} ranks, {len(self.keys.steps)} pool steps"

    def program(self, rank: int) -> Program:
        pool = WindowAllocator(rank)
        for _ in range(self.keys.initial_segments):
            yield from self.register(pool, self.add_segment(pool, self.keys.segment_packets))
        for index, step in enumerate(self.keys.steps):
            if step.allocate is not None:
                yield from self.allocate(pool, step.allocate)
            elif step.all_reduce is not None:
                yield from self.all_reduce(pool, step.all_reduce, index)

    def allocate(self, pool: WindowAllocator, tensor: str) -> Program:
        packets = self.sizes[tensor][pool.rank]
        if not packets:
            return
        segment = next((s for s in pool.segments if s.next_slot + packets <= s.stop_slot), None)
        if segment is None:
            segment = yield from self.grow(pool, max(packets, self.keys.segment_packets))
        pool.tensors[tensor] = segment, segment.next_slot
        segment.next_slot += packets

    def grow(self, pool: WindowAllocator, packets: int) -> Steps[Segment]:
        """A rank whose allocation fails falls back to memory that cannot be a window."""
        failed = self.keys.allocation_may_fail and (yield Choose("ncclMemAlloc fails"))
        if self.keys.vote:
            failed = any((yield from self.exchange(pool, "vote", int(failed))))
        segment = self.add_segment(pool, packets)
        if not failed and self.keys.late_segments == "window":
            yield from self.register(pool, segment)
        return segment

    def add_segment(self, pool: WindowAllocator, packets: int) -> Segment:
        pool.segments.append(Segment(pool.used_slots, pool.used_slots + packets))
        pool.used_slots += packets
        return pool.segments[-1]

    def register(self, pool: WindowAllocator, segment: Segment) -> Program:
        starts = yield from self.exchange(pool, "window registration", segment.next_slot)
        segment.peer_starts = starts

    def all_reduce(self, pool: WindowAllocator, tensor: str, call: int) -> Program:
        segment, slot = pool.tensors[tensor]
        packets = range(self.sizes[tensor][pool.rank])
        source = partial(self.format.input_packet, "distinct", call=call)
        data = {self._at(pool.rank, slot + p): source(pool.rank, packet=p) for p in packets}
        yield Store(f"write {tensor}", data)
        yield Fence()
        kernel = "symmetric kernel" if segment.peer_starts else "ordinary kernel"
        slots = yield from self.exchange(pool, kernel, slot)
        if segment.peer_starts:
            slots = [start + slot - segment.peer_starts[pool.rank] for start in segment.peer_starts]
        for packet in packets:
            copies = []
            for rank in self.ranks:
                address = self._at(rank, slots[rank] + packet)
                copies.append((yield Load(f"read {tensor} at {address}", address, PACKET_BYTES)))
            expected = self.format.add(source(rank, packet=packet) for rank in self.ranks)
            if difference := self.format.first_difference(self.format.add(copies), expected):
                yield Fail("corruption", f"wrong sum in {tensor}: {difference}", "wrong sum")
        yield from self.exchange(pool, kernel, 0)

    def exchange(self, pool: WindowAllocator, channel: str, value: int) -> Steps[list[int]]:
        """An all-gather with no timeout."""
        turn = pool.exchanges[channel]
        pool.exchanges[channel] += 1
        row = [
            self.channels[channel].at((turn * len(self.ranks) + r) * WORD_BYTES) for r in self.ranks
        ]
        yield Store(f"{channel} {turn}: enter", {row[pool.rank]: word(_PRESENT | value)})
        values = [value] * len(self.ranks)
        for rank in self.ranks:
            if rank != pool.rank:
                what = f"{channel} {turn}: wait for rank {rank}"
                data = yield Load(what, row[rank], until=any, waits_for=(f"rank {rank}",))
                values[rank] = number(data) ^ _PRESENT
        return values

    def _at(self, rank: int, slot: int) -> Address:
        return self.heaps[rank].at(slot * PACKET_BYTES)


def _tensor_sizes(keys: WindowScenario) -> dict[str, tuple[int, ...]]:
    """Each tensor's packets, by rank."""
    sizes: dict[str, tuple[int, ...]] = {}
    for index, step in enumerate(keys.steps):
        if problem := _problem(step, sizes, keys.ranks):
            raise BadKey(("steps", index), problem)
        if step.allocate is not None:
            given = step.packets
            sizes[step.allocate] = (given,) * keys.ranks if isinstance(given, int) else given
    return sizes


def _problem(step: PoolStep, sizes: dict[str, tuple[int, ...]], ranks: int) -> str | None:
    if (step.allocate is None) == (step.all_reduce is None):
        return "give either `allocate` or `all_reduce`"
    if step.allocate in sizes:
        return f"{step.allocate!r} is already allocated; use another name"
    if isinstance(step.packets, tuple) and len(step.packets) != ranks:
        return f"give one size, or one for each of {ranks} ranks"
    if step.all_reduce is None:
        return None
    if step.all_reduce not in sizes:
        return f"{step.all_reduce!r} is not allocated; allocate it in an earlier step"
    if len(set(sizes[step.all_reduce])) > 1 or not sizes[step.all_reduce][0]:
        return f"{step.all_reduce!r} needs the same size, above 0, on every rank"
    return None
