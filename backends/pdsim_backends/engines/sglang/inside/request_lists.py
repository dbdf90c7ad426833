"""From 1.0 on, every live request is in exactly one of the scheduler's `request_lists()`."""

from collections.abc import Iterable, Iterator
from typing import Any

from pdsim.core import events, queues
from pdsim_backends.engines.inside.hooks import around
from pdsim_backends.engines.sglang.inside.gate import Gate
from pdsim_backends.engines.sglang.inside.queues import Entry, Queues
from pdsim_backends.engines.sglang.names import rid_of

_QUEUES = {
    "prefill": {
        "PD_BOOTSTRAP": queues.PREFILL_BOOTSTRAP,
        "PD_ROOM_WAITERS": queues.PREFILL_BOOTSTRAP,
        "WAITING": queues.PREFILL_WAITING,
        "CHUNKED": queues.PREFILL_FORWARD,
        "PREFILL_LAUNCHED": queues.PREFILL_FORWARD,
        "PD_SENDING": queues.PREFILL_INFLIGHT,
    },
    "decode": {
        "PD_PREALLOC": queues.DECODE_PREALLOC,
        "PD_RECEIVING": queues.DECODE_TRANSFER,
        "WAITING": queues.DECODE_WAITING,
        "PREFILL_LAUNCHED": queues.DECODE_RUNNING,
        "DECODING": queues.DECODE_RUNNING,
        "PD_RETRACTED": queues.DECODE_RETRACTED,
        "PD_RELEASING": queues.DECODE_QUARANTINE,
    },
}


class ListedQueues(Queues):
    def __init__(self, gate: Gate, scheduler: Any) -> None:
        super().__init__(gate, scheduler)
        self._names = _QUEUES[self._role]
        for each in scheduler.request_lists().values():
            around(
                each,
                "_join",
                lambda original, items, of=each, **k: self._join(original, of, items, **k),
            )

    def entries(self, in_hand: Iterable[Any]) -> Iterator[Entry]:
        for each in self._scheduler.request_lists().values() if self.places else ():
            if len(each):
                yield from self._entries_of(each, each.items() if hasattr(each, "items") else each)

    def _entries_of(self, listed: Any, items: Iterable[Any]) -> Iterator[Entry]:
        if not (queue := self._names.get(listed.kind.name)):
            self._gate.refuse(f"it put a request in {listed.kind.name}, which pdsim does not know")
        for item in items:
            yield queue, listed.req_of(item), getattr(item, "metadata_buffer_index", -1)

    def _join(self, original: Any, listed: Any, items: Iterable[Any], **options: Any) -> None:
        """So that a request which only passes through a queue is seen in it."""
        original(items := list(items), **options)
        for queue, req, slot in self._entries_of(listed, items) if items else ():
            self.slots.claim(rid := rid_of(req.rid), [slot])
            if self.places.get(rid) != queue:
                self.places[rid] = queue
                self._gate.tell(events.Moved(rid, queue))
