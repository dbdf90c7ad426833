"""What can be seen of a request's life from outside SGLang, and how long its timers are."""

from dataclasses import replace

from pdsim.core.queues import PREFILL_QUARANTINE, PUSH
from pdsim.scenario.schema import Timeouts

# An abort that finds a request in a queue marks this point, followed by the queue's name.
ABORT_POINT = "abort_in."
ABORTABLE = tuple(queue.name for queue in PUSH.queues if queue.is_abortable)
# A request may pass through a queue between two looks, so a move that this lacks is no finding.
LIFE_CYCLE = replace(
    PUSH,
    queues=tuple(replace(queue, is_rare=queue.is_retraction) for queue in PUSH.queues),
    rare_points=tuple(ABORT_POINT + queue for queue in ABORTABLE),
    lists_every_move=False,
)
RARE_STATES = LIFE_CYCLE.rare_states
ANCHORS = LIFE_CYCLE.points - {*LIFE_CYCLE.rare_points, PREFILL_QUARANTINE}

# SGLang's defaults for the timers that no scenario key sets, and the variables that do.
SCALED_TIMERS = {
    "deferred_release": (30, "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT"),
    "release_drain": (5, "SGLANG_DISAGGREGATION_PREFILL_RELEASE_DRAIN_TIMEOUT"),
    "session_probe": (30, "SGLANG_FAILED_SESSION_PROBE_INTERVAL_S"),
    "longest_session_probe": (300, "SGLANG_FAILED_SESSION_PROBE_MAX_INTERVAL_S"),
    "idle_session": (600, "SGLANG_FAILED_SESSION_IDLE_TIMEOUT_S"),
    "lookup_retry": (1, None),
}


def timers_s(timeouts: Timeouts) -> dict[str, float]:
    """Those without a key of their own are scaled as the waiting timeout is."""
    scale = timeouts.waiting_s / Timeouts().waiting_s
    return {name: seconds * scale for name, (seconds, _) in SCALED_TIMERS.items()} | {
        "bootstrap": timeouts.bootstrap_s,
        "waiting": timeouts.waiting_s,
        "heartbeat": timeouts.heartbeat_interval_s,
    }
