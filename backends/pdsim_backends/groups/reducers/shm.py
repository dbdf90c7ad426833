"""The all-reduce of CPU ranks on one host: stage, barrier, add every rank's copy, barrier."""

import torch
from torch import Tensor

from pdsim_backends.groups.reducers.reducer import Reducer, add_in_order
from pdsim_backends.ipc.shared_memory import SharedMemory

_COUNTER_BYTES = 64  # a cache line
_STAGING_BYTES, _POOL_BYTES = 2 * 2**20, 32 * 2**20
AREA_BYTES = _COUNTER_BYTES + _STAGING_BYTES + _POOL_BYTES


class ShmReducer(Reducer):
    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self._counters = [area[:_COUNTER_BYTES].cast("q") for area in memory.areas]
        self._data = [
            torch.frombuffer(area[_COUNTER_BYTES:], dtype=torch.uint8) for area in memory.areas
        ]
        self._missing: list[int] = []
        self.pool = self._data[memory.rank][_STAGING_BYTES:]

    def sum(self, tensor: Tensor, timeout_s: float) -> Tensor:
        offset = self.pool_offset(tensor)
        for index, piece in enumerate(torch.split(tensor, _STAGING_BYTES // tensor.itemsize)):
            start = 0 if offset is None else offset + (1 + index) * _STAGING_BYTES
            copies = [data[start : start + piece.nbytes].view(piece.dtype) for data in self._data]
            if offset is None:
                copies[self._memory.rank].copy_(piece)
            self._barrier(timeout_s)
            total = add_in_order(copies)
            self._barrier(timeout_s)
            piece.copy_(total)
        return tensor

    def missing_ranks(self) -> list[int]:
        return self._missing

    def _barrier(self, timeout_s: float) -> None:
        if self._missing:
            return
        memory, counters = self._memory, self._counters
        count = counters[memory.rank][0] = counters[memory.rank][0] + 1
        memory.wake(memory.peers)

        def late() -> list[int]:
            return [peer for peer in memory.peers if counters[peer][0] < count]

        if not memory.wait(lambda: not late(), timeout_s):
            self._missing = late()
