"""Fits the engines' constants to published figures."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from benchmarks.fidelity.rows import Row
from pdsim.scenario.engines import ENGINES, Engine, EngineName
from pdsim.study.calibrate.solver import Floats, minimise

SHARED = ("memory_share", "expert_skew", "overlap_exposure")
# Each is a shared factor times the engine's own, so an engine with no rows is like the others.
OF_EACH = ("quantised_factor", "kernel_factor", "expert_factor", "host_factor")
UNKNOWNS = [(None, key) for key in SHARED + OF_EACH]
UNKNOWNS += [(name, key) for name in ENGINES for key in OF_EACH]

_PRIOR = 0.2  # moving a constant by a factor of e costs as much as missing a row by this share
_OUTLIER = 0.1  # errors beyond this count in proportion, not squared
_STEP, _ROUNDS = 0.1, 3


def engines_at(logs: Floats) -> dict[EngineName, Engine]:
    engines = {}
    for name, engine in ENGINES.items():
        values = {key: getattr(Engine(), key) for key in SHARED + OF_EACH}
        for (owner, key), factor in zip(UNKNOWNS, np.exp(logs).tolist(), strict=True):
            values[key] *= factor if owner in (None, name) else 1
        engines[name] = replace(engine, **{key: round(value, 3) for key, value in values.items()})
    return engines


def fit(rows: Sequence[Row]) -> dict[EngineName, Engine]:
    """It starts from `Engine()`, and not from the bundled constants, which have seen every row."""
    weights = np.array([row.weight for row in rows])
    wanted = np.array([row.published / row.level for row in rows])
    moves = [[owner in (None, row.scenario["engine"]) for owner, _ in UNKNOWNS] for row in rows]
    shared_columns = [UNKNOWNS.index((None, key)) for _, key in UNKNOWNS]

    def errors_at(logs: Floats) -> Floats:
        engines = engines_at(logs)
        return np.log(np.array([row.estimate(engines) for row in rows]) / wanted)

    logs = np.zeros(len(UNKNOWNS))
    steps = _STEP * np.eye(len(logs))[: len(SHARED + OF_EACH)]
    for _ in range(_ROUNDS):
        errors = errors_at(logs)
        # On its own rows, an engine's factor acts just as the shared one does.
        slopes = np.array([errors_at(logs + step) - errors for step in steps]).T / _STEP
        logs = _best_on_plane(logs, errors, slopes[:, shared_columns] * moves, weights)
    return engines_at(logs)


def _best_on_plane(at: Floats, errors: Floats, slopes: Floats, weights: Floats) -> Floats:
    def misfit(logs: Floats) -> Floats:
        plain = errors + slopes @ (logs - at)
        softened = plain * np.sqrt(2 / (1 + np.hypot(1, plain / _OUTLIER)))
        return np.concatenate([weights * softened, _PRIOR * logs])

    return minimise(misfit, at)
