"""The transport port: pages, heads and slots become regions of bytes, for a mover to move."""

from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from functools import partial

import torch

from pdsim.core.messages import Address
from pdsim.core.metadata import Metadata
from pdsim.core.pages import Pages, cut, page_count
from pdsim.core.ports import KVWrite
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim_backends.executors.pool import PoolShape
from pdsim_backends.node.host import LoopHost, Pending
from pdsim_backends.node.records import Blocked
from pdsim_backends.node.serial_thread import SerialThread
from pdsim_backends.node.work import BusyTracker
from pdsim_backends.transports.mover import Mover
from pdsim_backends.transports.region import Region
from pdsim_backends.transports.sizes import sizes_bytes, slot_layout

Regions = tuple[Region, Region]  # the source, and the target
Carry = Callable[[int, Region, Region], bool | None]


class MoverTransport:
    """Serves one run. A transfer that would fall outside either pool fails, and moves nothing."""

    def __init__(
        self,
        host: LoopHost,
        work: BusyTracker,
        mover: Mover,
        deployment: Deployment,
        place: Place,
        processes: Mapping[tuple[int, int], int],
    ) -> None:
        """`processes` gives each rank of the other side, by node and epoch."""
        self.has_timed_out = False
        self._host = host
        self._work = work
        self._mover = mover
        self._deployment = deployment
        self._place = place
        self._processes = processes
        self._threads: dict[int, SerialThread] = {}
        self._shapes = {other.node: PoolShape.of(deployment, other) for other in deployment.places}
        self._layout = slot_layout(deployment)
        slots = mover.memory["slots"][: sizes_bytes(deployment, place)["slots"]]
        self._slots = slots.zero_().view(-1, self._layout.slot_bytes)

    def write_kv(self, to: Address, write: KVWrite, delay_ns: int = 0) -> Awaitable[bool | None]:
        regions = self._kv_regions(self._place.node, to.node, write) if self._knows(to) else None
        return self._start("KV write", self._mover.move, to, regions, delay_ns)

    def write_metadata(
        self, to: Address, rid: int, source_slot: int, target_slot: int, delay_ns: int = 0
    ) -> Awaitable[bool | None]:
        regions = None
        if self._knows(to):
            regions = self._slot_regions((self._place.node, source_slot), (to.node, target_slot))
        return self._start("metadata write", self._mover.move, to, regions, delay_ns)

    def read_kv(self, owner: Address, read: KVWrite, delay_ns: int = 0) -> Awaitable[bool | None]:
        node = self._place.node
        regions = self._kv_regions(owner.node, node, read) if self._knows(owner) else None
        return self._start("KV read", self._mover.fetch, owner, regions, delay_ns)

    def read_metadata(
        self, owner: Address, rid: int, source_slot: int, target_slot: int, delay_ns: int = 0
    ) -> Awaitable[bool | None]:
        regions = None
        if self._knows(owner):
            regions = self._slot_regions((owner.node, source_slot), (self._place.node, target_slot))
        return self._start("metadata read", self._mover.fetch, owner, regions, delay_ns)

    def write_bytes(self, to: Address, size_bytes: int, pieces: int = 1) -> Awaitable[bool | None]:
        """For measuring: it overwrites the start of the peer's pool, in equal pieces."""
        regions = None
        if self._knows(to):
            pool_bytes = min(self._shapes[node].nbytes for node in (to.node, self._place.node))
            if 0 < pieces <= size_bytes <= pool_bytes:
                runs = tuple((piece, 1) for piece in range(pieces))
                regions = (Region.rows_of("kv", size_bytes // pieces, runs),) * 2
        return self._start("write", self._mover.move, to, regions, 0)

    def store_metadata(self, slot: int, metadata: Metadata | None) -> None:
        packed = torch.frombuffer(bytearray(self._layout.pack(metadata)), dtype=torch.uint8)
        self._slots[slot].copy_(packed)

    def load_metadata(self, slot: int) -> Metadata | None:
        return self._layout.unpack(self._slots[slot].numpy().tobytes())

    def close(self) -> list[Future[None]]:
        """Once these are done, nothing more of this run will land, unless `has_timed_out`."""
        return [thread.close() for thread in self._threads.values()]

    def _knows(self, to: Address) -> bool:
        return (to.node, to.epoch) in self._processes

    def _start(
        self, operation: str, carry: Carry, to: Address, regions: Regions | None, delay_ns: int
    ) -> Awaitable[bool | None]:
        landed = Pending[bool | None](self._host, Blocked(operation, (to.node,)))

        def move() -> None:
            if regions is None or not regions[0].size_bytes:
                landed.resolve(regions is not None)
                return
            process = self._processes[to.node, to.epoch]
            if process not in self._threads:
                self._threads[process] = SerialThread(f"kv-writer-{to.node}")
            self._work.begin()
            moved = self._threads[process].submit(partial(self._move, carry, process, *regions))
            moved.add_done_callback(lambda _: self._work.end())
            landed.follow(moved)

        if delay_ns:
            self._host.call_later(delay_ns, move)
        elif not self._host.stopped:
            move()
        return landed

    def _move(self, carry: Carry, process: int, source: Region, target: Region) -> bool | None:
        landed = carry(process, source, target)
        if landed is None:
            self.has_timed_out = True
        return landed

    def _slot_regions(self, source: tuple[int, int], target: tuple[int, int]) -> Regions | None:
        """Each is a node, and one of its slots."""
        regions = []
        for node, slot in (source, target):
            if not 0 <= slot < self._deployment.capacities[self._deployment.place(node).role].slots:
                return None
            regions.append(Region.rows_of("slots", self._layout.slot_bytes, ((slot, 1),)))
        return regions[0], regions[1]

    def _kv_regions(self, owner: int, to: int, write: KVWrite) -> Regions | None:
        layers = self._deployment.place(owner).shard.layers
        first_layer = layers.start - self._deployment.place(to).shard.layers.start
        pages = min(page_count(write.source), page_count(write.target))
        heads = write.heads
        source = _kv_region(
            self._shapes[owner],
            range(len(layers)),
            range(heads.source, heads.source + heads.count),
            cut(write.source, 0, pages),
        )
        target = _kv_region(
            self._shapes[to],
            range(first_layer, first_layer + len(layers)),
            range(heads.target, heads.target + heads.count),
            cut(write.target, 0, pages),
        )
        return (source, target) if source and target else None


def _kv_region(shape: PoolShape, layers: range, heads: range, pages: Pages) -> Region | None:
    if not (
        0 <= layers.start <= layers.stop <= shape.layers
        and 0 <= heads.start <= heads.stop <= shape.kv_heads
        and all(0 <= first < first + count <= shape.pages for first, count in pages)
    ):
        return None
    head_bytes = shape.head_dim * shape.dtype.itemsize
    token_bytes = shape.kv_heads * head_bytes
    plane_bytes = shape.slots * token_bytes
    return Region(
        space="kv",
        offset_bytes=layers.start * shape.buffers * plane_bytes + heads.start * head_bytes,
        planes=len(layers) * shape.buffers,
        plane_stride_bytes=plane_bytes,
        row_stride_bytes=token_bytes,
        row_bytes=len(heads) * head_bytes,
        runs=tuple((first * shape.page_size, count * shape.page_size) for first, count in pages),
    )
