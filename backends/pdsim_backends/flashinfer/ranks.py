"""One family's workspace on the card, with a stream for each rank."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from pdsim.core.errors import InputError
from pdsim.protocols.calls import Call
from pdsim.protocols.flashinfer.families import Areas, Family, Pointers
from pdsim.protocols.ops import WORD_BYTES, number
from pdsim.protocols.ptx.parse import Frames
from pdsim.protocols.sentinel import Sentinel
from pdsim.scenario.allreduce import InitStep
from pdsim_backends.flashinfer.guard import guarded_ptx, plain_ptx, stall_points
from pdsim_backends.lamport.driver import Gpu

_LEAST_CAPABILITY = 90


class Stall(NamedTuple):
    """Holds threads back before a line's first access to memory."""

    line: Frames = ()
    from_block: int = 0
    from_thread: int = 0


NO_STALL = Stall()


class FlashInferRanks:
    """Unless `guarded`, the PTX runs as compiled: no spin is bounded, and nothing multicasts."""

    def __init__(
        self, gpu: Gpu, family: Family, *, guarded: bool = True, streams: Sequence[int] = ()
    ) -> None:
        if gpu.capability < _LEAST_CAPABILITY:
            raise InputError(f"these kernels need compute capability 9.0, which {gpu.name} lacks")
        self._gpu, self._family, self._guarded = gpu, family, guarded
        ranks, module = family.keys.ranks, family.module
        ptx = guarded_ptx(module, ranks * family.uses_multicast) if guarded else plain_ptx(module)
        self._functions = gpu.load(ptx, tuple(module.entries))
        self._sizes = sizes = family.sizes()
        self._multicast = gpu.allocate((1 + ranks) * sizes.buffers)
        self.areas = [
            Areas(
                gpu.allocate(sizes.staging or WORD_BYTES),
                gpu.allocate(sizes.flags or WORD_BYTES),
                self._multicast + (1 + rank) * sizes.buffers,
                gpu.allocate(sizes.control),
            )
            for rank in range(ranks)
        ]
        tables = (family.table(self.areas, rank) for rank in range(ranks))
        self._tables = [gpu.holding(struct.pack(f"<{len(each)}Q", *each)) for each in tables]
        self._control_words = gpu.holding(family.control_words())
        self.released = gpu.allocate_on_host(WORD_BYTES)
        self.streams = list(streams) or [gpu.stream() for _ in range(ranks)]

    def as_allocated(self) -> None:
        """Puts the workspace as it is before the scenario's `init`."""
        keys = self._family.keys
        data = 0 if keys.allocator == "zeroed" else keys.dirty_word
        flags = keys.dirty_word if keys.allocator == "dirty" else 0
        for rank, (areas, stream) in enumerate(zip(self.areas, self.streams, strict=True)):
            for address, size_bytes, word in zip(
                areas, self._sizes, (data, flags, data), strict=False
            ):
                self._gpu.fill(address, size_bytes, word, stream)
            self.initialise(rank, "reset_control")
        self._gpu.synchronize()

    def initialise(self, rank: int, step: InitStep) -> None:
        """Queues the step's work on the device, if it has any."""
        gpu, areas, sizes, stream = self._gpu, self.areas[rank], self._sizes, self.streams[rank]
        if step == "fill" and (pattern := Sentinel(self._family.keys).fill):
            gpu.fill(areas.buffers, sizes.buffers, number(pattern[:WORD_BYTES]), stream)
        elif step == "zero_flags":
            gpu.fill(areas.flags, sizes.flags, 0, stream)
        elif step == "reset_control":
            gpu.copy(areas.control, self._control_words, sizes.control, stream)

    def launch(
        self,
        call: Call,
        rank: int,
        source: int,
        output: int,
        report: int = 0,
        stall: Stall = NO_STALL,
    ) -> None:
        pointers = Pointers(source, output, self._tables[rank], self._multicast, self.areas[rank])
        entry, shape, parameters = self._family.launch(call, rank, pointers)
        held = stall_points(entry).get(stall.line, 0), stall.from_block, stall.from_thread
        added = (self.released, report, self._multicast, self._sizes.buffers, *held) * self._guarded
        self._gpu.launch_clusters(
            self._functions[entry.name],
            (shape.grid, shape.cluster, shape.threads),
            self.streams[rank],
            [*parameters, *(struct.pack("<Q", each) for each in added)],
            pdl=self._family.keys.pdl,
        )
