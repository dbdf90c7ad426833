"""A GPU that prefills with little rest meets its power limit, and lowers its clock."""

from math import exp

from pdsim.scenario.hardware import Throttle


class Governor:
    """Load is the share of the recent past, fading over the window, that went to prefill."""

    def __init__(self, throttle: Throttle) -> None:
        self._slowdown = throttle.slowdown
        self._window_ns = throttle.window_ms * 1e6
        self._load = 0.0
        self._since_ns = 0.0

    def run(self, start_ns: int, rested_ns: int) -> int:
        """How long a pass takes that would take `rested_ns` at the full clock."""
        return round(rested_ns * (1 + self._slowdown * self.mean_load(start_ns, rested_ns)))

    def mean_load(self, start_ns: float, duration_ns: float) -> float:
        """Over a pass, which this adds to the past."""
        headroom = 1 - self._load * exp(min(0, self._since_ns - start_ns) / self._window_ns)
        windows = duration_ns / self._window_ns
        self._load, self._since_ns = 1 - headroom * exp(-windows), start_ns + duration_ns
        return 1 - headroom * (1 - exp(-windows)) / windows
