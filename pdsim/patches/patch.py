"""What a patch is, and how several combine."""

from collections.abc import Iterator, Sequence
from inspect import iscoroutinefunction
from types import CodeType, FunctionType

from pdsim.core.errors import InputError
from pdsim.core.problems import suggestion
from pdsim.engine.parts import Part, Parts, engine_base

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
    mixins = [mixin for patch in ordered for mixin in _mixins(patch)]
    used = _names_used(mixins)
    for index, (patch, mixin, name) in enumerate(pieces):
        _check_piece(patch, mixin, name, used)
        for other, other_mixin, other_name in pieces[:index]:
            if name == other_name and _overlap(mixin, other_mixin):
                _check_settled(patch, other, mixin, name, pieces)
    return Parts(mixins)


def _mixins(patch: type[Patch]) -> Iterator[type[Part]]:
    for name, value in vars(patch).items():
        if isinstance(value, type) and issubclass(value, Part) and engine_base(value) is not Part:
            yield value
        elif isinstance(value, type | FunctionType) and not name.startswith("_"):
            raise InputError(
                f"{patch.__name__}.{name} changes nothing: a patch holds classes that derive from "
                "the engine's parts, such as PrefillScheduler, DecodeScheduler or Router"
            )


def _check_piece(patch: type[Patch], mixin: type[Part], name: str, used: set[str]) -> None:
    """A misspelt piece would be ignored, and a search of it would pass for the wrong reason."""
    ours, part = vars(mixin)[name], engine_base(mixin)
    if not isinstance(ours, FunctionType):
        return
    where = f"{patch.__name__}.{mixin.__name__}.{name}"
    owners = [part, *_descendants(part)]
    if theirs := next(filter(None, (getattr(owner, name, None) for owner in owners)), None):
        if iscoroutinefunction(ours) != iscoroutinefunction(theirs):
            form = "async def" if iscoroutinefunction(theirs) else "def"
            raise InputError(f"{where} must be `{form}`, as it is in {part.__name__}")
    elif name not in used:
        pieces = [each for each in dir(part) if not each.startswith("_")]
        raise InputError(f"nothing calls {where}; {suggestion(name, pieces)}")


def _descendants(part: type[Part]) -> Iterator[type[Part]]:
    for child in part.__subclasses__():
        if engine_base(child) is child:
            yield child
            yield from _descendants(child)


def _names_used(mixins: list[type[Part]]) -> set[str]:
    """By the patches' methods, and by the functions that stand beside them in their files."""
    functions = [each for mixin in mixins for each in vars(mixin).values()]
    functions += [
        each for method in functions for each in getattr(method, "__globals__", {}).values()
    ]
    codes = [each.__code__ for each in functions if isinstance(each, FunctionType)]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return {name for code in codes for name in code.co_names}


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
