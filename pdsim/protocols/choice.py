"""Which all-reduce a tensor gets. The simulator and the real group coordinator both ask here.

Every rank of a group must reach the same answer, so it depends on nothing that they do not share.
"""

from typing import Literal

from msgspec import Struct

from pdsim.scenario.schema import AllReduceChoice

Algorithm = Literal["nccl", "nccl-window", "multimem", "two-shot", "lamport"]

_MIB = 2**20
FIRST_NCCL_WITH_WINDOWS = 22703
WINDOW_BYTES = 64 * _MIB
LAMPORT_BYTES = 8 * _MIB

# Where symmetric memory beats NCCL, as SGLang has it: by compute capability, then world size.
_SYMMETRIC_BELOW_BYTES = {
    9: {2: 64 * _MIB, 4: 32 * _MIB, 6: 64 * _MIB, 8: 64 * _MIB},
    10: {2: 64 * _MIB, 4: 32 * _MIB, 6: 128 * _MIB, 8: 128 * _MIB},
}
_MULTIMEM_WORLD_SIZES = {9: (4, 6, 8), 10: (6, 8)}
_FLOATS = ("bf16", "fp16", "fp32")


class Fabric(Struct, frozen=True, kw_only=True):
    """What every rank of a group has."""

    world_size: int
    compute_capability: int  # the major number
    multicast: bool
    peer_access: bool = True  # each rank can map the others' memory
    nccl_version: int = 0  # such as 22703 for 2.27.3; 0 without nccl4py

    @property
    def has_windows(self) -> bool:
        return self.nccl_version >= FIRST_NCCL_WITH_WINDOWS

    @property
    def symmetric_bytes(self) -> int:
        """The size of the symmetric buffer, which a tensor must be smaller than."""
        sizes = _SYMMETRIC_BELOW_BYTES.get(self.compute_capability, {})
        return sizes.get(self.world_size, 64 * _MIB)


def choose_all_reduce(
    fabric: Fabric,
    dtype: str,
    size_bytes: int,
    alignment_bytes: int = 16,
    forced: AllReduceChoice = "auto",
) -> Algorithm:
    """The first preference that can take the tensor. Plain NCCL takes any, so this never raises."""
    for algorithm in _preferences(fabric, dtype, forced):
        if _takes(algorithm, fabric, dtype, size_bytes, alignment_bytes):
            return algorithm
    return "nccl"


def _preferences(fabric: Fabric, dtype: str, forced: AllReduceChoice) -> tuple[Algorithm, ...]:
    if forced == "multimem":
        return ("multimem", "two-shot")
    if forced != "auto":
        return (forced,)
    if not fabric.peer_access:
        return ()
    tuned = fabric.world_size in _SYMMETRIC_BELOW_BYTES.get(fabric.compute_capability, ())
    # Without multicast there may be no switch either, and then two-shot is the slower choice.
    if not (tuned and fabric.multicast and dtype == "bf16"):
        return ("nccl-window",)
    if fabric.world_size in _MULTIMEM_WORLD_SIZES[fabric.compute_capability]:
        return ("multimem", "nccl-window")
    return ("two-shot", "nccl-window")


def _takes(
    algorithm: Algorithm, fabric: Fabric, dtype: str, size_bytes: int, alignment_bytes: int
) -> bool:
    def aligned(unit_bytes: int) -> bool:
        return size_bytes % unit_bytes == 0 and alignment_bytes % unit_bytes == 0

    if algorithm == "nccl":
        return True
    if size_bytes == 0 or dtype not in _FLOATS:
        return False
    if algorithm == "nccl-window":
        return fabric.has_windows and size_bytes <= WINDOW_BYTES
    if not fabric.peer_access:
        return False
    if algorithm == "lamport":
        return aligned(16) and size_bytes <= LAMPORT_BYTES
    if algorithm == "multimem" and not fabric.multicast:
        return False
    return dtype != "fp16" and aligned(4) and size_bytes < fabric.symmetric_bytes
