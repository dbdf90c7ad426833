"""Follows each request through SGLang's queues, with the pages, slot and room that it holds."""

from collections.abc import Iterable, Iterator
from typing import Any

from pdsim.core import events
from pdsim.core.findings import Stuck
from pdsim.core.queues import DECODE_DONE, PREFILL_DONE
from pdsim_backends.engines.inside.hooks import around
from pdsim_backends.engines.sglang.inside.gate import Gate
from pdsim_backends.engines.sglang.inside.ledger import watch_pages, watch_slots
from pdsim_backends.engines.sglang.life_cycle import ABORT_POINT
from pdsim_backends.engines.sglang.names import rid_of, rid_of_room
from pdsim_backends.engines.sglang.wire import Forward

Entry = tuple[str, Any, int]  # queue, SGLang's Req, metadata slot or -1


class Queues:
    """A subclass knows where its releases keep their requests."""

    def __init__(self, gate: Gate, scheduler: Any) -> None:
        self._gate, self._role, self._scheduler = gate, gate.spec.role, scheduler
        self._page_size: int = scheduler.token_to_kv_pool_allocator.page_size
        self.pages = watch_pages(gate, scheduler.token_to_kv_pool_allocator)
        self.slots = watch_slots(gate, scheduler.req_to_metadata_buffer_idx_allocator)
        self.places: dict[int, str] = {}
        self._orphans: set[int] = set()
        if self._role == "decode":
            around(scheduler.disagg_decode_prealloc_queue, "_pre_alloc", self._preallocate)

    def entries(self, in_hand: Iterable[Any]) -> Iterator[Entry]:
        """Every live request. A later entry for the same one wins."""
        raise NotImplementedError

    def observe(self, *in_hand: Any, **options: Any) -> None:
        """`in_hand` has the arguments of the next step, among which may be a batch."""
        places = {}
        for queue, req, slot in self.entries(in_hand):
            places[rid := rid_of(req.rid)] = queue
            if slot in self.slots.unclaimed:
                self.slots.claim(rid, [slot])
        if places == self.places:
            return
        for rid in self.places:
            if rid not in places:
                self._leave(rid)
        for rid, queue in places.items():
            if self.places.get(rid) != queue:
                self._gate.tell(events.Moved(rid, queue))
        self.places = places

    def aborted(self, rid: int) -> None:
        self.observe()  # the request may have come in the same list
        if queue := self.places.get(rid):
            self._gate.tell(events.AbortSeen(rid))
            self._gate.tell(events.Reached(ABORT_POINT + queue, rid))

    def launched(self, shape: Forward, batch: Any) -> None:
        slots, offset = batch.out_cache_loc.tolist() if shape.rids else [], 0
        for rid, count in zip(shape.rids, shape.counts, strict=True):
            if self._role == "prefill":
                self._note_cached(rid)  # its earlier chunks
            self._claim(rid, slots[offset : offset + count])
            offset += count
        self.observe(batch)

    def audit_rooms(self, manager: Any) -> None:
        """A room counts as held only once its request has gone, or before it has come."""
        statuses = manager.request_status  # under PP, a store that the stages share
        rooms = {
            *getattr(statuses, "_local_map", statuses),
            *getattr(manager, "transfer_infos", ()),
        }
        orphans = {
            rid_of_room(room) for room in rooms if isinstance(room, int)
        } - self.places.keys()
        for rid in sorted(orphans ^ self._orphans):
            kind = events.Acquired if rid in orphans else events.Released
            self._gate.tell(kind("rooms", rid))
        self._orphans = orphans

    def stuck(self) -> list[Stuck]:
        scheduler = self._scheduler
        free = (
            f"{scheduler.token_to_kv_pool_allocator.available_size() // self._page_size} pages, "
            f"{scheduler.req_to_metadata_buffer_idx_allocator.available_size()} slots and "
            f"{scheduler.req_to_token_pool.available_size()} rows are free"
        )
        return [
            Stuck(
                rid,
                "",
                queue,
                f"{len(self.pages.held.get(rid, ()))} pages, "
                f"{len(self.slots.held.get(rid, ()))} slots",
                f"SGLang to move it on; {free}",
            )
            for rid, queue in self.places.items()
        ]

    def _preallocate(self, original: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        slots = original(req, *args, **kwargs)
        self._claim(rid_of(req.rid), slots.tolist())
        return slots

    def _claim(self, rid: int, slots: list[int]) -> None:
        self.pages.claim(rid, dict.fromkeys(slot // self._page_size for slot in slots))

    def _note_cached(self, rid: int) -> None:
        cache = self._scheduler.tree_cache
        if self.pages.held.get(rid) and not cache.disable:
            slots = cache.all_values_flatten().tolist()
            self.pages.cache(rid, {slot // self._page_size for slot in slots})

    def _leave(self, rid: int) -> None:
        self._note_cached(rid)
        done = PREFILL_DONE if self._role == "prefill" else DECODE_DONE
        self._gate.tell(events.Moved(rid, done))
