"""All-reduce kernels whose flags are apart from their data.

Blocks pair up across ranks by index. Each rank's data region has two halves, and its flags are
tables of one word per block and source.
"""

from collections.abc import Callable, Iterator
from functools import partial

from pdsim.protocols.allreduce import AllReduce
from pdsim.protocols.kernels import BLOCK_WORDS_OFFSET, Block
from pdsim.protocols.ops import (
    PACKET_BYTES,
    WORD_BYTES,
    Address,
    Fence,
    Load,
    Program,
    Steps,
    Store,
    Update,
    number,
    word,
)


class Flagged(AllReduce):
    def data_bytes(self) -> int:
        return 2 * self.capacity_packets * PACKET_BYTES

    def flag_bytes(self) -> int:
        return 2 * self.most_blocks * len(self.ranks) * WORD_BYTES

    def peers(self, block: Block) -> list[int]:
        return [rank for rank in self.ranks if rank != block.rank]

    def flag(self, block: Block, holder: int, source: int, row: int, table: int = 0) -> Address:
        index = (table * self.most_blocks + row) * len(self.ranks) + source
        return block.workspace.flags[holder].at(index * WORD_BYTES)

    def slot(self, block: Block, holder: int, slot: int) -> Address:
        return block.workspace.data[holder].at(slot * PACKET_BYTES)

    def release(self) -> Program:
        """Ties the data written so far to the flag written next."""
        if self.keys.release:
            yield Fence()

    def raise_flags(self, block: Block, value: int, rows: range, table: int = 0) -> Program:
        data = {
            self.flag(block, peer, block.rank, row, table): word(value)
            for peer in self.peers(block)
            for row in rows
        }
        yield Store(block.says(f"send flag {value}"), data)

    def await_flags(self, block: Block, passes: Callable[[int], bool], table: int = 0) -> Program:
        for peer in self.peers(block):
            yield Load(
                block.says(f"poll rank {peer}'s flag"),
                self.flag(block, block.rank, peer, block.index, table),
                until=lambda data: passes(number(data)),
                waits_for=(f"rank {peer}",),
            )

    def stage_input(self, block: Block, start: int = 0) -> Program:
        mine = block.share(block.call.packets)
        data = {self.slot(block, block.rank, start + p): self.input(block, p) for p in mine}
        if data:
            yield Store(block.says("stage the input"), data)
        yield Fence(block.rank)  # in effect the work of the kernel before

    def pull(self, block: Block, holder: int, slot: int) -> Steps[bytes]:
        what = block.says(f"read rank {holder}'s slot {slot}")
        packet: bytes = yield Load(what, self.slot(block, holder, slot), PACKET_BYTES)
        return packet

    def pull_sum(self, block: Block, slot: int) -> Steps[bytes]:
        copies = []
        for holder in self.ranks:
            copies.append((yield from self.pull(block, holder, slot)))
        return self.format.add(copies)

    def sum_everything(self, block: Block, start: int = 0) -> Program:
        for packet in block.share(block.call.packets):
            yield from self.output(block, packet, (yield from self.pull_sum(block, start + packet)))

    def owners(self, block: Block) -> Iterator[tuple[int, int]]:
        """The block's packets with their owners. Slices are contiguous, the first ones longer."""
        each, extra = divmod(block.call.packets, len(self.ranks))
        owners = [rank for rank in self.ranks for _ in range(each + (rank < extra))]
        return ((packet, owners[packet]) for packet in block.share(block.call.packets))

    def sum_own_slice(self, block: Block, holders: list[int], start: int) -> Program:
        for packet, owner in self.owners(block):
            if owner == block.rank:
                total = yield from self.pull_sum(block, packet)
                data = {self.slot(block, holder, start + packet): total for holder in holders}
                yield Store(block.says(f"store the sum of packet {packet}"), data)

    def collect(self, block: Block, start: int, *, from_owners: bool) -> Program:
        for packet, owner in self.owners(block):
            total = yield from self.pull(
                block, owner if from_owners else block.rank, start + packet
            )
            yield from self.output(block, packet, total)


