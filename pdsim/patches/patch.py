"""What a patch is, and how several combine."""

from collections.abc import Iterator, Sequence

from pdsim.engine.parts import Part, Parts, engine_base
from pdsim.errors import InputError

# Hooks add and replace nothing, so any number of patches may have them. Each calls `super()`.
_HOOKS = frozenset({"setup", "check_invariants", "on_note"})


class Patch:
    """A change to the engine: nested subclasses of its parts, whose methods replace the parts'.

    class FreeAtOnce(Patch):
        class Decode(DecodeScheduler):
            def is_settled(self, req):
                return True

    A patch that derives from others includes them, and may replace what they replace.
    """


def combine(patches: Sequence[type[Patch]]) -> Parts:
    """Refuses two patches that replace the same piece, unless one extends the other."""
    included = dict.fromkeys(
        base for patch in patches for base in patch.__mro__ if issubclass(base, Patch)
    )
    # An extension must come before what it extends in the method resolution order.
    ordered = sorted(included, key=lambda patch: -len(patch.__mro__))
    pieces = [
        (patch, mixin, name)
        for patch in ordered
        for mixin in _mixins(patch)
        for name in vars(mixin)
        if not name.startswith("_") and name not in _HOOKS
    ]
    for index, (patch, mixin, name) in enumerate(pieces):
        for other, other_mixin, other_name in pieces[:index]:
            if name == other_name and _overlap(mixin, other_mixin):
                _check_settled(patch, other, mixin, name, pieces)
    return Parts([mixin for patch in ordered for mixin in _mixins(patch)])


def _mixins(patch: type[Patch]) -> Iterator[type[Part]]:
    for name, value in vars(patch).items():
        if not isinstance(value, type):
            continue
        if not issubclass(value, Part) or engine_base(value) is Part:
            raise InputError(
                f"{patch.__name__}.{name} changes nothing: a class inside a patch must derive from "
                "one of the engine's parts, such as PrefillScheduler, DecodeScheduler or Router"
            )
        yield value


def _overlap(first: type[Part], second: type[Part]) -> bool:
    one, other = engine_base(first), engine_base(second)
    return issubclass(one, other) or issubclass(other, one)


def _check_settled(
    patch: type[Patch],
    other: type[Patch],
    mixin: type[Part],
    name: str,
    pieces: list[tuple[type[Patch], type[Part], str]],
) -> None:
    """One of the two extends the other, or a third extends both and replaces the piece itself."""
    if not any(
        each_name == name
        and _overlap(each_mixin, mixin)
        and issubclass(each, patch)
        and issubclass(each, other)
        for each, each_mixin, each_name in pieces
    ):
        raise InputError(
            f"patches {other.__name__} and {patch.__name__} both replace "
            f"{engine_base(mixin).__name__}.{name}; make one derive from the other, or drop one"
        )
