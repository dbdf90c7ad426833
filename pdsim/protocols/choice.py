"""Which all-reduce a tensor gets. The simulator and the real group coordinator both ask here.

Every rank of a group must reach the same answer, so it depends on nothing that they do not share.
The limits and the order of preference are those of SGLang 1.0.1.
"""

from typing import Literal

from msgspec import Struct

from pdsim.scenario.hardware import Algorithm as Algorithm
from pdsim.scenario.schema import AllReduceChoice

_KIB, _MIB = 2**10, 2**20
FIRST_NCCL_WITH_WINDOWS = 22703
WINDOW_BYTES = 64 * _MIB
LAMPORT_BYTES = 8 * _MIB
CUSTOM_BYTES = 16 * _MIB
MOST_CUSTOM_RANKS = 8

# The largest tensor that the custom all-reduce sums in one stage: by compute capability, then
# world size.
_ONE_STAGE_BYTES = {
    9: {2: 2 * _MIB, 3: 256 * _KIB, **dict.fromkeys(range(4, 8), 128 * _KIB), 8: 64 * _KIB},
    10: {
        2: CUSTOM_BYTES,
        3: 4 * _MIB,
        4: 640 * _KIB,
        5: 1536 * _KIB,
        6: _MIB,
        7: 640 * _KIB,
        8: 256 * _KIB,
    },
}
# Torch's symmetric memory is tuned for these compute capabilities and world sizes alone.
_SYMMETRIC_CAPABILITIES = (9, 10)
_SYMMETRIC_BELOW_BYTES = {2: 64 * _MIB, 4: 64 * _MIB, 6: 128 * _MIB, 8: 128 * _MIB}
_FLOATS = ("bf16", "fp16", "fp32")


class Fabric(Struct, frozen=True, kw_only=True):
    """What every rank of a group has."""

    world_size: int
    compute_capability: int  # the major number; 0 for CPU ranks
    multicast: bool
    peer_access: bool = True  # each rank can map the others' memory
    nvlink: bool = True  # between every two of their GPUs
    custom_kernels: bool = True  # they can be compiled, and run
    nccl_version: int = 0  # such as 22703 for 2.27.3; 0 without nccl4py

    @property
    def has_windows(self) -> bool:
        return self.nccl_version >= FIRST_NCCL_WITH_WINDOWS

    @property
    def has_custom(self) -> bool:
        return self.custom_kernels and self.peer_access and self.world_size <= MOST_CUSTOM_RANKS

    @property
    def symmetric_bytes(self) -> int:
        """The size of the symmetric buffer, which a tensor must be smaller than."""
        return _SYMMETRIC_BELOW_BYTES.get(self.world_size, 64 * _MIB)


def choose_all_reduce(
    fabric: Fabric,
    dtype: str,
    size_bytes: int,
    alignment_bytes: int = 16,
    forced: AllReduceChoice = "auto",
) -> Algorithm:
    """The first preference that can take the tensor. NCCL and gloo take any, so it never raises."""
    if size_bytes and dtype in _FLOATS:
        for algorithm in _preferences(fabric, dtype, forced):
            if _takes(algorithm, fabric, dtype, size_bytes, alignment_bytes):
                return algorithm
    return "nccl" if fabric.compute_capability else "gloo"


def custom_stages(fabric: Fabric, size_bytes: int) -> Literal[1, 2]:
    """In one stage each rank reads all of every input. In two it sums a slice, then gathers."""
    limits = _ONE_STAGE_BYTES.get(fabric.compute_capability, {})
    return 1 if size_bytes <= limits.get(fabric.world_size, _MIB) else 2


def _preferences(fabric: Fabric, dtype: str, forced: AllReduceChoice) -> tuple[Algorithm, ...]:
    if forced == "deterministic":
        return (forced,)
    if not fabric.compute_capability:
        return ("shm",) if forced in ("auto", "shm") else ()
    # Over PCIe, more than two ranks that all read from each other are no faster than NCCL's ring.
    default: tuple[Algorithm, ...] = ("custom",) if fabric.nvlink or fabric.world_size == 2 else ()
    match forced:
        case "auto" | "shm":
            return default
        case "torch-symm-mem":
            return (*default, *_tuned_symmetric(fabric, dtype))
        case "multimem":
            return ("multimem", "two-shot")
        case "quick":
            return ("quick", *default)
    return (forced,)


def _tuned_symmetric(fabric: Fabric, dtype: str) -> tuple[Algorithm, ...]:
    # Without multicast there may be no switch either, and then two-shot is the slower choice.
    if not (
        fabric.compute_capability in _SYMMETRIC_CAPABILITIES
        and fabric.world_size in _SYMMETRIC_BELOW_BYTES
        and fabric.multicast
        and dtype == "bf16"
    ):
        return ()
    return ("two-shot",) if fabric.world_size == 2 else ("multimem",)


def _takes(
    algorithm: Algorithm, fabric: Fabric, dtype: str, size_bytes: int, alignment_bytes: int
) -> bool:
    def aligned(unit_bytes: int) -> bool:
        return size_bytes % unit_bytes == 0 and alignment_bytes % unit_bytes == 0

    match algorithm:
        case "nccl-window":
            return fabric.has_windows and size_bytes <= WINDOW_BYTES
        case "shm":
            return fabric.peer_access
        case "custom":
            return fabric.has_custom and aligned(16) and size_bytes <= CUSTOM_BYTES
        case "quick":
            return fabric.has_custom and aligned(16) and dtype != "fp32"
        case "lamport":
            return fabric.peer_access and aligned(16) and size_bytes <= LAMPORT_BYTES
        case "multimem" | "two-shot":
            reaches = fabric.peer_access and (fabric.multicast or algorithm == "two-shot")
            fits = aligned(4) and size_bytes < fabric.symmetric_bytes
            return reaches and fits and dtype != "fp16"
    return True
