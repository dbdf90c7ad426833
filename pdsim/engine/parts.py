"""The engine is built from parts, and a patch replaces methods of those parts."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

from msgspec.structs import replace

from pdsim.core.keys import Role
from pdsim.core.life_cycle import LifeCycle, LifeCycleChanges
from pdsim.scenario.deployment import Deployment

LegOrder = tuple[tuple[Role, ...], ...]


class Part:
    """Each public method of a part is a piece that a patch may replace.

    Its private names have two underscores, which keeps them apart from those of any patch.
    """

    # The pieces that patches have run on this node, since a shortcut last emptied the set.
    pieces_run: set[str]

    def setup(self) -> None:
        """Runs once the node is assembled. A patch adds its state and tasks here."""


P = TypeVar("P", bound=Part)


@dataclass(frozen=True)
class TransferPair:
    """A way to move KV: its two ends, and the order in which the router opens their legs.

    The legs of one group are opened together, once those of the group before have completed.
    """

    prefill_end: type[Part]
    decode_end: type[Part]
    leg_order: LegOrder


class Parts:
    """Makes parts, with the given subclasses mixed into those that they derive from."""

    def __init__(
        self,
        mixins: Sequence[type[Part]] = (),
        shortcuts: Sequence[type[Part]] = (),
        transfer: TransferPair | None = None,
        changes: LifeCycleChanges | None = None,
    ) -> None:
        self.mixins = tuple(mixins)  # those of patches, which come before the shortcuts
        self.transfer = transfer  # None: the scenario's
        self._shortcuts = tuple(shortcuts)
        self._changes = changes
        self._classes: dict[type[Part], type[Part]] = {}
        self._life_cycles: dict[LifeCycle, LifeCycle] = {}
        self._pieces_run: set[str] = set()

    def for_node(self) -> Self:
        parts = copy(self)
        parts._pieces_run = set()
        return parts

    def make(self, part: type[P], *args: Any) -> P:
        if part not in self._classes:
            mixins = [
                mixin
                for mixin in (*self.mixins, *self._shortcuts)
                if issubclass(part, engine_base(mixin))
            ]
            self._classes[part] = type(part.__name__, (*mixins, part), {}) if mixins else part
        kind: Any = self._classes[part]
        made = kind.__new__(kind)
        made.pieces_run = self._pieces_run  # first, since a constructor may call a piece
        made.__init__(*args)
        return cast(P, made)

    def declared_in(self, deployment: Deployment) -> Deployment:
        """With the life cycle that these parts give it."""
        if self._changes is None:
            return deployment
        life_cycles, declared = self._life_cycles, deployment.life_cycle
        if declared not in life_cycles:
            changed = life_cycles[declared] = self._changes.applied_to(declared)
            life_cycles[changed] = changed
        return replace(deployment, life_cycle=life_cycles[declared])


def engine_base(mixin: type[Part]) -> type[Part]:
    """The engine's own part that a patch's class derives from."""
    return next(base for base in mixin.__mro__ if base.__module__.startswith("pdsim.engine."))
