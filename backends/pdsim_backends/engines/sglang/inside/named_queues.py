"""Before 1.0, each queue is an attribute, and is read between the steps of SGLang's loop."""

from collections.abc import Iterable, Iterator
from typing import Any

from pdsim.core import queues
from pdsim_backends.engines.inside.hooks import after, around, before
from pdsim_backends.engines.sglang.inside.gate import Gate
from pdsim_backends.engines.sglang.inside.queues import Entry, Queues
from pdsim_backends.engines.sglang.names import rid_of

_BEFORE_INFLIGHT = (queues.PREFILL_WAITING, queues.PREFILL_FORWARD)


class NamedQueues(Queues):
    def __init__(self, gate: Gate, scheduler: Any) -> None:
        super().__init__(gate, scheduler)
        if self._role == "prefill":
            before(scheduler, "process_batch_result_disagg_prefill", self.observe)
            before(scheduler, "process_prefill_chunk", self.observe)
            before(scheduler, "process_disagg_prefill_inflight_queue", self.observe)
            if hasattr(scheduler, "resolve_waiting_queue_bootstrap"):  # 0.5.3 has no such step
                before(scheduler, "resolve_waiting_queue_bootstrap", self.observe)
            return
        before(scheduler, "process_batch_result", self.observe)
        before(scheduler.disagg_decode_prealloc_queue, "pop_preallocated", self.observe)
        before(scheduler.disagg_decode_transfer_queue, "pop_transferred", self.observe)
        after(scheduler, "process_decode_queue", self.observe)
        around(scheduler, "get_new_prebuilt_batch", self._prebuild)
        before(scheduler, "update_running_batch", self.observe)

    def entries(self, in_hand: Iterable[Any]) -> Iterator[Entry]:
        scheduler = self._scheduler
        batches = [*in_hand, scheduler.running_batch, scheduler.last_batch]
        batches.append(getattr(scheduler, "cur_batch", None))
        batches += [batch for batch, _ in getattr(scheduler, "result_queue", ())]
        in_batches = [req for batch in batches for req in getattr(batch, "reqs", ())]
        return self._prefill(in_batches) if self._role == "prefill" else self._decode(in_batches)

    def _prebuild(self, original: Any, *args: Any) -> Any:
        if batch := original(*args):
            self.observe(batch, *args)
        return batch

    def _prefill(self, in_batches: list[Any]) -> Iterator[Entry]:
        scheduler = self._scheduler
        computing = [
            req
            for req in (*in_batches, scheduler.chunked_req)
            if req and self.places.get(rid_of(req.rid)) in _BEFORE_INFLIGHT
        ]
        for queue, reqs in (
            (queues.PREFILL_FORWARD, computing),
            (queues.PREFILL_BOOTSTRAP, scheduler.disagg_prefill_bootstrap_queue.queue),
            (queues.PREFILL_WAITING, scheduler.waiting_queue),
            (queues.PREFILL_INFLIGHT, scheduler.disagg_prefill_inflight_queue),
        ):
            yield from ((queue, req, req.metadata_buffer_index) for req in reqs)

    def _decode(self, in_batches: list[Any]) -> Iterator[Entry]:
        scheduler = self._scheduler
        prealloc = scheduler.disagg_decode_prealloc_queue
        transfer = scheduler.disagg_decode_transfer_queue
        # An old batch lists requests that have left. Under overlap one keeps a page past its end.
        holding = [req for req in in_batches if self.pages.held.get(rid_of(req.rid))]
        holding = [req for req in holding if rid_of(req.rid) in self.places]
        for queue, reqs in (
            (queues.DECODE_RUNNING, holding),
            (queues.DECODE_FINISHING, [req for req in holding if req.finished()]),
            (queues.DECODE_RETRACTED, prealloc.retracted_queue),
            (queues.DECODE_WAITING, scheduler.waiting_queue),
        ):
            yield from ((queue, req, -1) for req in reqs)
        deferred = [entry for entry, *_ in getattr(transfer, "_deferred_releases", ())]
        for queue, entries in (
            (queues.DECODE_PREALLOC, prealloc.queue),
            (queues.DECODE_TRANSFER, transfer.queue),
            (queues.DECODE_QUARANTINE, deferred),
        ):
            yield from ((queue, entry.req, entry.metadata_buffer_index) for entry in entries)
