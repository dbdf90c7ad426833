"""Nonlinear least squares over a few unknowns, each the logarithm of a factor."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Misfit = Callable[[Floats], Floats]

_STEP = 0.02  # for slopes; wide, since the cost model rounds to nanoseconds


def slopes_at(misfit: Misfit, point: Floats, step: float = _STEP) -> Floats:
    """A row for each error, and a column for each unknown."""
    steps = step * np.eye(len(point))
    return np.array([misfit(point + each) - misfit(point - each) for each in steps]).T / (2 * step)


def minimise(misfit: Misfit, start: Floats, iterations: int = 60, step: float = _STEP) -> Floats:
    """Levenberg-Marquardt."""
    point, damping, slopes = start, 1e-2, None
    errors = misfit(point)
    for _ in range(iterations if len(point) else 0):
        slopes = slopes_at(misfit, point, step) if slopes is None else slopes
        move = np.linalg.solve(slopes.T @ slopes + damping * np.eye(len(point)), -slopes.T @ errors)
        trial = point + move / max(1, np.abs(move).max())
        trial_errors = misfit(trial)
        if trial_errors @ trial_errors < errors @ errors:
            point, errors, damping, slopes = trial, trial_errors, damping / 3, None
        else:
            damping *= 10
        if np.abs(move).max() < 1e-4:
            break
    return point


def determined(slopes: Floats, least_effect: float) -> list[int]:
    """The unknowns, in order, that move the errors in a way that earlier ones cannot imitate."""
    chosen: list[int] = []
    for index, column in enumerate(slopes.T):
        earlier = slopes[:, chosen]
        own = column - earlier @ np.linalg.lstsq(earlier, column, rcond=None)[0]
        if np.linalg.norm(own) >= least_effect:
            chosen.append(index)
    return chosen
