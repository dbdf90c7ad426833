"""What can be told of a class from its code, without running it."""

import dis
from collections.abc import Iterable, Iterator
from functools import cache
from inspect import unwrap
from itertools import pairwise
from types import CodeType, FunctionType


def methods_of(owner: type) -> dict[str, FunctionType]:
    return {
        name: unwrap(member)
        for name, member in vars(owner).items()
        if isinstance(member, FunctionType)
    }


def names_used(owners: Iterable[type]) -> set[str]:
    """By their methods, and by the functions that stand beside them in their files."""
    functions = [method for owner in owners for method in methods_of(owner).values()]
    functions += [
        each
        for method in functions
        for each in method.__globals__.values()
        if isinstance(each, FunctionType) and each.__globals__ is method.__globals__
    ]
    return {name for each in functions for code in nested(each.__code__) for name in code.co_names}


@cache
def attributes_set(function: FunctionType, on_self: bool = True) -> frozenset[str]:
    return frozenset(
        store.argval
        for code in nested(function.__code__)
        for load, store in pairwise(dis.get_instructions(code))
        if store.opname == "STORE_ATTR" and (not on_self or _loads_self(load))
    )


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _loads_self(instruction: dis.Instruction) -> bool:
    # From Python 3.13, one instruction may load both the value and the object.
    loaded = instruction.argval
    return bool((loaded[-1] if isinstance(loaded, tuple) and loaded else loaded) == "self")
