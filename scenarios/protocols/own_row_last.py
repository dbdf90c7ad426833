"""A patch: the phase barrier refreshes unused rows before it raises the flag that peers poll."""

from pdsim.protocols.barriers import PhaseBarrier
from pdsim.protocols.kernels import Block
from pdsim.protocols.ops import Fence, Program


class OwnRowLast(PhaseBarrier):
    def raise_flags(self, block: Block, value: int, rows: range, table: int = 0) -> Program:
        yield from super().raise_flags(block, value, rows[1:], table)
        yield Fence()
        yield from super().raise_flags(block, value, rows[:1], table)
