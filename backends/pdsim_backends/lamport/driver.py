"""The part of the CUDA driver that the kernels need, through cuda-python."""

import ctypes
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import Any, Self

from pdsim.core.errors import InputError
from pdsim_backends.requirements import INSTALL_GPU

_IPC_HANDLE_BYTES = 64


class CudaError(RuntimeError):
    pass


def bindings(name: str) -> Any:
    try:
        return import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise InputError(f"the Lamport kernels need cuda-python; run {INSTALL_GPU}") from error


def checked(returned: tuple[Any, ...]) -> Any:
    """cuda-python gives back a status, then any results."""
    if int(returned[0]):
        raise CudaError(returned[0].name)
    return returned[1] if len(returned) > 1 else None


class Gpu:
    """One card's primary context, which torch shares. Closing frees what was made through it."""

    def __init__(self, index: int = 0) -> None:
        # Streams that share a hardware queue run in turn, and a rank would spin on a queued peer.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        self.index = index
        self._cuda = cuda = bindings("driver")
        try:
            checked(cuda.cuInit(0))
            self._device = checked(cuda.cuDeviceGet(index))
        except (RuntimeError, OSError) as error:
            raise InputError(f"no CUDA device is usable ({error}); use `--backend sim`") from error
        self._context = checked(cuda.cuDevicePrimaryCtxRetain(self._device))
        self._owned = ExitStack()
        self._is_abandoned = False
        self._owned.callback(cuda.cuDevicePrimaryCtxRelease, self._device)
        self.make_current()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._is_abandoned:
            self.make_current()
            self._cuda.cuCtxSynchronize()
            self._owned.close()

    def on_close(self, free: Callable[[], None]) -> None:
        self._owned.callback(free)

    def abandon(self) -> None:
        """For when a kernel cannot be ended: closing would wait for it for ever."""
        self._is_abandoned = True

    def make_current(self) -> None:
        """Needed once in each thread."""
        checked(self._cuda.cuCtxSetCurrent(self._context))

    @property
    def name(self) -> str:
        name: bytes = checked(self._cuda.cuDeviceGetName(128, self._device))
        return name.partition(b"\0")[0].decode()

    @property
    def capability(self) -> int:
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        return 10 * major + minor

    def attribute(self, name: str) -> int:
        which = getattr(self._cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(self._cuda.cuDeviceGetAttribute(which, self._device)))

    def multicast_granularity(self, ranks: int, size_bytes: int) -> int:
        properties = self._cuda.CUmulticastObjectProp()
        properties.numDevices, properties.size = ranks, size_bytes
        option = self._cuda.CUmulticastGranularity_flags.CU_MULTICAST_GRANULARITY_RECOMMENDED
        return int(checked(self._cuda.cuMulticastGetGranularity(properties, option)))

    def load(self, cubin: bytes, names: tuple[str, ...]) -> dict[str, Any]:
        """Loads every function now: a lazy load could wait for a kernel that is spinning on it."""
        module = checked(self._cuda.cuModuleLoadData(cubin))
        self._owned.callback(self._cuda.cuModuleUnload, module)
        return {n: checked(self._cuda.cuModuleGetFunction(module, n.encode())) for n in names}

    def launch(self, function: Any, blocks: int, threads: int, stream: int, argument: Any) -> None:
        """`argument` is the kernel's one parameter, as a ctypes object."""
        pointer = ctypes.c_void_p(ctypes.addressof(argument))
        grid = (blocks, 1, 1, threads, 1, 1)
        checked(self._cuda.cuLaunchKernel(function, *grid, 0, stream, ctypes.addressof(pointer), 0))

    def launch_clusters(
        self,
        function: Any,
        shape: tuple[tuple[int, int], tuple[int, int] | None, int],
        stream: int,
        parameters: Sequence[bytes],
        *,
        pdl: bool,
    ) -> None:
        """`shape` is the grid and the cluster, in blocks along x and y, and a block's threads."""
        cuda, (grid, cluster, threads) = self._cuda, shape
        names, config = cuda.CUlaunchAttributeID, cuda.CUlaunchConfig()
        overlap, clusters = cuda.CUlaunchAttribute(), cuda.CUlaunchAttribute()
        overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = int(pdl)
        clusters.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = clusters.value.clusterDim
        size.x, size.y, size.z = *(cluster or (1, 1)), 1
        attributes = [overlap, clusters] if cluster else [overlap]
        config.attrs, config.numAttrs = attributes, len(attributes)
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.hStream = cuda.CUstream(stream)
        buffers = [ctypes.create_string_buffer(each) for each in parameters]
        pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        checked(cuda.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))

    def drains(self, streams: Iterable[int], timeout_s: float) -> bool:
        """Waits for the streams, but no longer than that."""
        deadline_s = time.monotonic() + timeout_s
        for stream in streams:
            while (status := self._cuda.cuStreamQuery(stream))[0].name == "CUDA_ERROR_NOT_READY":
                if time.monotonic() > deadline_s:
                    return False
            checked(status)
        return True

    def stream(self) -> int:
        flags = int(self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        stream = checked(self._cuda.cuStreamCreate(flags))
        self._owned.callback(self._cuda.cuStreamDestroy, stream)
        return int(stream)

    def synchronize(self, stream: int | None = None) -> None:
        cuda = self._cuda
        checked(cuda.cuCtxSynchronize() if stream is None else cuda.cuStreamSynchronize(stream))

    def allocate(self, size_bytes: int, word: int = 0) -> int:
        """Synchronises the device, so never call it while a kernel waits for a peer."""
        address = int(checked(self._cuda.cuMemAlloc(size_bytes)))
        self._owned.callback(self._cuda.cuMemFree, address)
        checked(self._cuda.cuMemsetD32(address, word, size_bytes // 4))
        self.synchronize()
        return address

    def holding(self, data: bytes) -> int:
        address = self.allocate(len(data))
        self.upload(address, data)
        return address

    def fill(self, address: int, size_bytes: int, word: int, stream: int) -> None:
        if size_bytes:
            checked(self._cuda.cuMemsetD32Async(address, word, size_bytes // 4, stream))

    def allocate_on_host(self, size_bytes: int) -> int:
        """Zeroed memory that kernels can write at the same address."""
        flags = self._cuda.CU_MEMHOSTALLOC_DEVICEMAP
        address = int(checked(self._cuda.cuMemHostAlloc(size_bytes, flags)))
        self._owned.callback(self._cuda.cuMemFreeHost, address)
        ctypes.memset(address, 0, size_bytes)
        return address

    def upload(self, address: int, data: bytes, stream: int = 0) -> None:
        """Blocks as torch's copies do, by draining the stream."""
        checked(self._cuda.cuMemcpyHtoDAsync(address, data, len(data), stream))
        self.synchronize(stream)

    def download(self, address: int, size_bytes: int) -> bytes:
        data = ctypes.create_string_buffer(size_bytes)
        self.synchronize()
        checked(self._cuda.cuMemcpyDtoH(ctypes.addressof(data), address, size_bytes))
        return data.raw

    def copy(self, target: int, source: int, size_bytes: int, stream: int) -> None:
        checked(self._cuda.cuMemcpyDtoDAsync(target, source, size_bytes, stream))

    def capture(self, stream: int, launches: Callable[[], None]) -> Callable[[int], None]:
        """Records what `launches` puts on the stream. The result replays it on a given stream."""
        cuda = self._cuda
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        checked(cuda.cuStreamBeginCapture(stream, mode))
        try:
            launches()
        finally:
            graph = checked(cuda.cuStreamEndCapture(stream))
            self._owned.callback(cuda.cuGraphDestroy, graph)
        executable = checked(cuda.cuGraphInstantiate(graph, 0))
        self._owned.callback(cuda.cuGraphExecDestroy, executable)
        checked(cuda.cuGraphUpload(executable, stream))
        self.synchronize(stream)
        return lambda on: checked(cuda.cuGraphLaunch(executable, on))

    def export(self, address: int) -> bytes:
        handle = checked(self._cuda.cuIpcGetMemHandle(address))
        return ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)

    def map_peer(self, exported: bytes) -> int:
        handle = self._cuda.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), exported, _IPC_HANDLE_BYTES)
        flags = int(self._cuda.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return int(checked(self._cuda.cuIpcOpenMemHandle(handle, flags)))

    def unmap_peer(self, address: int) -> None:
        checked(self._cuda.cuIpcCloseMemHandle(address))
