"""A host tier for the prefix cache: a second radix tree, over pages in host memory.

A computed prompt is written there beside the stream, and the ranks vote on when that is over. A
hit is loaded on the stream, by the pass that first needs it.
"""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

from pdsim.core.batch import Batch, PageCopy
from pdsim.core.events import CACHE, Acquired, Cached, Counted, Event, Released
from pdsim.core.messages import Ballot, KVPoll
from pdsim.core.pages import Pages, cut, join, page_count
from pdsim.core.ports import RankPorts
from pdsim.core.queues import PREFILL_WAITING
from pdsim.engine.batcher import PrefillBatcher
from pdsim.engine.kv_memory import KVMemory
from pdsim.engine.parts import Part, Parts
from pdsim.engine.pipeline import PipelineScheduler
from pdsim.engine.pools import PagePool
from pdsim.engine.radix import Node, RadixCache
from pdsim.engine.req import PrefillReq, Req
from pdsim.engine.scheduler import Scheduler
from pdsim.features.memory import extras_of
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place

_BALLOT = "host_writes"


@dataclass(eq=False)
class HostWrite:
    """It keeps both trees locked, and may outlive its request."""

    req: Req
    device_node: Node
    host_node: Node
    host_pages: Pages  # of the whole prompt
    is_done: bool = False  # on this rank


@dataclass(eq=False)
class HostLoad:
    host_node: Node
    first_page: int  # of the prompt
    source: Pages


class HostTier(Part):
    request_tables = ("writes", "loads")

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        self.scheduler = scheduler
        self.kv = scheduler.kv
        stretch = self.kv.space.host
        pool = PagePool("host_pages", stretch.count, scheduler.emit, stretch.first, stretch.room)
        self.host_pages = self.kv.add_pool(pool)
        self.tree = RadixCache(pool, scheduler.page_size, self.__emit_for_tree)
        self.writes: dict[int, HostWrite] = {}
        self.loads: dict[int, HostLoad] = {}

    # Writing

    def start_write(self, req: Req) -> None:
        """Of the whole pages that the host lacks, if it has room for them."""
        kv, key, tokens = self.kv, self.kv.cache_key(req), req.input_tokens
        host_node, known = self.tree.lock_prefix(req.rid, key, tokens)
        lacking = tokens // kv.page_size - host_node.end
        if not lacking or not self.make_host_room(req, lacking):
            self.tree.unlock(req.rid, host_node)
            return
        device_node, pages = kv.cache.lock_prefix(req.rid, key, tokens)
        source = cut(pages, host_node.end, device_node.end)
        target = self.host_pages.take(req.rid, lacking)
        write = self.writes[req.rid] = HostWrite(req, device_node, host_node, join(known, target))
        self.scheduler.reach("host_write", req.rid)
        executor = self.scheduler.ports.executor
        copied = executor.copy(req.rid, kv.backing(source), kv.backing(target))
        self.scheduler.host.spawn("host write", self.__await(write, copied))

    def make_host_room(self, req: Req, pages: int) -> bool:
        short = pages - self.host_pages.free
        if short > self.tree.evictable_pages:
            self.scheduler.reach("host_pool_full", req.rid)
            return False
        if short > 0:
            self.scheduler.reach("host_evicted", req.rid)
            self.tree.evict(short)
        return True

    async def poll_writes(self) -> None:
        """A write ends on each rank in its own time, and the trees must change on all at once."""
        if reqs := [write.req for write in self.writes.values()]:
            self.apply_writes(reqs, await self.scheduler.vote(_BALLOT, reqs, self.poll_write))

    def poll_write(self, req: Req) -> int:
        return KVPoll.SUCCESS if self.writes[req.rid].is_done else KVPoll.TRANSFERRING

    def apply_writes(self, reqs: list[Req], polls: list[int]) -> None:
        for req, poll in zip(reqs, polls, strict=True):
            if poll == KVPoll.SUCCESS:
                self.commit_write(self.writes.pop(req.rid))

    def commit_write(self, write: HostWrite) -> None:
        req, scheduler = write.req, self.scheduler
        key, node = self.kv.cache_key(req), write.host_node
        node, _ = self.tree.insert(req.rid, key, req.input_tokens, node, write.host_pages)
        self.tree.unlock(req.rid, node)
        self.kv.cache.unlock(req.rid, write.device_node)
        scheduler.changed = True
        scheduler.on_memory_freed()
        if req.rid not in scheduler.requests:
            scheduler.reach("host_write_outlives_request", req.rid)

    # Loading

    def lock_hit(self, req: Req, on_device_tokens: int, most_tokens: int) -> int:
        """The tokens that are cached on either tier."""
        size, key = self.kv.page_size, self.kv.cache_key(req)
        if self.tree.match(key, most_tokens) * size <= on_device_tokens:
            return on_device_tokens
        node, pages = self.tree.lock_prefix(req.rid, key, most_tokens)
        first = on_device_tokens // size
        self.loads[req.rid] = HostLoad(node, first, cut(pages, first, node.end))
        return node.end * size

    def start_load(self, req: Req, load: HostLoad) -> PageCopy:
        """For the request's first pass, which waits for it."""
        scheduler, kv, end = self.scheduler, self.kv, load.host_node.end
        scheduler.reach("host_load", req.rid)
        if scheduler.is_leader:
            scheduler.emit(Counted("host_cached_tokens", page_count(load.source) * kv.page_size))
        target = cut(req.pages, load.first_page, end)
        return PageCopy(end * kv.page_size, kv.backing(load.source), kv.backing(target))

    def end_load(self, req: Req) -> None:
        """No pass reads its host pages any more."""
        if load := self.loads.pop(req.rid, None):
            self.tree.unlock(req.rid, load.host_node)

    async def __await(self, write: HostWrite, copied: Awaitable[None]) -> None:
        await copied
        write.is_done = True
        self.scheduler.wake()

    def __emit_for_tree(self, event: Event) -> None:
        """The tree speaks of the device's pages and locks."""
        emit = self.scheduler.emit
        if isinstance(event, Cached):
            emit(Released("host_pages", event.rid, event.runs))
            emit(Acquired("host_pages", CACHE, event.runs))
        elif isinstance(event, Acquired | Released):
            emit(type(event)("host_locks", event.owner))


