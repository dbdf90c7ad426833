"""Device addresses that outlive the memory behind them, as a checkpoint needs."""

from pdsim_backends.lamport.driver import Gpu, bindings, checked


class Reservation:
    """Captured graphs hold its addresses, so they stay valid across `release` and `map`."""

    def __init__(self, gpu: Gpu, size_bytes: int) -> None:
        self._cuda = cuda = bindings("driver")
        self._properties = properties = cuda.CUmemAllocationProp()
        self._access = cuda.CUmemAccessDesc()
        properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in properties.location, self._access.location:
            location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = gpu.index
        least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granule = int(checked(cuda.cuMemGetAllocationGranularity(properties, least)))
        self.size_bytes = -(-size_bytes // granule) * granule
        self.address = int(checked(cuda.cuMemAddressReserve(self.size_bytes, 0, 0, 0)))
        self.is_mapped = False
        gpu.on_close(self._free)
        self.map()

    def map(self) -> None:
        """Puts new memory at the addresses. It holds whatever the driver left in it."""
        cuda = self._cuda
        handle = checked(cuda.cuMemCreate(self.size_bytes, self._properties, 0))
        try:
            checked(cuda.cuMemMap(self.address, self.size_bytes, 0, handle, 0))
        finally:
            cuda.cuMemRelease(handle)  # the mapping is now all that keeps the memory
        self.is_mapped = True
        checked(cuda.cuMemSetAccess(self.address, self.size_bytes, [self._access], 1))

    def release(self) -> None:
        """No rank's kernel may still be running."""
        checked(self._cuda.cuMemUnmap(self.address, self.size_bytes))
        self.is_mapped = False

    def _free(self) -> None:
        if self.is_mapped:
            self._cuda.cuMemUnmap(self.address, self.size_bytes)
        self._cuda.cuMemAddressFree(self.address, self.size_bytes)
