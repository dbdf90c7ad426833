"""Memory that all members of a group map, and a way to sleep until a peer has written to it."""

import contextlib
import math
import mmap
import os
import platform
import secrets
import select
import time
from collections.abc import Callable, Iterable

import msgspec

from pdsim_backends.ipc.channel import Channel

# Python has no memory fence, so its flags are sound only where stores and loads keep their order.
_IS_SUPPORTED = (platform.system(), platform.machine()) == ("Linux", "x86_64")


class _Files(msgspec.Struct, array_like=True):
    """Member 0's descriptors, as paths in /proc."""

    token: str  # in the memory's name, since on another host the same path is another file
    memory: str
    pipes: list[str]


class SharedMemory:
    """One zeroed area for each member. It has no name, so it goes when the last process does.

    One thread at a time may wait.
    """

    def __init__(self, files: _Files, rank: int) -> None:
        if files.token not in os.readlink(files.memory):
            raise FileNotFoundError(files.memory)
        with open(files.memory, "r+b") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0))
        area_bytes = len(memory) // len(files.pipes)
        self.areas = [memory[at : at + area_bytes] for at in range(0, len(memory), area_bytes)]
        self.rank = rank
        self.peers = [member for member in range(len(files.pipes)) if member != rank]
        self._pipes = [os.open(path, os.O_RDWR | os.O_NONBLOCK) for path in files.pipes]
        self._woken = select.poll()
        self._woken.register(self._pipes[rank], select.POLLIN)

    def wake(self, members: Iterable[int]) -> None:
        for member in members:
            with contextlib.suppress(BlockingIOError):  # a full pipe wakes it just as well
                os.write(self._pipes[member], b"\0")

    def wait(
        self, is_ready: Callable[[], bool], timeout_s: float = math.inf, recheck_ms: int = 100
    ) -> bool:
        """False if the time ran out. It sleeps, because ranks often outnumber the cores."""
        deadline_s = time.monotonic() + timeout_s
        while not is_ready():
            if time.monotonic() > deadline_s:
                return False
            if self._woken.poll(recheck_ms):
                os.read(self._pipes[self.rank], 4096)
        return True


def share_memory(channel: Channel, area_bytes: int) -> SharedMemory | None:
    """Collective. None on every member, unless all of them can map it."""
    with contextlib.ExitStack() as originals:

        def path_of(descriptor: int) -> str:
            originals.callback(os.close, descriptor)
            return f"/proc/{os.getpid()}/fd/{descriptor}"

        files, memory = None, None
        if channel.rank == 0 and _IS_SUPPORTED:
            token = secrets.token_hex(16)
            descriptor = os.memfd_create(f"pdsim-{token}")
            pages = -(-area_bytes // mmap.PAGESIZE)
            os.ftruncate(descriptor, channel.size * pages * mmap.PAGESIZE)
            pipes = [[*map(path_of, os.pipe())][0] for _ in range(channel.size)]  # noqa: RUF015
            files = _Files(token, path_of(descriptor), pipes)
        offer = channel.broadcast(msgspec.msgpack.encode(files))
        if files := msgspec.msgpack.decode(offer, type=_Files | None):
            with contextlib.suppress(OSError):
                memory = SharedMemory(files, channel.rank)
        return memory if all(channel.all_gather(b"1" if memory else b"")) else None
