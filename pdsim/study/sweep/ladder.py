"""Rates lie on a ladder with rungs about 3% apart. Finds the highest rung that holds."""

from collections.abc import Callable
from math import log, log2

RUNGS_PER_DOUBLING = 24
_STRAIN_EXPONENT = 2  # near its limit, latency grows about as this power of the rate


def rate_at(rung: int) -> float:
    return float(f"{2 ** (rung / RUNGS_PER_DOUBLING):.4g}")


def rung_near(rate_per_s: float) -> int:
    return round(log2(rate_per_s) * RUNGS_PER_DOUBLING)


def climb(
    strain_at: Callable[[int], float], start: int, stride: int, rungs: range, precision: int = 1
) -> tuple[int | None, int | None]:
    """A rung whose strain is at most 1, and one just above whose strain is not.

    Either is None if the ladder ends first. It takes strain to grow with the rate.
    """
    strains: dict[int, float] = {}
    low = high = None
    rung = min(max(start, rungs[0]), rungs[-1])
    while True:
        strains[rung] = strain_at(rung)
        low, high = (rung, high) if strains[rung] <= 1 else (low, rung)
        if low is not None and high is not None:
            if high - low <= precision:
                return low, high
            rung = _between(low, high, strains[low], strains[high])
        elif rung == (rungs[0] if low is None else rungs[-1]):
            return low, high
        elif low is None:
            rung = max(rung - max(stride, _rungs_to_limit(strains[rung])), rungs[0])
        else:
            # A run costs in proportion to its rate, so never overshoot by more than double.
            step = min(max(stride, _rungs_to_limit(strains[rung])), RUNGS_PER_DOUBLING)
            rung = min(rung + step, rungs[-1])
        # The first step is aimed, and mostly needs only its neighbour. After that, speed up.
        stride *= 1 if len(strains) == 1 else 2


def _rungs_to_limit(strain: float) -> int:
    doublings = abs(log2(max(strain, 1e-9))) / _STRAIN_EXPONENT
    return round(min(doublings, 1) * RUNGS_PER_DOUBLING)


def _between(low: int, high: int, low_strain: float, high_strain: float) -> int:
    """By interpolation, but kept from the ends: strain is flat, and then rises like a wall."""
    below, above = -log(max(low_strain, 1e-9)), log(high_strain)
    share = min(max(below / (below + above), 0.3), 0.7)
    return min(max(low + round(share * (high - low)), low + 1), high - 1)
