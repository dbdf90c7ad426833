"""Refuses patches that would silently do nothing, or silently undo each other."""

from collections.abc import Iterator, Sequence
from inspect import iscoroutinefunction
from itertools import combinations, product
from typing import NamedTuple

from pdsim.core.errors import InputError
from pdsim.core.problems import suggestion
from pdsim.engine.parts import Part, engine_base
from pdsim.patches.bytecode import attributes_set, methods_of, names_used
from pdsim.patches.patch import Patch

# Hooks add and replace nothing, so any number of patches may have them. Each calls `super()`.
HOOKS = frozenset({"setup", "check_invariants", "on_note"})


class Mixin(NamedTuple):
    patch: type[Patch]
    part: type[Part]

    @property
    def pieces(self) -> set[str]:
        return {name for name in vars(self.part) if not name.startswith("_")} - HOOKS

    @property
    def state(self) -> frozenset[str]:
        """What its `setup` sets."""
        setup = methods_of(self.part).get("setup")
        return attributes_set(setup) if setup else frozenset()

    @property
    def private_names(self) -> set[str]:
        methods = methods_of(self.part).values()
        names = {*vars(self.part), *(name for each in methods for name in attributes_set(each))}
        return {name for name in names if name.startswith("_") and not name.endswith("__")}

    def meets(self, other: "Mixin") -> bool:
        """Whether the two can be mixed into one object."""
        ours, theirs = engine_base(self.part), engine_base(other.part)
        return issubclass(ours, theirs) or issubclass(theirs, ours)

    def is_kin_of(self, other: "Mixin") -> bool:
        return issubclass(self.patch, other.patch) or issubclass(other.patch, self.patch)


def check(own: Sequence[Mixin], base: Sequence[Mixin]) -> None:
    """`base` is the scheduler's layer, any of whose pieces may be replaced again."""
    used = names_used(mixin.part for mixin in (*own, *base))
    for mixin in own:
        for name in sorted(mixin.pieces):
            _check_piece(mixin, name, used)
    for one, other in combinations(own, 2):
        if one.meets(other):
            for name in sorted(one.pieces & other.pieces):
                _check_settled(one, other, name, own)
            _check_apart(one, other, (one.state & other.state) - attributes_of(one.part))
    for one, other in (*combinations(own, 2), *product(own, base)):
        if one.meets(other):
            _check_apart(one, other, one.private_names & other.private_names)


def overwritten(own: Sequence[Mixin], base: Sequence[Mixin]) -> Iterator[str]:
    """A patch may mean to change the scheduler's state, so that is only noted."""
    for mixin in own:
        taken = attributes_of(mixin.part).union(*(each.state for each in base if mixin.meets(each)))
        for name in sorted(mixin.state & taken):
            yield (
                f"{mixin.part.__qualname__}.setup overwrites the scheduler's own `{name}`; "
                "if that is not meant, rename it"
            )


def attributes_of(mixin: type[Part]) -> frozenset[str]:
    """Those that the engine has on the objects that this is mixed into."""
    owners = {base for part in _family(engine_base(mixin)) for base in part.__mro__}
    constructors = [each for owner in owners if (each := methods_of(owner).get("__init__"))]
    members = (name for owner in owners for name in vars(owner))
    return frozenset(members).union(*map(attributes_set, constructors))


def _check_piece(mixin: Mixin, name: str, used: set[str]) -> None:
    """A misspelt piece would be ignored, and a search of it would pass for the wrong reason."""
    ours, part = methods_of(mixin.part).get(name), engine_base(mixin.part)
    if ours is None:
        return
    where = f"{mixin.patch.__name__}.{mixin.part.__name__}.{name}"
    theirs = next(filter(None, (getattr(owner, name, None) for owner in _family(part))), None)
    if theirs and iscoroutinefunction(ours) != iscoroutinefunction(theirs):
        form = "async def" if iscoroutinefunction(theirs) else "def"
        raise InputError(f"{where} must be `{form}`, as it is in {part.__name__}")
    if not theirs and name not in used:
        pieces = [each for each in dir(part) if not each.startswith("_")]
        raise InputError(f"nothing calls {where}; {suggestion(name, pieces)}")


def _check_settled(one: Mixin, other: Mixin, name: str, mixins: Sequence[Mixin]) -> None:
    """One of the two extends the other, or a third extends both and replaces the piece itself."""
    if not any(
        name in each.pieces
        and each.meets(other)
        and issubclass(each.patch, one.patch)
        and issubclass(each.patch, other.patch)
        for each in mixins
    ):
        raise InputError(
            f"patches {one.patch.__name__} and {other.patch.__name__} both replace "
            f"{engine_base(other.part).__name__}.{name}; "
            "make one derive from the other, or drop one"
        )


def _check_apart(one: Mixin, other: Mixin, shared: frozenset[str] | set[str]) -> None:
    if shared and not one.is_kin_of(other):
        raise InputError(
            f"patches {one.patch.__name__} and {other.patch.__name__} each have their own "
            f"`{min(shared)}` on {engine_base(other.part).__name__}, and one would get the "
            "other's; rename one of them"
        )


def _family(part: type[Part]) -> Iterator[type[Part]]:
    yield part
    for child in part.__subclasses__():
        if engine_base(child) is child:
            yield from _family(child)
