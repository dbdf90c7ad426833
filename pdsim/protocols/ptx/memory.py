"""The 64-bit addresses by which a kernel knows a protocol's regions."""

from pdsim.protocols.ops import Address, Region
from pdsim.protocols.ptx.instructions import WINDOW_BYTES, WINDOWS

_FIRST_WINDOW = 16


class AddressSpace:
    """Allocations lie far apart, so that a stray access is blamed on the one that it left."""

    def __init__(self) -> None:
        self.constants: dict[int, bytes] = {}
        self._regions: dict[int, tuple[Region, ...]] = {}
        self._starts: dict[tuple[Region, ...], int] = {}

    def of(self, *regions: Region) -> int:
        """Several regions get one multicast address, at which a store reaches them all."""
        if regions not in self._starts:
            self._starts[regions] = start = self._next_start()
            self._regions[start] = regions
        return self._starts[regions]

    def constant(self, contents: bytes) -> int:
        start = self._next_start()
        self.constants[start] = contents
        return start

    def resolve(self, address: int, shared: Region | None) -> list[Address]:
        """Empty where nothing is mapped. `shared` is the block's shared memory."""
        start = (address + WINDOW_BYTES // 2) // WINDOW_BYTES * WINDOW_BYTES
        regions = (
            (shared,) if shared and start == WINDOWS["shared"] else self._regions.get(start, ())
        )
        return [region.at(address - start) for region in regions]

    def _next_start(self) -> int:
        return (_FIRST_WINDOW + len(self.constants) + len(self._regions)) * WINDOW_BYTES
