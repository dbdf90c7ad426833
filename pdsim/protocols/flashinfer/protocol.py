"""Runs the compiled kernels, a thread to an actor, on the workspace that the scenario sets up."""

from functools import lru_cache, partial

from pdsim.core.errors import InputError
from pdsim.core.findings import Finding
from pdsim.protocols.allreduce import AllReduce
from pdsim.protocols.calls import Call
from pdsim.protocols.device import Device, Worker
from pdsim.protocols.evidence import Examiner
from pdsim.protocols.flashinfer.explain import explained
from pdsim.protocols.flashinfer.families import MOST_INTERPRETED_THREADS, Areas, Pointers, family_of
from pdsim.protocols.flashinfer.source import Source
from pdsim.protocols.flashinfer.sums import Sums
from pdsim.protocols.kernels import Tag
from pdsim.protocols.machine import Machine
from pdsim.protocols.ops import PACKET_BYTES, Fail, Fence, Load, Program, Region, Store
from pdsim.protocols.ptx.kernel import Kernel
from pdsim.protocols.ptx.memory import AddressSpace
from pdsim.protocols.ptx.parse import Line
from pdsim.protocols.ptx.thread import Grid
from pdsim.protocols.sentinel import Sentinel

_UNWRITTEN = b"\xff"  # a NaN in every type
_kernel = lru_cache(maxsize=24)(Kernel)


class FlashInfer(AllReduce, Examiner):
    def setup(self) -> None:
        self.family = family = family_of(self.keys)
        self.source, self.sums = Source(self.keys), Sums(self.keys)
        if family.threads > MOST_INTERPRETED_THREADS:
            raise InputError(
                f"the calls launch {family.threads:,} threads, and at most "
                f"{MOST_INTERPRETED_THREADS:,} are interpreted; use fewer calls, tokens, ranks or "
                "`token_packets`"
            )
        kernels = [_kernel(family.entry(call)) for call in family.calls]
        self._ran = {kernel: bytearray(len(kernel.code)) for kernel in kernels}
        self._memory = AddressSpace()
        super().setup()
        self._areas = {stream: self._map(stream) for stream in self.workspaces}

    def data_bytes(self) -> int:
        return self.family.sizes().buffers

    def flag_bytes(self) -> int:
        return self.family.sizes().flags

    def control_words(self) -> bytes:
        return self.family.control_words()

    def fill_pattern(self) -> bytes | None:
        return Sentinel(self.keys).fill

    def bounds(self) -> str:
        keys, calls = self.keys, self.family.calls
        kinds = " and ".join(dict.fromkeys("two-shot" if c.two_shot else "one-shot" for c in calls))
        shapes = (str(self.family.shape(call)) for call in calls)
        return (
            f"{keys.kernel_family} {kinds}, {keys.ranks} ranks, {keys.dtype}, "
            f"{keys.inputs} inputs, "
            f"calls of {[call.packets for call in calls]} tokens of {self.family.hidden} elements, "
            f"launched as [{', '.join(shapes)}] blocks x threads"
            + " with PDL" * keys.pdl
            + " and the early trigger" * (not keys.trigger_completion_at_end)
        )

    def lines(self) -> tuple[set[Line], set[Line]]:
        """The source lines that were compiled into the kernels, and those that have run."""
        compiled: set[Line] = set()
        ran: set[Line] = set()
        for kernel, marks in self._ran.items():
            compiled |= kernel.lines(range(len(marks)))
            ran |= kernel.lines(index for index, mark in enumerate(marks) if mark)
        return compiled, ran

    def launch(self, device: Device, call: Call) -> None:
        rank, name = device.rank, f"call {call.number}"
        stream = call.stream if self.keys.workspace_per_stream else 0
        areas, size_bytes = self._areas[stream], call.packets * self.family.token_bytes
        source, output = (
            self.region(f"rank {rank}'s {what} of {name}", size_bytes, _UNWRITTEN, rank=rank)
            for what in ("input", "output")
        )
        table = b"".join(each.to_bytes(8, "little") for each in self.family.table(areas, rank))
        memory = self._memory
        multicast = memory.of(*self.workspaces[stream].data)
        pointers = Pointers(
            memory.of(source), memory.of(output), memory.constant(table), multicast, areas[rank]
        )
        entry, shape, parameters = self.family.launch(call, rank, pointers)
        kernel = _kernel(entry)
        ran, describe = self._ran[kernel], self.source.describe
        grid = Grid(rank, call.number, kernel, shape, parameters, memory, ran, describe)
        grid.allocate(self)
        blocks: list[dict[str, Worker]] = [{} for _ in range(shape.blocks)]
        for position in shape.positions():
            label = f"block {position.block} thread {position.thread}"
            blocks[position.block][label] = partial(grid.run, position)
        data = self.sums.input(rank, call.number, size_bytes // PACKET_BYTES)
        around = partial(self._produce_and_consume, call, source, data, output)
        device.launch_workers(name, call.stream, blocks, pdl=self.keys.pdl, around=around)

    def examine_run(self, machine: Machine, finding: Finding | None) -> Finding | None:
        return explained(machine, finding, self.source)

    def _produce_and_consume(
        self, call: Call, source: Region, data: bytes, output: Region, kernel: Program
    ) -> Program:
        """Stands for the kernels on either side, of which the first triggers at once."""
        if call.detached:
            yield Fail("crash", f"call {call.number}: the workspace is unmapped", "illegal address")
        tag = Tag("input", source.rank or 0, call.number)
        yield Store(
            f"call {call.number}: the kernel before writes the input", {source.at(): data}, tag
        )
        yield Fence()
        yield from kernel
        for packet in range(len(data) // PACKET_BYTES):
            what = f"call {call.number}: the kernel after reads packet {packet}"
            total = yield Load(what, output.at(packet * PACKET_BYTES), PACKET_BYTES)
            if error := self.sums.error(call.number, packet, total):
                yield Fail("corruption", error, "wrong sum")

    def _map(self, stream: int) -> list[Areas]:
        space, size_bytes = self.workspaces[stream], self.family.sizes().staging
        staging = [
            self.region(f"rank {rank}'s staging", size_bytes, data.pattern, rank=rank)
            for rank, data in enumerate(space.data)
        ]
        ranks = zip(staging, space.flags, space.data, space.control, strict=True)
        return [Areas(*map(self._memory.of, regions)) for regions in ranks]
