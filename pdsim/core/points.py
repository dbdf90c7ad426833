"""The named points that events mark. A fault can anchor on any of them."""

from collections.abc import Callable
from typing import Any

from pdsim.core import events
from pdsim.core.events import Event

Point = tuple[str, list[int]]

# Those of every engine. A life cycle adds its queues, timers and rare states.
STEPS = (
    "router.submitted",
    "prefill.chunk",
    "prefill.write",
    "prefill.written",
    "decode.read",
    "decode.read_ended",
    "decode.token",
    "socket_full",
)
TIMEOUT = "timeout."  # begins the point at which a timer runs out
NOTE = "note."  # begins the point at which a patch's own message is taken in
FAULT_POINT = "fault_point."  # begins the name of a patch's own fault point


_POINT_OF: dict[type, Callable[[Any], Point | None]] = {
    events.Moved: lambda event: (event.queue, [event.rid]),
    events.Reached: lambda event: (event.point, [event.rid]),
    events.Streamed: lambda event: ("decode.token", event.rids),
    events.WriteStarted: lambda e: ("prefill.write", [e.rid]) if e.part == "kv" else None,
    events.WriteEnded: lambda e: ("prefill.written", [e.rid]) if e.part == "kv" else None,
    events.ReadStarted: lambda e: ("decode.read", [e.rid]) if e.part == "kv" else None,
    events.ReadEnded: lambda e: ("decode.read_ended", [e.rid]) if e.part == "kv" else None,
    events.Submitted: lambda event: ("router.submitted", [event.request.id]),
    events.TimedOut: lambda event: (TIMEOUT + event.timer, [event.rid]),
}
MARKING_EVENTS = frozenset(_POINT_OF)


def point_of(event: Event) -> Point | None:
    """The point that an event marks, and the rids that reached it."""
    read = _POINT_OF.get(type(event))
    return read(event) if read else None
