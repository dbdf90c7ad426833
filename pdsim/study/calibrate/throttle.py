"""How much a GPU slows under load, from repeats of a prefill that followed different passes."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from pdsim.core.timings import BatchTiming
from pdsim.scenario.hardware import Throttle
from pdsim.sim.power import Governor
from pdsim.study.calibrate.solver import Floats

_WINDOWS_MS = (12.5, 25, 50, 100, 200, 400, 800)
_STANDARD_ERRORS = 3  # a smaller effect is taken for noise


def fit_throttle(batches: Sequence[BatchTiming]) -> tuple[Throttle | None, list[BatchTiming]]:
    """Also the timings as a rested GPU would have given them.

    Prefills come in the order that they ran, each followed by a rest as long as itself.
    """
    prefills = [batch for batch in batches if batch.kind == "prefill"]
    shapes = [(each.batch_size, each.new_tokens, each.cached_tokens) for each in prefills]
    freedom = len(shapes) - len(set(shapes)) - 1
    if freedom < len(set(shapes)) or not prefills:
        return None, list(batches)
    groups = np.unique(shapes, axis=0, return_inverse=True)[1].ravel()

    def within_shapes(values: Floats) -> Floats:
        differences: Floats = values - (np.bincount(groups, values) / np.bincount(groups))[groups]
        return differences

    logs = within_shapes(np.log([each.time_ms for each in prefills]))
    fits = []
    for window_ms in _WINDOWS_MS:
        loads = _loads(prefills, window_ms)
        varied = within_shapes(loads)
        leverage = max(float(varied @ varied), 1e-12)
        slope = float(varied @ logs) / leverage
        variance = float(np.square(logs - slope * varied).sum()) / freedom
        fits.append((variance, window_ms, slope, (variance / leverage) ** 0.5, loads))
    _, window_ms, slope, error, loads = min(fits, key=lambda fit: fit[0])
    if slope <= _STANDARD_ERRORS * error:
        return None, list(batches)
    rested = [
        replace(each, time_ms=each.time_ms / (1 + slope * load))
        for each, load in zip(prefills, loads.tolist(), strict=True)
    ]
    return Throttle(slope, window_ms), rested + [b for b in batches if b.kind != "prefill"]


def _loads(prefills: Sequence[BatchTiming], window_ms: float) -> Floats:
    governor, now_ns, loads = Governor(Throttle(0, window_ms)), 0.0, []
    for each in prefills:
        now_ns += (each.launch_ms or 0) * 1e6
        loads.append(governor.mean_load(now_ns, each.time_ms * 1e6))
        now_ns += 2 * each.time_ms * 1e6
    return np.array(loads)
