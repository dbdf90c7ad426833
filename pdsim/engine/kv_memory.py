"""The one owner of a rank's KV memory: its pools, its prefix cache and its host copies.

Schedulers decide who gets memory. Whatever they decide is carried out here, so a further pool has
only to be taken in `take_row` or `take_pages`, and given back in `release_pages`.
"""

from functools import cached_property
from typing import Any, TypeVar

from pdsim.core.events import Acquired, Released
from pdsim.core.pages import Pages, cut, join, page_count, pages_for
from pdsim.core.placement import Placement
from pdsim.core.ports import RankPorts
from pdsim.core.request import Spans
from pdsim.engine.parts import Part
from pdsim.engine.pools import PagePool, SlotPool
from pdsim.engine.radix import RadixCache
from pdsim.engine.req import Req
from pdsim.scenario.page_space import PageSpace

PoolT = TypeVar("PoolT", PagePool, SlotPool)


class KVMemory(Part):
    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.ports: RankPorts = scheduler.ports
        self.page_size: int = scheduler.page_size
        self.pools: dict[str, PagePool | SlotPool] = {}
        self.pages: PagePool = self.add_pool(scheduler.make_page_pool())
        self.slots = self.add_pool(SlotPool("slots", scheduler.capacity.slots, self.ports.emit))
        self.cache = RadixCache(self.pages, self.page_size, self.ports.emit)
        self.rows_in_use = 0  # requests that hold KV

    @cached_property
    def space(self) -> PageSpace:
        space: PageSpace = self.scheduler.capacity.space
        return space

    def add_pool(self, pool: PoolT) -> PoolT:
        self.pools[pool.name] = pool
        return pool

    # Pages

    def available_pages(self) -> int:
        """Cached pages that no request has locked count as free."""
        return self.pages.free + self.cache.evictable_pages

    def make_free(self, count: int) -> None:
        if count > self.pages.free and self.cache.evictable_pages:
            self.scheduler.reach("cache_evicted")
            self.cache.evict(count - self.pages.free)

    def take_row(self, req: Req) -> None:
        """The request is admitted, and holds KV until `release_pages`."""
        self.rows_in_use += 1

    def take_pages(self, req: Req, count: int) -> None:
        if count > self.pages.free:
            self.make_free(count)
        req.pages = join(req.pages, self.pages.take(req.rid, count))
        req.capacity_tokens += count * self.page_size

    def trim_pages(self, req: Req, count: int) -> None:
        """It keeps its first `count` pages."""
        self.pages.give(req.rid, cut(req.pages, count, page_count(req.pages)))
        req.pages, req.capacity_tokens = cut(req.pages, 0, count), count * self.page_size

    def release_pages(self, req: Req) -> None:
        if req.node:
            self.pages.give(req.rid, cut(req.pages, req.node.end, page_count(req.pages)))
            self.unlock_prefix(req)
        elif req.pages:
            self.pages.give(req.rid, req.pages)
            req.pages, req.capacity_tokens = (), 0
        else:
            return
        self.rows_in_use -= 1

    def backing(self, pages: Pages) -> Pages:
        """All the memory that stands behind these pages of KV, for a copy to move."""
        return pages

    def placement(self, req: Req) -> Placement | None:
        """For the other end of its transfer, if more or less than its pages must travel."""
        return None

    def flush(self) -> None:
        self.cache.reset()
        self.pages.reset()

    # The prefix cache

    def cache_key(self, req: Req) -> Spans:
        return req.request.spans

    def cached_tokens(self, req: Req, most_tokens: int) -> int:
        return self.cache.match(self.cache_key(req), most_tokens) * self.page_size

    def lock_prefix(self, req: Req, most_tokens: int) -> int:
        """Its pages become those of its longest cached prefix, whose tokens are returned."""
        req.node, req.pages = self.cache.lock_prefix(req.rid, self.cache_key(req), most_tokens)
        req.capacity_tokens = req.node.end * self.page_size
        return req.capacity_tokens

    def unlock_prefix(self, req: Req) -> None:
        assert req.node
        self.cache.unlock(req.rid, req.node)
        req.node, req.pages, req.capacity_tokens = None, (), 0

    def cache_prefix(self, req: Req, tokens: int) -> None:
        if req.node:
            spans = self.cache_key(req)
            req.node, req.pages = self.cache.insert(req.rid, spans, tokens, req.node, req.pages)

    # Metadata slots

    def take_slot(self, req: Req) -> None:
        req.slot = self.slots.take(req.rid)

    def release_slot(self, req: Req) -> None:
        if req.slot is not None:
            self.slots.give(req.rid, req.slot)
            req.slot = None

    # Host copies

    def saved_pages(self, req: Req) -> Pages:
        """What a retraction must keep."""
        return self.backing(cut(req.pages, 0, pages_for(req.kv_tokens, self.page_size)))

    async def offload(self, req: Req) -> None:
        req.host_copy = await self.ports.executor.offload(req.pages, req.kv_tokens)
        self.ports.emit(Acquired("host_copies", req.rid))

    async def restore(self, req: Req) -> None:
        """Into the pages that it has been given since."""
        await self.ports.executor.restore(req.host_copy, req.pages)

    def drop_host_copy(self, req: Req) -> None:
        if req.host_copy is not None:
            req.host_copy = None
            self.ports.emit(Released("host_copies", req.rid))

    def holds(self, req: Req) -> str:
        held = [f"{page_count(req.pages)} pages"] if req.pages else []
        held += ["a metadata slot"] * (req.slot is not None)
        held += ["a host copy of its KV"] * (req.host_copy is not None)
        return ", ".join(held) or "nothing"
