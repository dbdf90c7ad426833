"""The engine is built from parts, and a patch replaces methods of those parts."""

import dataclasses
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from pdsim.core.life_cycle import LifeCycle
from pdsim.scenario.deployment import Deployment


class Part:
    """Each public method of a part is a piece that a patch may replace."""

    def setup(self) -> None:
        """Runs once the node is assembled. A patch adds its state and tasks here."""


P = TypeVar("P", bound=Part)


class Parts:
    """Makes parts, with the given subclasses mixed into those that they derive from."""

    def __init__(self, mixins: Sequence[type[Part]] = ()) -> None:
        self.mixins = tuple(mixins)
        self._classes: dict[type[Part], type[Part]] = {}

    def make(self, part: type[P], *args: Any) -> P:
        if part not in self._classes:
            mixins = [mixin for mixin in self.mixins if issubclass(part, engine_base(mixin))]
            self._classes[part] = type(part.__name__, (*mixins, part), {}) if mixins else part
        return cast(P, self._classes[part](*args))

    def declared_in(self, deployment: Deployment) -> Deployment:
        """With the life cycle that these parts give it."""
        if not self.mixins:
            return deployment
        return replace(deployment, life_cycle=_left_open(deployment.life_cycle))


@cache
def _left_open(life_cycle: LifeCycle) -> LifeCycle:
    return dataclasses.replace(life_cycle, lists_every_move=False)


def engine_base(mixin: type[Part]) -> type[Part]:
    """The engine's own part that a patch's class derives from."""
    return next(base for base in mixin.__mro__ if base.__module__.startswith("pdsim.engine."))
