"""`time`, on the scenario's clock."""

import time
from collections.abc import Callable
from types import ModuleType

from pdsim_backends.engines.inside.hooks import variant
from pdsim_backends.engines.sglang.inside.gate import current, strand_here
from pdsim_backends.engines.sglang.wire import Park

EPOCH_S = 1_767_225_600  # the start of 2026; SGLang takes a time of 0 for "never"
_UPTIME_S = 1000
_POLL_S = 0.01  # a sleep this short is a turn of a polling loop


def stand_in() -> ModuleType:
    return variant(
        time,
        time=_seconds(time.time, EPOCH_S),
        monotonic=_seconds(time.monotonic, _UPTIME_S),
        perf_counter=_seconds(time.perf_counter, _UPTIME_S),
        time_ns=_nanoseconds(time.time_ns, EPOCH_S),
        monotonic_ns=_nanoseconds(time.monotonic_ns, _UPTIME_S),
        perf_counter_ns=_nanoseconds(time.perf_counter_ns, _UPTIME_S),
        sleep=sleep,
    )


def sleep(seconds: float) -> None:
    """A polling loop oversleeps more and more, but any news on its rank ends the sleep."""
    if not (gate := current()) or (gate.spec.is_real and not gate.is_ready):
        time.sleep(seconds)
        return
    strand, duration_ns = strand_here(), round(seconds * 1e9)
    since_ns = strand.polling_since_ns
    if seconds >= _POLL_S:
        gate.wait(Park(duration_ns))
        return
    if since_ns is not None:
        gate.wait(Park(max(duration_ns, 100_000, (gate.now_ns - since_ns) // 8), is_polling=True))
    elif duration_ns:
        gate.wait(Park(duration_ns))
    strand.polling_since_ns = gate.now_ns if since_ns is None else since_ns


def _seconds(real: Callable[[], float], start_s: int) -> Callable[[], float]:
    return lambda: start_s + gate.now_ns / 1e9 if (gate := current()) else real()


def _nanoseconds(real: Callable[[], int], start_s: int) -> Callable[[], int]:
    return lambda: start_s * 10**9 + gate.now_ns if (gate := current()) else real()
