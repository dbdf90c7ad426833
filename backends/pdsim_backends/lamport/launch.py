"""One rank's end of a workspace, and the launches on it."""

from ctypes import Structure, c_uint32, c_uint64, sizeof
from dataclasses import dataclass

from pdsim.protocols.ops import PACKET_BYTES, WORD_BYTES
from pdsim.scenario.allreduce import AllReduceScenario
from pdsim_backends.lamport.build import FUNCTIONS, MOST_RANKS, compile_kernels
from pdsim_backends.lamport.driver import Gpu

CONTROL_BYTES = 32
_ROUND_BYTES = 16  # the control words, less the count of calls and the mark of a timeout
_NO_SLOT = 2**32 - 1
_THREADS = 128


class Arguments(Structure):
    _fields_ = (
        ("buffers", c_uint64 * MOST_RANKS),
        *((name, c_uint64) for name in ("input", "output", "control", "report", "turns")),
        *((name, c_uint64) for name in ("start_ns", "turn_ns", "timeout_ns")),
        *((name, c_uint32) for name in ("rank", "packets", "buffer_slots", "total_slots")),
        ("repeats", c_uint32),
        ("host_round", c_uint32 * 3),
    )


class _Report(Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("gave_up", "call", "buffer", "slot", "source")),
        ("words", c_uint32 * 4),
    )


class _Fill(Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("words", "count", "not_before_ns")),
        ("pattern", c_uint32),
    )


@dataclass(frozen=True)
class TimedOutSpin:
    rank: int
    call: int
    buffer: int
    slot: int | None  # None: it waited for its own blocks to arrive
    source: int
    words: tuple[int, ...]

    @property
    def operation(self) -> str:
        if self.slot is None:
            return f"call {self.call}: wait until every block has read the control words"
        return f"call {self.call}: poll buffer {self.buffer}, slot {self.slot}"

    def __str__(self) -> str:
        held = " ".join(f"{word:08x}" for word in self.words)
        return f"rank {self.rank} gave up on rank {self.source} in {self.operation!r} ({held})"


class Kernels:
    def __init__(self, gpu: Gpu, keys: AllReduceScenario, *, forced: bool = False) -> None:
        self.gpu = gpu
        self.functions = gpu.load(compile_kernels(keys, gpu.capability, forced=forced), FUNCTIONS)
        # Blocks spin on each other, so those of all ranks on the card must be resident together.
        self.most_blocks = max(1, gpu.attribute("MULTIPROCESSOR_COUNT") // keys.ranks)

    def fill(
        self, address: int, size_bytes: int, pattern: int, stream: int, not_before_ns: int = 0
    ) -> None:
        argument = _Fill(address, size_bytes // WORD_BYTES, not_before_ns, pattern)
        self.gpu.launch(self.functions["fill"], 1, _THREADS, stream, argument)

    def clock_ns(self) -> int:
        address = self.gpu.allocate(8)
        self.gpu.launch(self.functions["read_clock"], 1, 1, 0, c_uint64(address))
        return int.from_bytes(self.gpu.download(address, 8), "little")


class Endpoint:
    """`buffers` holds every rank's area as this process addresses it. Use it from one thread."""

    def __init__(
        self, kernels: Kernels, rank: int, buffers: list[int], buffer_slots: int, timeout_s: float
    ) -> None:
        self._kernels = kernels
        gpu = kernels.gpu
        self.arguments = Arguments(
            control=gpu.allocate(CONTROL_BYTES),
            report=gpu.allocate_on_host(sizeof(_Report)),
            timeout_ns=round(timeout_s * 1e9),
            rank=rank,
            buffer_slots=buffer_slots,
        )
        self.arguments.buffers[: len(buffers)] = buffers
        self._report = _Report.from_address(self.arguments.report)

    def launch(
        self,
        function: str,
        stream: int,
        addresses: tuple[int, int],
        size_bytes: int,
        grid: tuple[int, int] | None = None,
        *,
        pdl: bool = False,
    ) -> None:
        """`addresses` are of the input and the output, and `grid` is blocks and threads."""
        kernels, arguments = self._kernels, self.arguments
        arguments.input, arguments.output = addresses
        arguments.packets = packets = size_bytes // PACKET_BYTES
        blocks, threads = grid or (min(-(-packets // _THREADS), kernels.most_blocks), _THREADS)
        kernel = kernels.functions[function]
        if pdl:
            shape = (blocks, 1), None, threads
            kernels.gpu.launch_clusters(kernel, shape, stream, [bytes(arguments)], pdl=True)
        else:
            kernels.gpu.launch(kernel, blocks, threads, stream, arguments)

    def reset_round(self, stream: int) -> None:
        self._kernels.gpu.fill(self.arguments.control, _ROUND_BYTES, 0, stream)

    def timed_out_spin(self) -> TimedOutSpin | None:
        """Reads host memory, so it neither waits for the device nor needs it."""
        report = self._report
        if not report.gave_up:
            return None
        slot = None if report.slot == _NO_SLOT else report.slot
        where = report.call, report.buffer, slot, report.source
        return TimedOutSpin(self.arguments.rank, *where, tuple(report.words))
