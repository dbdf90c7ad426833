"""The pools of a hybrid model beside its KV: sliding windows, and a state for each request.

A request's window is a ring of pages, taken whole when the request is admitted. Page i of its
sequence lies at place i modulo the ring's length.
"""

from dataclasses import dataclass, field
from typing import Any

from pdsim.core.batch import PageCopy, Row
from pdsim.core.events import CACHE, Acquired, Released
from pdsim.core.pages import Pages, cut, page_count, pages_for
from pdsim.core.queues import DECODE_RUNNING, PREFILL_WAITING
from pdsim.engine.parts import Part
from pdsim.engine.pools import PagePool
from pdsim.engine.req import Req
from pdsim.engine.scheduler import Scheduler
from pdsim.features.checkpoints import Checkpoint, Checkpoints, stream_at


@dataclass(eq=False)
class Holding:
    window: Pages
    state: Pages
    saving: list[Checkpoint] = field(default_factory=list)  # that its passes have yet to fill


@dataclass(eq=False)
class Start:
    """Where a prompt meets the cache, until its first pass is over."""

    checkpoint: Checkpoint | None
    cached_tokens: int  # of KV, which may run on past the checkpoint


class HybridMemory(Part):
    request_tables = ("holdings", "starts")

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        deployment, kv, emit = scheduler.deployment, scheduler.kv, scheduler.emit
        self.scheduler = scheduler
        self.page_size = scheduler.page_size
        self.window_tokens = deployment.window_tokens
        windows, states = kv.space.window, kv.space.state
        self.windows = kv.add_pool(
            PagePool("window_pages", windows.count, emit, windows.first, windows.room)
        )
        self.states = kv.add_pool(PagePool("states", states.count, emit, states.first))
        self.holdings: dict[int, Holding] = {}
        self.starts: dict[int, Start] = {}
        self.checkpoints = Checkpoints()
        self.__states_each = min(1, states.count)
        self.__kinds = sorted({"window", "state"} & deployment.features)
        self.__prefills = PREFILL_WAITING in scheduler.queues
        self.__decodes = DECODE_RUNNING in scheduler.queues

    # Sizes, in window pages

    def first_needed_page(self, position: int) -> int:
        """The oldest page that the token at this position attends to."""
        return max(0, position + 1 - self.window_tokens) // self.page_size

    def pages_to_prefill(self, req: Req) -> int:
        """A chunk, and the window before it."""
        scheduler: Any = self.scheduler
        before = pages_for(self.window_tokens - 1, self.page_size)
        chunk = scheduler.batcher.chunk_tokens // self.page_size
        return min(before + chunk, pages_for(req.input_tokens, self.page_size))

    def pages_to_decode(self, req: Req) -> int:
        """A step and its window, however they lie across pages. Overlap runs one step too many."""
        step, size = self.scheduler.deployment.step_tokens, self.page_size
        longest = req.input_tokens + req.max_new_tokens + 2 * (step - 1)
        return pages_for(min(longest, self.window_tokens - 1 + step + size - 1), size)

    def ring_pages(self, req: Req) -> int:
        if not self.window_tokens:
            return 0
        is_prompt = self.__prefills and req.host_copy is None
        return max(
            self.pages_to_prefill(req) if is_prompt else 0,
            self.pages_to_decode(req) if self.__decodes else 0,
        )

    # Admission

    def never_fits(self, req: Req) -> str | None:
        if (need := self.ring_pages(req) * self.page_size) > self.windows.size * self.page_size:
            have = self.windows.size * self.page_size
            return f"its window needs {need} tokens, and the window pool has {have}"
        return None

    def has_room_for(self, req: Req) -> bool:
        scheduler, need = self.scheduler, self.ring_pages(req)
        if need > (available := self.available_window_pages()):
            scheduler.refuse(req, "{} window pages; {} are available", need, available)
            scheduler.reach("window_pool_full", req.rid)
            return False
        if self.__states_each > self.available_states():
            scheduler.refuse(req, "a state slot; all {} are in use", self.states.size)
            scheduler.reach("state_slots_full", req.rid)
            return False
        return True

    def available_window_pages(self) -> int:
        return self.windows.free + self.checkpoints.evictable_window_pages

    def available_states(self) -> int:
        return self.states.free + self.checkpoints.evictable_states

    def take(self, req: Req) -> None:
        self.holdings[req.rid] = Holding(*self.__take(req, self.ring_pages(req)))

    def release(self, req: Req) -> None:
        if holding := self.holdings.pop(req.rid, None):
            self.__give(req.rid, holding.window, holding.state)
            for each in holding.saving:
                self.__give(req.rid, each.window, each.state)

    # What moves

    def tail(self, req: Req, tokens: int) -> Pages:
        """All that a pass needs, beside KV, to go on from the request's first `tokens`."""
        holding = self.holdings[req.rid]
        first, end = self.first_needed_page(tokens), pages_for(tokens, self.page_size)
        return cut(_turned(holding.window, first), 0, end - first) + holding.state

    def saved_pages(self, req: Req) -> Pages:
        """What a retraction copies to the host."""
        holding = self.holdings[req.rid]
        return holding.window + holding.state

    def shrink_window(self, req: Req) -> None:
        """Its prompt is computed, so it needs no room for a chunk any more."""
        holding, first = self.holdings[req.rid], self.first_needed_page(req.input_tokens)
        count = pages_for(req.input_tokens, self.page_size) - first
        count = self.pages_to_decode(req) if self.__decodes else count
        if count < (held := page_count(holding.window)):
            in_order = _turned(holding.window, first)
            self.windows.give(req.rid, cut(in_order, count, held))
            holding.window = _turned(cut(in_order, 0, count), -first)

    # The prefix cache

    def usable_prefix(self, req: Req, cached_tokens: int) -> int:
        """How much of its cached KV it can start from. That checkpoint is locked."""
        checkpoint = self.checkpoints.latest(self.scheduler.kv.cache_key(req), cached_tokens)
        if checkpoint and (
            self.ring_pages(req) + page_count(checkpoint.window) > self.windows.size
            or 2 * self.__states_each > self.states.size
        ):
            checkpoint = None  # the two would never fit side by side
        self.starts[req.rid] = Start(checkpoint, cached_tokens)
        if checkpoint is None:
            return 0
        self.checkpoints.lock(checkpoint)
        return checkpoint.tokens

    def drop_start(self, req: Req) -> None:
        if (start := self.starts.pop(req.rid, None)) and start.checkpoint:
            self.checkpoints.unlock(start.checkpoint)

    def plan_checkpoints(self, req: Req) -> None:
        """Where it parts from the cached prompts, and at its end, as far as there is room."""
        start, key = self.starts[req.rid], self.scheduler.kv.cache_key(req)
        whole_pages_end = req.input_tokens // self.page_size * self.page_size
        for tokens in dict.fromkeys((start.cached_tokens, whole_pages_end)):
            if tokens <= req.cached_tokens or self.checkpoints.has(stream_at(key, tokens), tokens):
                continue
            pages = tokens // self.page_size - self.first_needed_page(tokens)
            pages *= bool(self.window_tokens)
            if pages <= self.available_window_pages() and (
                self.__states_each <= self.available_states()
            ):
                checkpoint = Checkpoint(stream_at(key, tokens), tokens, *self.__take(req, pages))
                self.holdings[req.rid].saving.append(checkpoint)

    def copies_for(self, req: Req, row: Row) -> list[PageCopy]:
        start, copies = self.starts.get(req.rid), []
        if start and (found := start.checkpoint) and found.tokens == row.start:
            self.__reach("checkpoint_hit", req.rid)
            copies.append(
                PageCopy(row.start, found.window + found.state, self.tail(req, row.start))
            )
        for each in self.holdings[req.rid].saving:
            if row.start < each.tokens <= row.start + row.count:
                source = self.tail(req, each.tokens)
                copies.append(PageCopy(each.tokens, source, each.window + each.state))
        return copies

    def keep_checkpoints(self, req: Req, computed_tokens: int) -> None:
        """Those that its passes have filled go to the cache."""
        saving, emit = self.holdings[req.rid].saving, self.scheduler.emit
        while saving and saving[0].tokens <= computed_tokens:
            checkpoint = saving.pop(0)
            if self.checkpoints.has(checkpoint.stream, checkpoint.tokens):
                self.__give(req.rid, checkpoint.window, checkpoint.state)
                continue
            self.checkpoints.add(checkpoint)
            for pool, pages in ((self.windows, checkpoint.window), (self.states, checkpoint.state)):
                if pages:
                    emit(Released(pool.name, req.rid, pages))
                    emit(Acquired(pool.name, CACHE, pages))

    def flush(self) -> None:
        self.checkpoints = Checkpoints()
        self.windows.reset()
        self.states.reset()

    def make_free(self, req: Req, window_pages: int, states: int) -> None:
        while window_pages > self.windows.free or states > self.states.free:
            if not (evicted := self.checkpoints.evict_oldest()):
                break
            self.__reach("checkpoint_evicted", req.rid)
            self.__give(CACHE, evicted.window, evicted.state)

    def __take(self, req: Req, window_pages: int) -> tuple[Pages, Pages]:
        self.make_free(req, window_pages, self.__states_each)
        window = self.windows.take(req.rid, window_pages)
        return window, self.states.take(req.rid, self.__states_each)

    def __give(self, owner: int, window: Pages, state: Pages) -> None:
        self.windows.give(owner, window)
        self.states.give(owner, state)

    def __reach(self, what: str, rid: int) -> None:
        for kind in self.__kinds:
            self.scheduler.reach(f"{kind}_{what}", rid)


def _turned(ring: Pages, first: int) -> Pages:
    """The ring from the place of the sequence's page `first`, once round."""
    count = page_count(ring)
    return cut(ring, first % count, count) + cut(ring, 0, first % count) if count else ()
