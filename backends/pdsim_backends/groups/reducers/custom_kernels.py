"""One rank's end of custom.cu: its workspace, and the launches on it."""

from ctypes import Structure, c_uint32, c_uint64, sizeof
from importlib.resources import files

from pdsim.protocols.choice import CUSTOM_BYTES, MOST_CUSTOM_RANKS
from pdsim.protocols.ops import PACKET_BYTES
from pdsim_backends.lamport.build import compile_cuda
from pdsim_backends.lamport.driver import Gpu

FUNCTIONS = (
    *(f"{n}_stage_{dtype}" for n in ("one", "two") for dtype in ("bf16", "fp16", "fp32")),
    "quick_bf16",
    "quick_fp16",
)
SOURCE = files("pdsim_backends.groups.reducers") / "custom.cu"
THREADS = 512
_MOST_BLOCKS = 36  # they wait for each other's peers, so all must be resident at once
_FLAG_BYTES = 4096
# After the flags come three areas: staged inputs, the sums of two stages, and the pool.
_STAGING_OFFSET, _SUMS_OFFSET, _POOL_OFFSET = (_FLAG_BYTES + n * CUSTOM_BYTES for n in range(3))

_Missing = c_uint32 * MOST_CUSTOM_RANKS


class _Arguments(Structure):
    _fields_ = (
        ("workspaces", c_uint64 * MOST_CUSTOM_RANKS),
        *((name, c_uint64) for name in ("inputs_offset", "sums_offset", "input", "output")),
        *((name, c_uint64) for name in ("missing", "timeout_ns")),
        *((name, c_uint32) for name in ("rank", "packets")),
    )


def compiler_flags(ranks: int) -> list[str]:
    defines = {
        "RANKS": ranks,
        "MOST_RANKS": MOST_CUSTOM_RANKS,
        "MOST_BLOCKS": _MOST_BLOCKS,
        "AREA_BYTES": CUSTOM_BYTES,
    }
    return ["--std=c++17", *(f"-D{name}={value}" for name, value in defines.items())]


def compile_custom(ranks: int, capability: int) -> bytes:
    return compile_cuda(SOURCE.read_bytes(), SOURCE.name, capability, compiler_flags(ranks))


class CustomKernels:
    """Its flags are zero on the device by the time that `handle` can be given to a peer."""

    def __init__(self, gpu: Gpu, cubin: bytes, rank: int) -> None:
        self._gpu = gpu
        self._functions = gpu.load(cubin, FUNCTIONS)
        self._workspace = gpu.allocate(_POOL_OFFSET + CUSTOM_BYTES)
        self._arguments = _Arguments(
            sums_offset=_SUMS_OFFSET, missing=gpu.allocate_on_host(sizeof(_Missing)), rank=rank
        )
        self._missing = _Missing.from_address(self._arguments.missing)
        self.handle = gpu.export(self._workspace)
        self.pool_address = self._workspace + _POOL_OFFSET

    def connect(self, handles: list[bytes]) -> None:
        for rank, handle in enumerate(handles):
            is_own = rank == self._arguments.rank
            address = self._workspace if is_own else self._gpu.map_peer(handle)
            self._arguments.workspaces[rank] = address

    def launch(
        self,
        function: str,
        stream: int,
        addresses: tuple[int, int],
        size_bytes: int,
        timeout_s: float,
        stages_input: bool = True,
    ) -> None:
        """`addresses` are of the input and the output. An input that is not staged is read where
        it lies, so it must be at the same place in every rank's pool, and not be the output.
        """
        arguments, (source, target) = self._arguments, addresses
        arguments.input, arguments.output = source if stages_input else 0, target
        arguments.inputs_offset = _STAGING_OFFSET if stages_input else source - self._workspace
        arguments.packets = packets = size_bytes // PACKET_BYTES
        arguments.timeout_ns = round(timeout_s * 1e9)
        blocks = min(-(-packets // THREADS), _MOST_BLOCKS)
        self._gpu.make_current()
        self._gpu.launch(self._functions[function], blocks, THREADS, stream, arguments)

    def missing_ranks(self) -> list[int]:
        return [rank for rank, is_missing in enumerate(self._missing) if is_missing]
