"""The engine is built from parts, and a patch replaces methods of those parts."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar, cast

from msgspec.structs import replace

from pdsim.core.events import Event, PieceRan
from pdsim.core.keys import Role
from pdsim.core.life_cycle import LifeCycle, LifeCycleChanges
from pdsim.scenario.deployment import Deployment

LegOrder = tuple[tuple[Role, ...], ...]


class PieceCalls:
    """The pieces that patches have run on one node."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self.recent: set[str] = set()  # since a shortcut last emptied it
        self._ever: set[str] = set()
        self._emit = emit

    def add(self, piece: str) -> None:
        self.recent.add(piece)
        if piece not in self._ever:
            self._ever.add(piece)
            self._emit(PieceRan(piece))


class Part:
    """Each public method of a part is a piece that a patch may replace.

    Its private names have two underscores, which keeps them apart from those of any patch.
    """

    # Its tables of requests, which must be empty once all have ended.
    request_tables: ClassVar[tuple[str, ...]] = ()
    piece_calls: PieceCalls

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
        self.mixins = tuple(
            mixins
        )  # those of patches, which come before the features and shortcuts
        self.transfer = transfer  # None: the scenario's
        self._shortcuts = tuple(shortcuts)
        self._changes = changes
        self._classes: dict[type[Part], type[Part]] = {}
        self._life_cycles: dict[LifeCycle, LifeCycle] = {}
        self._piece_calls = PieceCalls(lambda event: None)

    def for_node(self, emit: Callable[[Event], None]) -> Self:
        parts = copy(self)
        parts._piece_calls = PieceCalls(emit)
        return parts

    def make(self, part: type[P], *args: Any) -> P:
        if part not in self._classes:
            mixins = [
                mixin
                for mixin in (*self.mixins, *self._shortcuts)
                if issubclass(part, engine_base(mixin))
            ]
            # Not of the engine's modules, or it would pass for one of the engine's own parts.
            names = {"__module__": "pdsim"}
            self._classes[part] = type(part.__name__, (*mixins, part), names) if mixins else part
        kind: Any = self._classes[part]
        made = kind.__new__(kind)
        made.piece_calls = self._piece_calls  # first, since a constructor may call a piece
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
    """The part of the engine, or of a feature, that a patch's class derives from."""
    return next(
        base
        for base in mixin.__mro__
        if base.__module__.startswith("pdsim.engine.")
        or (base.__module__.startswith("pdsim.features.") and base.__bases__ == (Part,))
    )
