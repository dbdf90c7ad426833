"""A simulated pool has more page numbers than pages, so that a request's pages stay in few runs.

In a full pool, prompts and growing requests otherwise split each other's runs until every page is
one, and a run costs as much to record as a prompt. Decisions go by counts, so none changes.
"""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from pdsim.core.pages import Pages, join, pages_for
from pdsim.engine.decode_memory import DecodeMemory
from pdsim.engine.parts import Part
from pdsim.engine.pools import PagePool, PoolExhausted
from pdsim.engine.req import DecodeReq
from pdsim.engine.scheduler import Scheduler
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.schema import Scenario
from pdsim.shortcuts.lookahead import Lookahead, SparePages

# For the pool, for as many pages taken ahead of need, and for as many again of rejected drafts.
_NUMBERS_PER_PAGE = 3


def with_room(deployment: Deployment) -> Deployment:
    """The deployment itself, where it may matter which pages a request gets."""
    scenario = deployment.scenario
    # A faulty write lands in whoever has its pages next, and a write's pieces may cost time.
    matters_to_transfers = scenario.faults or scenario.link.piece_us
    if (
        deployment.model.is_toy
        or (matters_to_transfers and not scenario.colocated)
        or scenario.scheduler != "reference"
        or scenario.patches  # memory that one frees too early must be used again, to show it
    ):
        return deployment
    capacities = deployment.capacities.items()
    roomy = {role: capacity.spread(_NUMBERS_PER_PAGE) for role, capacity in capacities}
    return replace(deployment, capacities=roomy)


def grows_beside_a_cache(scenario: Scenario) -> bool:
    """A cache keeps its pool full for good, which leaves no free page to take ahead of need."""
    if scenario.colocated:
        return not scenario.prefill.disable_radix_cache
    return scenario.decode.enable_radix_cache


class OverdrawnPool(PagePool):
    """Its count of free pages may fall below zero, by as many as are spare."""

    def take(self, owner: int, count: int) -> Pages:
        overdraft = max(0, count - self.free)
        self.free += overdraft
        runs = super().take(owner, count)
        self.free -= overdraft
        return runs


class Overdrawing(Scheduler[Any]):
    def make_page_pool(self) -> PagePool:
        capacity = self.capacity
        return OverdrawnPool("pages", capacity.pages, self.emit, room=capacity.page_numbers)


class SpareOnOverdraft(SparePages):
    """No spare page is taken back. The step that first uses one evicts for it, if need be."""

    def make_free(self, count: int) -> None:
        if count > self.pages.free and (short := count - self.unused_pages()) > 0:
            if short > self.cache.evictable_pages:
                raise PoolExhausted(f"{count} pages wanted, {self.available_pages()} available")
            self.scheduler.reach("cache_evicted")
            self.cache.evict(short)


class GrowthOnOverdraft(Lookahead):
    def step_fits(self) -> bool:
        return self.pages_lacking(self.full_requests()) <= self.kv.available_pages()

    def grow(self) -> None:
        kv, size, full = self.kv, self.page_size, self.full_requests()
        kv.make_free(self.pages_lacking(full))
        step = self.scheduler.deployment.step_tokens
        if not (without_spare := [r for r in full if r.kv_tokens + step > r.capacity_tokens]):
            return
        spare = kv.unused_pages() - kv.pages.free
        share = (kv.pages.size - spare) // len(self.running)
        for req in without_spare:
            count = pages_for(req.kv_tokens + step - req.capacity_tokens, size)
            count += max(0, min(self.pages_ahead(req), share) - 1)
            req.pages = join(req.pages, kv.pages.take(req.rid, count))
            req.capacity_tokens += count * size


class StepsAsWithoutSpare(DecodeMemory):
    """It goes before the features, whose own answers count spare pages as held."""

    def full_requests(self) -> list[DecodeReq]:
        if self.kv.pages.free >= 0 and not super().full_requests():
            return []
        size, step = self.page_size, self.scheduler.deployment.step_tokens
        return [req for req in self.running.values() if -req.kv_tokens % size < step]

    def pages_lacking(self, reqs: Collection[DecodeReq]) -> int:
        size, step = self.page_size, self.scheduler.deployment.step_tokens
        return -sum([(-req.kv_tokens % size - step) // size for req in reqs])


def overdrawing(features: list[type[Part]]) -> list[type[Part]]:
    return [StepsAsWithoutSpare, *features, Overdrawing, SpareOnOverdraft, GrowthOnOverdraft]
