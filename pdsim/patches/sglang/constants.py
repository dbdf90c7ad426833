"""What the models share with those who compare them with SGLang."""

from pdsim.scenario.schema import Timeouts

# `sglang-base` goes on from here, where SGLang crashes or fails the request.
STARVED_POINT = "last_request_starved"


def deferred_release_s(timeouts: Timeouts) -> float:
    """0.5.23's 30 s, scaled as the waiting timeout is."""
    return 30 * timeouts.waiting_s / Timeouts().waiting_s


def lookup_retry_s(timeouts: Timeouts) -> float:
    """0.5.23's 1 s, scaled likewise."""
    return timeouts.waiting_s / Timeouts().waiting_s
