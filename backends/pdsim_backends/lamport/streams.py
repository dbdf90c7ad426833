"""Ranks as streams of one process, on a correctly created workspace."""

from pdsim.protocols.lamport import buffer_slots
from pdsim.protocols.ops import PACKET_BYTES, WORD_BYTES, number
from pdsim.protocols.sentinel import Sentinel
from pdsim.scenario.allreduce import AllReduceScenario
from pdsim_backends.lamport.driver import Gpu
from pdsim_backends.lamport.launch import Endpoint, Kernels
from pdsim_backends.lamport.reservation import Reservation


class StreamRanks:
    """Launch call by call across the ranks: a stream's queue is finite, and its kernels spin."""

    def __init__(
        self, gpu: Gpu, keys: AllReduceScenario, most_packets: int, timeout_s: float = 5.0
    ) -> None:
        kernels = Kernels(gpu, keys)
        slots = buffer_slots(keys.ranks, most_packets, two_shot=True)
        self._empty = number(Sentinel(keys).clear[:WORD_BYTES])
        ranks = range(keys.ranks)
        self.memories = [Reservation(gpu, keys.buffers * slots * PACKET_BYTES) for _ in ranks]
        buffers = [memory.address for memory in self.memories]
        self.endpoints = [Endpoint(kernels, rank, buffers, slots, timeout_s) for rank in ranks]
        self.streams = [gpu.stream() for _ in ranks]
        self._gpu = gpu
        self.refill()

    def checkpoint(self) -> None:
        """Gives the buffers' memory back, and keeps their addresses for graphs that hold them."""
        self.finish()
        for memory in self.memories:
            if memory.is_mapped:
                memory.release()

    def restore(self) -> None:
        unmapped = [memory for memory in self.memories if not memory.is_mapped]
        for memory in unmapped:
            memory.map()
        if unmapped:
            self.refill()

    def refill(self) -> None:
        """Every rank's sentinels are in place before any rank can push."""
        for memory, endpoint, stream in zip(
            self.memories, self.endpoints, self.streams, strict=True
        ):
            self._gpu.fill(memory.address, memory.size_bytes, self._empty, stream)
            endpoint.reset_round(stream)
        self._gpu.synchronize()

    def finish(self) -> None:
        self._gpu.synchronize()
        spins = [str(spin) for each in self.endpoints if (spin := each.timed_out_spin())]
        if spins:
            raise TimeoutError("; ".join(spins))
