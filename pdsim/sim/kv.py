"""The fake KV backend: a rank's memory, and one-sided writes into it."""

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
        provenance: Provenance,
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
    """A write reads its source when it goes on the wire, and lands whole when it is through."""

    def __init__(self, fabric: Fabric, address: Address, memory: RankMemory) -> None:
        self._fabric = fabric
        self._kernel = fabric.kernel
        self._address = address
        self._memory = memory
        self._priority = LANDING + address.node

    def write_kv(self, to: Address, write: KVWrite, delay_ns: int = 0) -> Awaitable[bool]:
        landed: Future[bool] = Future(self._kernel)

        def start(_: None) -> None:
            copy = self._memory.read(write.source, write.heads)
            size_bytes, pieces = self._measure(to, write)
            self._fabric.links.carry(self._address.node, to.node, size_bytes, pieces, land, copy)

        def land(copy: Copy) -> None:
            if target := self._reach(to):
                writer = Writer("transfer", write.rid, self._address.node, self._kernel.now_ns)
                target.write(copy, write.target, write.heads.target, writer)
            landed.resolve(target is not None)

        self._after(delay_ns, start)
        return landed

    def write_metadata(
        self, to: Address, rid: int, source_slot: int, target_slot: int, delay_ns: int = 0
    ) -> Awaitable[bool]:
        landed: Future[bool] = Future(self._kernel)

        def start(_: None) -> None:
            metadata = self._memory.slots.get(source_slot)
            self._kernel.call(self._fabric.links.latency_ns, self._priority, land, metadata)

        def land(metadata: Metadata | None) -> None:
            if target := self._reach(to):
                target.slots[target_slot] = metadata
                target.on_metadata()
            landed.resolve(target is not None)

        self._after(delay_ns, start)
        return landed

    def store_metadata(self, slot: int, metadata: Metadata | None) -> None:
        self._memory.slots[slot] = metadata

    def load_metadata(self, slot: int) -> Metadata | None:
        return self._memory.slots.get(slot)

    def _after(self, delay_ns: int, start: Callable[[None], None]) -> None:
        if delay_ns:
            self._kernel.call(delay_ns, self._priority, start, None)
        else:
            start(None)

    def _reach(self, to: Address) -> RankMemory | None:
        """Nothing lands once either end has died."""
        memories = self._fabric.memories
        return memories.get(to) if self._address in memories else None

    def _measure(self, to: Address, write: KVWrite) -> tuple[int, int]:
        deployment, shard = self._fabric.deployment, self._memory.place.shard
        model, layers = deployment.model, len(shard.layers)
        tokens = page_count(write.source) * deployment.scenario.page_size
        size_bytes = tokens * layers * write.heads.count * model.kv_head_bytes
        if not deployment.scenario.link.piece_us:
            return size_bytes, 0
        # A slice of the heads is not contiguous from one token to the next.
        is_whole = len(shard.kv_heads) == len(deployment.place(to.node).shard.kv_heads)
        runs = len(list(pair_runs(write.source, write.target))) if is_whole else tokens
        return size_bytes, runs * layers * model.buffers_per_layer
