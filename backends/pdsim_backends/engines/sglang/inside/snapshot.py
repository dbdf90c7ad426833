"""Puts objects back as they were, in place. Starting a scheduler takes longer than a small run."""

import re
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Container, Iterable
from contextlib import ContextDecorator
from datetime import timedelta
from enum import Enum
from functools import cache, partial
from logging import Logger
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from msgspec import msgpack

_UNCHANGING = (
    *(type(None), int, float, str, bytes, range, slice, frozenset, Enum, timedelta, PurePath),
    *(type, ModuleType, BuiltinFunctionType, re.Pattern, Logger, weakref.ref),
    *(torch.dtype, torch.device, np.dtype, np.generic, msgpack.Decoder, msgpack.Encoder),
    ContextDecorator,
)
_WRITTEN_IN_C = 1 << 8  # CPython's flag for a type that cannot be changed
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Snapshot:
    """Of all that the roots lead to, short of `shared`. `opaque` has what it cannot put back."""

    def __init__(self, roots: Iterable[Any], shared: Container[int]) -> None:
        self.opaque: set[type] = set()
        self._mappings: list[tuple[Any, Any]] = []
        self._others: list[Callable[[], object]] = []
        seen, pending = dict[int, object](), list(roots)
        while pending:
            value = pending.pop()
            kind: Any = type(value)
            if not _is_unchanging(kind) and id(value) not in seen:
                seen[id(value)] = value
                if id(value) not in shared:
                    self._take(value, pending)

    def restore(self) -> None:
        for container, contents in self._mappings:
            container.clear()
            container.update(contents)
        for put_back in self._others:
            put_back()

    def _take(self, value: Any, pending: list[Any]) -> None:
        if isinstance(value, dict):
            self._mappings.append((value, dict(value)))
            pending += value
            pending += value.values()
        elif isinstance(value, set):
            self._mappings.append((value, set(value)))
            pending += value
        elif isinstance(value, list | deque | array | bytearray):
            self._others.append(partial(_refill, value, list(value)))
            pending += value
        elif isinstance(value, tuple):
            pending += value
        elif isinstance(value, MappingProxyType):
            pending += value.values()
        elif isinstance(value, torch.Tensor):
            self._take_array(value.detach().view(_BITS[value.element_size()]).numpy())
        elif isinstance(value, np.ndarray):
            self._take_array(value)
        elif isinstance(value, MethodType):
            pending += value.__self__, value.__func__
        elif isinstance(value, partial):
            pending += value.func, value.args, value.keywords
        elif isinstance(value, FunctionType):
            pending += value.__closure__ or ()
        elif isinstance(value, CellType):
            if value != CellType():
                self._others.append(partial(setattr, value, "cell_contents", value.cell_contents))
                pending.append(value.cell_contents)
        else:
            self._take_object(value, pending)

    def _take_array(self, values: Any) -> None:
        if values.flags.writeable:
            contents = values.copy() if values.any() else 0
            self._others.append(partial(values.__setitem__, ..., contents))

    def _take_object(self, value: Any, pending: list[Any]) -> None:
        kind: Any = type(value)
        if kind.__dictoffset__ or isinstance(value, threading.local):
            pending.append(vars(value))
        elif not slots_of(kind) and kind.__basicsize__ > object.__basicsize__:
            self.opaque.add(kind)
        for _, slot in slots_of(kind):
            try:
                held = slot.__get__(value)
            except AttributeError:
                continue
            pending.append(held)
            self._others.append(partial(_put_slot, slot, value, held))


@cache
def slots_of(kind: Any) -> list[tuple[str, Any]]:
    bases = [base for base in kind.__mro__ if not base.__flags__ & _WRITTEN_IN_C]
    members = (item for base in bases for item in vars(base).items())
    return [item for item in members if isinstance(item[1], MemberDescriptorType)]


@cache
def _is_unchanging(kind: Any) -> bool:
    return issubclass(kind, _UNCHANGING)


def _refill(sequence: Any, contents: list[Any]) -> None:
    if isinstance(sequence, array):
        del sequence[:]
    else:
        sequence.clear()
    sequence.extend(contents)


def _put_slot(slot: Any, owner: object, value: object) -> None:
    if slot.__get__(owner) is not value:
        slot.__set__(owner, value)
