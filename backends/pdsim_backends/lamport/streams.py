"""Ranks as streams of one process, on a correctly created workspace."""

from pdsim.protocols.lamport import buffer_slots
from pdsim.protocols.ops import PACKET_BYTES, WORD_BYTES, number
from pdsim.protocols.sentinel import Sentinel
from pdsim.scenario.allreduce import AllReduceScenario
from pdsim_backends.lamport.driver import Gpu
from pdsim_backends.lamport.launch import Endpoint, Kernels


class StreamRanks:
    """Launch call by call across the ranks: a stream's queue is finite, and its kernels spin."""

    def __init__(
        self, gpu: Gpu, keys: AllReduceScenario, most_packets: int, timeout_s: float = 5.0
    ) -> None:
        kernels = Kernels(gpu, keys)
        slots = buffer_slots(keys.ranks, most_packets, two_shot=True)
        empty = number(Sentinel(keys).clear[:WORD_BYTES])
        ranks = range(keys.ranks)
        buffers = [gpu.allocate(keys.buffers * slots * PACKET_BYTES, empty) for _ in ranks]
        self.endpoints = [Endpoint(kernels, rank, buffers, slots, timeout_s) for rank in ranks]
        self.streams = [gpu.stream() for _ in ranks]
        self._gpu = gpu

    def finish(self) -> None:
        self._gpu.synchronize()
        spins = [str(spin) for each in self.endpoints if (spin := each.timed_out_spin())]
        if spins:
            raise TimeoutError("; ".join(spins))
