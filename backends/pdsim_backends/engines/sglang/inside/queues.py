"""Reads which queue holds each request, between the steps of SGLang's loop."""

from collections.abc import Iterator
from typing import Any

from pdsim.core import events
from pdsim.core.findings import Stuck
from pdsim.core.keys import Role
from pdsim.core.queues import (
    DECODE_DONE,
    DECODE_FINISHING,
    DECODE_PREALLOC,
    DECODE_QUARANTINE,
    DECODE_RETRACTED,
    DECODE_RUNNING,
    DECODE_TRANSFER,
    DECODE_WAITING,
    PREFILL_BOOTSTRAP,
    PREFILL_DONE,
    PREFILL_FORWARD,
    PREFILL_INFLIGHT,
    PREFILL_WAITING,
)
from pdsim.core.request import request_of
from pdsim.scenario.sglang import ABORT_POINT
from pdsim_backends.engines.sglang.inside.gate import Gate
from pdsim_backends.engines.sglang.inside.ledger import watch_pages, watch_slots
from pdsim_backends.engines.sglang.inside.names import rid_of, rid_of_room
from pdsim_backends.engines.sglang.wire import Forward

Entry = tuple[str, Any, int]  # queue, SGLang's Req, metadata slot or -1

_BEFORE_INFLIGHT = (PREFILL_WAITING, PREFILL_FORWARD)


class Queues:
    def __init__(self, gate: Gate, role: Role, scheduler: Any) -> None:
        self._gate, self._role, self._scheduler = gate, role, scheduler
        self.pages = watch_pages(gate, scheduler.token_to_kv_pool_allocator)
        self.slots = watch_slots(gate, scheduler.req_to_metadata_buffer_idx_allocator)
        self._places: dict[int, str] = {}
        self._orphans: set[int] = set()

    def aborted(self, rid: int) -> None:
        if queue := self._places.get(rid):
            self._gate.tell(events.AbortSeen(rid))
            self._gate.tell(events.Reached(ABORT_POINT + queue, rid))

    def launched(self, shape: Forward, batch: Any) -> None:
        pages, offset = batch.out_cache_loc.tolist(), 0
        for rid, count in zip(shape.rids, shape.counts, strict=True):
            self._note_cached(rid)  # its earlier chunks
            self.pages.claim(rid, pages[offset : offset + count])
            offset += count
        self.observe(batch)

    def observe(self, *in_hand: Any) -> None:
        """`in_hand` has the arguments of the next step, among which may be a batch."""
        scheduler, places = self._scheduler, {}
        batches = [*in_hand, scheduler.running_batch, scheduler.last_batch]
        batches.append(getattr(scheduler, "cur_batch", None))
        batches += [batch for batch, _ in getattr(scheduler, "result_queue", ())]
        in_batches = [req for batch in batches for req in getattr(batch, "reqs", ())]
        entries = self._prefill if self._role == "prefill" else self._decode
        for queue, req, slot in entries(in_batches):
            places[rid := rid_of(req.rid)] = queue
            self.slots.claim(rid, [slot])
        for rid in self._places:
            if rid not in places:
                self._leave(rid)
        for rid, queue in places.items():
            if self._places.get(rid) != queue:
                self._gate.tell(events.Moved(rid, queue))
        self._places = places

    def audit_rooms(self, manager: Any) -> None:
        """A room counts as held only once its request has gone, or before it has come."""
        rooms = {*manager.request_status, *getattr(manager, "transfer_infos", ())}
        orphans = set(map(rid_of_room, rooms)) - self._places.keys()
        for rid in sorted(orphans ^ self._orphans):
            kind = events.Acquired if rid in orphans else events.Released
            self._gate.tell(kind("rooms", rid))
        self._orphans = orphans

    def stuck(self) -> list[Stuck]:
        scheduler = self._scheduler
        free = (
            f"{scheduler.token_to_kv_pool_allocator.available_size()} pages, "
            f"{scheduler.req_to_metadata_buffer_idx_allocator.available_size()} slots and "
            f"{scheduler.req_to_token_pool.available_size()} rows are free"
        )
        return [
            Stuck(
                request_of(rid),
                "",
                queue,
                f"{len(self.pages.held.get(rid, ()))} pages, "
                f"{len(self.slots.held.get(rid, ()))} slots",
                f"SGLang to move it on; {free}",
            )
            for rid, queue in self._places.items()
        ]

    def _note_cached(self, rid: int) -> None:
        cache = self._scheduler.tree_cache
        if self._role == "prefill" and self.pages.held.get(rid) and not cache.disable:
            self.pages.cache(rid, set(cache.all_values_flatten().tolist()))

    def _leave(self, rid: int) -> None:
        self._note_cached(rid)
        done = PREFILL_DONE if self._role == "prefill" else DECODE_DONE
        self._gate.tell(events.Moved(rid, done))

    def _prefill(self, in_batches: list[Any]) -> Iterator[Entry]:
        """A later entry for the same request wins."""
        scheduler = self._scheduler
        computing = [
            req
            for req in (*in_batches, scheduler.chunked_req)
            if req and self._places.get(rid_of(req.rid)) in _BEFORE_INFLIGHT
        ]
        for queue, reqs in (
            (PREFILL_FORWARD, computing),
            (PREFILL_BOOTSTRAP, scheduler.disagg_prefill_bootstrap_queue.queue),
            (PREFILL_WAITING, scheduler.waiting_queue),
            (PREFILL_INFLIGHT, scheduler.disagg_prefill_inflight_queue),
        ):
            yield from ((queue, req, req.metadata_buffer_index) for req in reqs)

    def _decode(self, in_batches: list[Any]) -> Iterator[Entry]:
        scheduler = self._scheduler
        prealloc = scheduler.disagg_decode_prealloc_queue
        transfer = scheduler.disagg_decode_transfer_queue
        # An old batch lists requests that have left. Under overlap one keeps a page past its end.
        holding = [req for req in in_batches if self.pages.held.get(rid_of(req.rid))]
        holding = [req for req in holding if rid_of(req.rid) in self._places]
        for queue, reqs in (
            (DECODE_RUNNING, holding),
            (DECODE_FINISHING, [req for req in holding if req.finished()]),
            (DECODE_RETRACTED, prealloc.retracted_queue),
            (DECODE_WAITING, scheduler.waiting_queue),
        ):
            yield from ((queue, req, -1) for req in reqs)
        deferred = [entry for entry, *_ in getattr(transfer, "_deferred_releases", ())]
        for queue, entries in (
            (DECODE_PREALLOC, prealloc.queue),
            (DECODE_TRANSFER, transfer.queue),
            (DECODE_QUARANTINE, deferred),
        ):
            yield from ((queue, entry.req, entry.metadata_buffer_index) for entry in entries)