class WithHostTier(Scheduler[Any]):
    """It is mixed into decode's ranks too, which have no host tier."""

    def __init__(
        self, deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
    ) -> None:
        super().__init__(deployment, place, ports, parts)
        self.host_tier = parts.make(HostTier, self) if PREFILL_WAITING in self.queues else None

    async def poll_queues(self) -> None:
        if self.host_tier and self.place.layout.pp_size == 1:
            await self.host_tier.poll_writes()
        await super().poll_queues()

    def launch(self, batch: Batch, reqs: list[Any]) -> None:
        tier = self.host_tier
        for req, row in zip(reqs, batch.rows, strict=True) if tier and tier.loads else ():
            if tier and req.rid in tier.loads and row.start == req.cached_tokens:
                extras_of(row).copies += (tier.start_load(req, tier.loads[req.rid]),)
        super().launch(batch, reqs)

    def fail(self, req: Any, outcome: Any, reason: str) -> None:
        if self.host_tier and req.rid in self.host_tier.loads:
            self.reach("host_load_abandoned", req.rid)
        super().fail(req, outcome, reason)

    def can_flush(self) -> bool:
        return super().can_flush() and not (self.host_tier and self.host_tier.writes)

    def flush_cache(self) -> None:
        super().flush_cache()
        if self.host_tier:
            self.host_tier.tree.reset()
            self.host_tier.host_pages.reset()


class HostWritesRoundTheRing(PipelineScheduler):
    host_tier: HostTier

    async def open_ballots(self) -> list[Ballot]:
        writes = [Ballot(_BALLOT, tuple(self.host_tier.writes))] if self.host_tier.writes else []
        return await super().open_ballots() + writes

    async def poll_queues(self) -> None:
        await self.cast_ballot(_BALLOT, self.__writers(), self.host_tier.poll_write)
        await super().poll_queues()

    def apply_verdict(self, verdict: Ballot) -> None:
        if verdict.queue == _BALLOT:
            self.host_tier.apply_writes(*self.still_standing(verdict, self.__writers()))
        else:
            super().apply_verdict(verdict)

    def __writers(self) -> dict[int, Any]:
        return {rid: write.req for rid, write in self.host_tier.writes.items()}


class RoomToLoad(PrefillBatcher):
    def fits(self, req: PrefillReq, uncached_tokens: int) -> bool:
        tier = _tier(self.scheduler)
        load = tier.loads.get(req.rid) if tier else None
        loaded_tokens = page_count(load.source) * self.page_size if load else 0
        return super().fits(req, uncached_tokens + loaded_tokens)


class TwoTiers(KVMemory):
    def cached_tokens(self, req: Req, most_tokens: int) -> int:
        tier = _tier(self.scheduler)
        on_host = tier.tree.match(self.cache_key(req), most_tokens) if tier else 0
        return max(super().cached_tokens(req, most_tokens), on_host * self.page_size)

    def lock_prefix(self, req: Req, most_tokens: int) -> int:
        tier, tokens = _tier(self.scheduler), super().lock_prefix(req, most_tokens)
        return tier.lock_hit(req, tokens, most_tokens) if tier else tokens

    def take_row(self, req: Req) -> None:
        super().take_row(req)
        if (tier := _tier(self.scheduler)) and (load := tier.loads.get(req.rid)):
            self.take_pages(req, page_count(load.source))

    def cache_prefix(self, req: Req, tokens: int) -> None:
        super().cache_prefix(req, tokens)
        if tier := _tier(self.scheduler):
            tier.end_load(req)
            if tokens >= req.input_tokens:
                tier.start_write(req)

    def unlock_prefix(self, req: Req) -> None:
        super().unlock_prefix(req)
        if tier := _tier(self.scheduler):
            tier.end_load(req)


def _tier(scheduler: Any) -> HostTier | None:
    tier: HostTier | None = scheduler.host_tier
    return tier


MIXINS = (WithHostTier, HostWritesRoundTheRing, RoomToLoad, TwoTiers)
