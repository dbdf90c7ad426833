"""The engine's named points. A fault can anchor on any of them, and on a patch's own."""

from collections.abc import Callable
from typing import Any

from pdsim.core import events
from pdsim.core.events import Event

Point = tuple[str, list[int]]

QUEUES = (
    events.PREFILL_BOOTSTRAP,
    events.PREFILL_WAITING,
    events.PREFILL_FORWARD,
    events.PREFILL_INFLIGHT,
    events.PREFILL_QUARANTINE,
    events.PREFILL_DONE,
    events.DECODE_PREALLOC,
    events.DECODE_TRANSFER,
    events.DECODE_WAITING,
    events.DECODE_RUNNING,
    events.DECODE_FINISHING,
    events.DECODE_RETRACTED,
    events.DECODE_QUARANTINE,
    events.DECODE_DONE,
)
STEPS = ("router.submitted", "prefill.chunk", "prefill.write", "prefill.written", "decode.token")

# A search that never reached one of these has not tested what follows from it.
RARE_STATES = (
    "cache_evicted",
    "cache_flushed",
    "cancel_during_write",
    "decode_pool_full",
    "decode_rows_full",
    events.DECODE_QUARANTINE,
    events.DECODE_RETRACTED,
    "destinations_before_request",
    "first_token_rejected",
    "heartbeat_lost",
    "lookup_failed",
    "orphan_room_expired",
    "prefill_found_dead",
    "prefill_pool_full",
    "prefill_slots_full",
    events.PREFILL_QUARANTINE,
    "resumed",
    "socket_full",
    "status_before_metadata",
    "timeout.bootstrap",
    "timeout.waiting",
    "write_failed",
)
NOTE = "note."  # begins the point at which a patch's own message is taken in
FAULT_POINT = "fault_point."  # begins the name of a patch's own fault point
POINTS = frozenset(QUEUES + STEPS + RARE_STATES)


_POINT_OF: dict[type, Callable[[Any], Point | None]] = {
    events.Moved: lambda event: (event.queue, [event.rid]),
    events.Reached: lambda event: (event.point, [event.rid]),
    events.Streamed: lambda event: ("decode.token", event.rids),
    events.WriteStarted: lambda e: ("prefill.write", [e.rid]) if e.part == "kv" else None,
    events.WriteEnded: lambda e: ("prefill.written", [e.rid]) if e.part == "kv" else None,
    events.Submitted: lambda event: ("router.submitted", [event.request.id]),
    events.TimedOut: lambda event: (f"timeout.{event.timer}", [event.rid]),
}
MARKING_EVENTS = frozenset(_POINT_OF)


def point_of(event: Event) -> Point | None:
    """The point that an event marks, and the rids that reached it."""
    read = _POINT_OF.get(type(event))
    return read(event) if read else None
