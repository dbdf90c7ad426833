"""What all-reduce kernels share: the workspace, its control words, and the judging of sums."""

from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from pdsim.core.problems import BadKey
from pdsim.protocols.bits import Format
from pdsim.protocols.calls import Call, plan_calls, uses_multicast
from pdsim.protocols.device import Dependency, Device
from pdsim.protocols.model import Protocol
from pdsim.protocols.ops import (
    WORD_BYTES,
    Fail,
    Load,
    Program,
    Region,
    Steps,
    Store,
    Update,
    number,
    word,
)
from pdsim.scenario.allreduce import AllReduceScenario

# The control region: three words of round state, the arrival counter, then a word for each block.
ROUND_BYTES = 3 * WORD_BYTES
BLOCK_WORDS_OFFSET = ROUND_BYTES + WORD_BYTES


class Tag(NamedTuple):
    """Marks a step that the real kernels can be made to take at a set time."""

    kind: str
    rank: int
    call: int = 0
    block: int = 0


@dataclass(frozen=True)
class Workspace:
    """Each list is by rank. Peers map `data` and `flags`, but never touch `control`."""

    data: list[Region]
    flags: list[Region]
    control: list[Region]


@dataclass(frozen=True)
class Block:
    """One block of one rank's kernel for one call."""

    rank: int
    index: int
    call: Call
    workspace: Workspace
    dependency: Dependency | None = None  # under programmatic dependent launch

    def share(self, count: int) -> range:
        """The items out of `count` that fall to this block."""
        return range(self.index, count, self.call.blocks)

    def says(self, what: str) -> str:
        return f"call {self.call.number}: {what}"

    def tag(self, kind: str) -> Tag:
        return Tag(kind, self.rank, self.call.number, self.index)


class AllReduceKernels(Protocol[AllReduceScenario]):
    """A family of kernels supplies `data_bytes`, `flag_bytes`, `one_shot` and `two_shot`."""

    def data_bytes(self) -> int:
        raise NotImplementedError

    def flag_bytes(self) -> int:
        return 0

    def control_words(self) -> bytes:
        """As they start, and as `reset_control` leaves them."""
        return bytes(BLOCK_WORDS_OFFSET + self.most_blocks * WORD_BYTES)

    def fill_pattern(self) -> bytes | None:
        return None

    def one_shot(self, block: Block) -> Program:
        raise NotImplementedError

    def two_shot(self, block: Block) -> Program:
        raise NotImplementedError

    def setup(self) -> None:
        keys = self.keys
        self.ranks = range(keys.ranks)
        self.format = Format(keys.dtype, keys.fast_math)
        self.multicast = uses_multicast(keys)
        self.entries = plan_calls(keys)
        self.calls = [entry for entry in self.entries if isinstance(entry, Call)]
        self.capacity_packets = keys.workspace_packets or max(call.packets for call in self.calls)
        self.most_blocks = max(call.blocks for call in self.calls)
        self.world_size = keys.world_size or keys.ranks
        if self.world_size < keys.ranks:
            raise BadKey(("world_size",), f"{self.world_size} is less than ranks ({keys.ranks})")
        self.expected_sum = cache(self._expected_sum)
        widths = {keys.fill_stream: 1}
        apart = keys.pdl or keys.kernels  # blocks are then actors of their own, not the stream's
        for call in self.calls:
            widths[call.stream] = max(widths.get(call.stream, 1), 1 if apart else call.blocks)
        self.devices = [Device(self, rank, widths) for rank in self.ranks]
        alone = list(widths.values()) == [1] and not apart
        streams = sorted({call.stream for call in self.calls}) if keys.workspace_per_stream else [0]
        self.workspaces = {stream: self._allocate(stream, alone) for stream in streams}

    def bounds(self) -> str:
        keys = self.keys
        sizes = [call.packets for call in self.calls]
        return f"{keys.algorithm}, {keys.ranks} ranks, {keys.dtype}, calls of {sizes} packets"

    def kernel(self, block: Block) -> Program:
        keys, dependency = self.keys, block.dependency
        if dependency and keys.pdl_wait == "first":
            yield from dependency.wait()
        if dependency and not keys.trigger_completion_at_end:
            yield from dependency.trigger()
        if block.call.detached:  # a graph replay passes no host check
            yield Fail("crash", block.says("the workspace is unmapped"), "illegal address")
        elif block.call.two_shot:
            yield from self.two_shot(block)
        else:
            yield from self.one_shot(block)
        if dependency and keys.trigger_completion_at_end:
            yield from dependency.trigger()

    def input(self, block: Block, packet: int) -> bytes:
        return self.format.input_packet(self.keys.inputs, block.rank, block.call.number, packet)

    def output(self, block: Block, packet: int, total: bytes) -> Program:
        expected = self.expected_sum(block.call.number, packet)
        if difference := self.format.first_difference(total, expected):
            what = block.says(f"wrong sum in packet {packet}: {difference}")
            yield Fail("corruption", what, "wrong sum")

    def read_round(self, block: Block) -> Steps[list[int]]:
        control = block.workspace.control[block.rank]
        what = block.says("read the control words")
        data = yield Load(what, control.at(), ROUND_BYTES, tag=block.tag("begin"))
        if block.dependency and self.keys.pdl_wait == "after-control-words":
            yield from block.dependency.wait()
        if self._counts_arrivals(block):
            yield Update(block.says("arrive"), control.at(ROUND_BYTES), lambda count: count + 1)
        return [number(data[at : at + WORD_BYTES]) for at in range(0, ROUND_BYTES, WORD_BYTES)]

    def advance_round(self, block: Block, words: list[int]) -> Program:
        if block.index:
            return
        control = block.workspace.control[block.rank]
        data = {control.at(): b"".join(map(word, words))}
        if self._counts_arrivals(block):
            yield Load(
                block.says("wait until every block has read the control words"),
                control.at(ROUND_BYTES),
                until=lambda count: number(count) >= block.call.blocks,
                waits_for=(f"rank {block.rank}",),
            )
            data[control.at(ROUND_BYTES)] = word(0)
        what = block.says("advance the control words")
        yield Store(what, data, tag=block.tag("advance"))

    def _counts_arrivals(self, block: Block) -> bool:
        return self.keys.arrival_counter and block.call.blocks > 1

    def _expected_sum(self, call: int, packet: int) -> bytes:
        make = partial(self.format.input_packet, self.keys.inputs)
        return self.format.add(make(rank, call, packet) for rank in self.ranks)

    def _allocate(self, stream: int, alone: bool) -> Workspace:
        keys = self.keys
        data = word(0 if keys.allocator == "zeroed" else keys.dirty_word)
        flags = word(keys.dirty_word if keys.allocator == "dirty" else 0)
        suffix = f" of stream {stream}" if keys.workspace_per_stream else ""

        def each(name: str, size_bytes: int, pattern: bytes, private: bool) -> list[Region]:
            return [
                self.region(
                    f"rank {rank}'s {name}{suffix}",
                    size_bytes,
                    pattern,
                    rank=rank,
                    private_to=f"rank {rank}" if private else None,
                )
                for rank in self.ranks
            ]

        control = self.control_words()
        return Workspace(
            each("buffers", self.data_bytes(), data, False),
            each("flags", self.flag_bytes(), flags, False),
            each("control words", len(control), control, alone),
        )
