"""What an outside engine can be given, what a search may vary on it, and what comes back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from pdsim.core.events import Event
from pdsim.core.life_cycle import LifeCycle
from pdsim.core.result import Run
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.features import key_of
from pdsim.scenario.schema import Scenario

KeyValues = Mapping[str, Any]  # by dotted key, such as `decode.engine_args.async_scheduling`


class EngineProfile:
    """For one release over one transport. It imports nothing of the engine."""

    title: str  # as in a sentence
    fault_kinds: tuple[str, ...]  # those that it supports, as a scenario names them
    rejects_first_tokens = False
    most_shrink_executions = 120

    def life_cycle(self, scenario: Scenario) -> LifeCycle:
        raise NotImplementedError

    def obstacles(self, deployment: Deployment) -> list[str]:
        """Each is `key: reason`. With none, the scenario can run."""
        raise NotImplementedError

    def modes(self, base: Scenario) -> Mapping[str, tuple[Any, ...]]:
        """The values that each plan draws from, by dotted key, unless the user has set the key.

        The first is the plainest, and repeats are weights. Under `engine_args` and `stand_ins`,
        None leaves the key out. A plan whose combination has an obstacle is passed over.
        """
        return {}

    def features(self, base: Scenario) -> Mapping[str, KeyValues]:
        """By name, what is too costly to be a mode. The gate tries each for unreached lines."""
        return {}

    def fit(self, plan: Scenario, pinned: Collection[str], random: Random) -> KeyValues:
        """Changes to a drawn plan, such as pools as tight as they were meant to be.

        `pinned` are the keys that have a range or are modes, and have been drawn from it.
        """
        return {}

    def voids(self, points: Collection[str]) -> bool:
        """Whether a simulated run that reached these points says nothing about the engine."""
        return False


@dataclass
class EngineRun:
    deployment: Deployment
    run: Run
    events: list[tuple[int, int, Event]]  # time in nanoseconds, node, event
    # For each watched `file:line` that ran, how many events came before its first few runs.
    lines: dict[str, list[int]]
    cpu_seconds: float


def foreign_features(deployment: Deployment) -> list[str]:
    """Obstacles on any outside engine, which would otherwise run without what was asked for."""
    return [
        f"{key_of(feature)}: its {feature.replace('_', ' ')} is a feature of pdsim's own "
        "scheduler; an engine's own flags go in engine_args"
        for feature in sorted(deployment.features)
        if deployment.model.is_toy or key_of(feature) != "model"
    ]