class PhaseBarrier(Flagged):
    """FlashInfer's fused two-shot: a phase that steps 0, 1, 2, and a poll until it has moved."""

    def two_shot(self, block: Block) -> Program:
        phase, *_ = yield from self.read_round(block)
        yield from self.stage_input(block)
        phase = yield from self.barrier(block, phase)
        yield from self.sum_own_slice(block, list(self.ranks), block.call.packets)
        phase = yield from self.barrier(block, phase)
        yield from self.collect(block, block.call.packets, from_owners=False)
        yield from self.advance_round(block, [phase])
        yield Fence()  # a row may pass to another block in the next kernel

    def rows(self, block: Block) -> range:
        """Rows of absent blocks are kept current, so that a larger grid meets no stale phase."""
        return block.share(self.most_blocks)

    def barrier(self, block: Block, previous: int) -> Steps[int]:
        phase = (previous + 1) % 3
        yield from self.release()
        yield from self.raise_flags(block, phase, self.rows(block))
        yield from self.await_flags(block, lambda flag: flag != previous)
        return phase


class CounterBarrier(Flagged):
    """vLLM's custom all-reduce: each block counts its barriers and waits for equality."""

    def one_shot(self, block: Block) -> Program:
        yield from self.stage_input(block)
        yield from self.barrier(block)
        yield from self.sum_everything(block)
        yield from self.barrier(block)

    def two_shot(self, block: Block) -> Program:
        yield from self.stage_input(block)
        yield from self.barrier(block)
        yield from self.sum_own_slice(block, [block.rank], self.capacity_packets)
        yield from self.release()
        yield from self.barrier(block)
        yield from self.collect(block, self.capacity_packets, from_owners=True)

    def barrier(self, block: Block) -> Program:
        own = block.workspace.control[block.rank].at(BLOCK_WORDS_OFFSET + block.index * WORD_BYTES)
        count = number((yield Load(block.says("read the barrier count"), own))) + 1
        yield Store(block.says("raise the barrier count"), {own: word(count)})
        table = count % self.keys.flag_tables
        yield from self.raise_flags(block, count, range(block.index, block.index + 1), table)
        yield from self.await_flags(block, lambda flag: flag == count, table)


class SignalPad(Flagged):
    """Torch's symmetric memory: a sender swaps 0 for 1, and the receiver swaps it back."""

    def one_shot(self, block: Block) -> Program:
        yield from self.stage_input(block)
        yield from self.barrier(block)
        yield from self.sum_everything(block)
        yield from self.closing_barrier(block)

    def two_shot(self, block: Block) -> Program:
        yield from self.stage_input(block)
        yield from self.barrier(block)
        yield from self.sum_own_slice(block, list(self.ranks), 0)
        yield from self.closing_barrier(block)
        yield from self.collect(block, 0, from_owners=False)

    def closing_barrier(self, block: Block) -> Program:
        yield from self.barrier(block)

    def barrier(self, block: Block) -> Program:
        yield from self.release()
        for peer in self.peers(block):
            pad = self.flag(block, peer, block.rank, block.index)
            what = block.says(f"put a signal to rank {peer}")
            yield Update(what, pad, partial(_swap, 0, 1), (f"rank {peer}",))
        for peer in self.peers(block):
            pad = self.flag(block, block.rank, peer, block.index)
            what = block.says(f"take rank {peer}'s signal")
            yield Update(what, pad, partial(_swap, 1, 0), (f"rank {peer}",))


class RoundFlag(Flagged):
    """One flag a call, equal to the round's number; its parity picks the table and the half."""

    def one_shot(self, block: Block) -> Program:
        on_device = self.keys.round_state == "device"
        done = (yield from self.read_round(block))[0] if on_device else block.call.host_round
        value = done + 1
        start = value % 2 * self.capacity_packets
        table = value % self.keys.flag_tables
        yield from self.stage_input(block, start)
        yield from self.raise_flags(block, value, range(block.index, block.index + 1), table)
        yield from self.await_flags(block, lambda flag: flag == value, table)
        yield from self.sum_everything(block, start)
        if on_device:
            yield from self.advance_round(block, [value])


def _swap(expected: int, new: int, found: int) -> int | None:
    return new if found == expected else None
