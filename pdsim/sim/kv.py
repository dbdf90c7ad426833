"""The fake KV backend: a rank's memory, and one-sided writes and reads of it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pdsim.core.messages import Address, HeadSlice
from pdsim.core.metadata import Metadata
from pdsim.core.pages import Pages, page_count, pair_runs
from pdsim.core.ports import KVWrite
from pdsim.judge.tokens import Writer
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim.sim.kernel import LANDING, Future, Kernel
from pdsim.sim.lanes import Lanes
from pdsim.sim.links import Links
from pdsim.sim.provenance import Provenance, Snapshot, offloaded

if TYPE_CHECKING:
    from pdsim.sim.toy_memory import ToyMemory


@dataclass(slots=True)
class Copy:
    cells: Snapshot
    values: Any  # the toy model's numbers, where they are computed
    first_layer: int

    def for_host(self, tokens: int) -> "Copy":
        values = None if self.values is None else self.values[:tokens]
        return Copy(offloaded(self.cells, tokens), values, self.first_layer)


class RankMemory:
    def __init__(
        self,
        place: Place,
        provenance: Provenance | Lanes,
        toy: "ToyMemory | None",
        on_metadata: Callable[[], None],
    ) -> None:
        self.place = place
        self.provenance = provenance
        self.toy = toy
        self.slots: dict[int, Metadata | None] = {}
        self.on_metadata = on_metadata

    def read(self, pages: Pages, heads: HeadSlice | None = None) -> Copy:
        values = self.toy.read(pages, heads) if self.toy else None
        return Copy(self.provenance.read(pages, heads), values, self.place.shard.layers.start)

    def write(self, copy: Copy, pages: Pages, first_head: int, writer: Writer) -> None:
        self.provenance.write(copy.cells, pages, writer)
        if self.toy:
            self.toy.write(copy.values, pages, copy.first_layer, first_head)


class Fabric:
    """The memory of the ranks that are alive, and the links between them."""

    def __init__(self, kernel: Kernel, deployment: Deployment, links: Links) -> None:
        self.kernel = kernel
        self.deployment = deployment
        self.links = links
        self.memories: dict[Address, RankMemory] = {}


class SimTransport:
    """A write reads its source when it goes on the wire, and lands whole when it is through.

    A read is a write that the source's owner makes, once the request for it has crossed the link.
    """

    def __init__(self, fabric: Fabric, address: Address, memory: RankMemory) -> None:
        self._fabric = fabric
        self._kernel = fabric.kernel
        self._address = address
        self._memory = memory
        self._priority = LANDING + address.node

    def write_kv(self, to: Address, write: KVWrite, delay_ns: int = 0) -> Awaitable[bool]:
        return self._copy_kv(self._address, to, write, delay_ns)

    def write_metadata(
        self, to: Address, rid: int, source_slot: int, target_slot: int, delay_ns: int = 0
    ) -> Awaitable[bool]:
        return self._copy_slot(self._address, to, source_slot, target_slot, delay_ns)

    def read_kv(self, owner: Address, read: KVWrite, delay_ns: int = 0) -> Awaitable[bool]:
        return self._copy_kv(owner, self._address, read, delay_ns + self._fabric.links.latency_ns)

    def read_metadata(
        self, owner: Address, rid: int, source_slot: int, target_slot: int, delay_ns: int = 0
    ) -> Awaitable[bool]:
        delay_ns += self._fabric.links.latency_ns
        return self._copy_slot(owner, self._address, source_slot, target_slot, delay_ns)

    def store_metadata(self, slot: int, metadata: Metadata | None) -> None:
        self._memory.slots[slot] = metadata

    def load_metadata(self, slot: int) -> Metadata | None:
        return self._memory.slots.get(slot)

    def _copy_kv(self, owner: Address, to: Address, write: KVWrite, delay_ns: int) -> Future[bool]:
        landed: Future[bool] = Future(self._kernel)

        def start(_: None) -> None:
            if not (source := self._source(owner)):
                landed.resolve(False)
                return
            copy = source.read(write.source, write.heads)
            if write.has_crossed_link:
                self._kernel.call(self._fabric.links.latency_ns, self._priority, land, copy)
                return
            size_bytes, pieces = self._measure(source.place, to, write)
            self._fabric.links.carry(owner.node, to.node, size_bytes, pieces, land, copy)

        def land(copy: Copy) -> None:
            if target := self._reach(owner, to):
                writer = Writer("transfer", write.rid, owner.node, self._kernel.now_ns)
                target.write(copy, write.target, write.heads.target, writer)
            landed.resolve(target is not None)

        self._after(delay_ns, start)
        return landed

    def _copy_slot(
        self, owner: Address, to: Address, source_slot: int, target_slot: int, delay_ns: int
    ) -> Future[bool]:
        landed: Future[bool] = Future(self._kernel)

        def start(_: None) -> None:
            source = self._source(owner)
            metadata = source.slots.get(source_slot) if source else None
            self._kernel.call(self._fabric.links.latency_ns, self._priority, land, metadata)

        def land(metadata: Metadata | None) -> None:
            if target := self._reach(owner, to):
                target.slots[target_slot] = metadata
                target.on_metadata()
            landed.resolve(target is not None)

        self._after(delay_ns, start)
        return landed

    def _after(self, delay_ns: int, start: Callable[[None], None]) -> None:
        if delay_ns:
            self._kernel.call(delay_ns, self._priority, start, None)
        else:
            start(None)

    def _source(self, owner: Address) -> RankMemory | None:
        return self._memory if owner is self._address else self._fabric.memories.get(owner)

    def _reach(self, owner: Address, to: Address) -> RankMemory | None:
        """Nothing lands once either end has died."""
        memories = self._fabric.memories
        return memories.get(to) if owner in memories else None

    def _measure(self, owner: Place, to: Address, write: KVWrite) -> tuple[int, int]:
        deployment, shard = self._fabric.deployment, owner.shard
        model, layers = deployment.model, len(shard.layers)
        tokens = page_count(write.source) * deployment.scenario.page_size
        size_bytes = tokens * layers * write.heads.count * model.kv_head_bytes
        if space := deployment.capacities[owner.role].beside_pages:
            size_bytes = space.size_bytes(write.source) * write.heads.count // len(shard.kv_heads)
        if not deployment.scenario.link.piece_us:
            return size_bytes, 0
        # A slice of the heads is not contiguous from one token to the next.
        is_whole = len(shard.kv_heads) == len(deployment.place(to.node).shard.kv_heads)
        runs = len(list(pair_runs(write.source, write.target))) if is_whole else tokens
        return size_bytes, runs * layers * model.buffers_per_layer
