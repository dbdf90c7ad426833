"""Lets several ranks share one process, though SGLang keeps a rank's state in its modules.

No variable is named here. Whatever a rank is seen to change, among all that SGLang's modules and
classes lead to, is from then on swapped whenever another rank gets its turn.
"""

import importlib._bootstrap
import os
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any

from pdsim_backends.engines.inside.hooks import around
from pdsim_backends.engines.sglang.inside.snapshot import slots_of

_DEPTH = 4  # of containers and objects, below a module
_ABSENT: Any = object()
_CONTAINERS = (dict, defaultdict, OrderedDict, list, set, deque)


class _Contents:
    """Of a container, or of an object's `__dict__`."""

    def __init__(self, container: Any, initial: Any) -> None:
        self.initial = initial
        self.get = container.copy
        self._container = container
        self._fill = container.update if isinstance(container, dict | set) else container.extend

    def set(self, contents: Any) -> None:
        self._container.clear()
        self._fill(contents)


class _Attribute:
    """Of a module, a class, or an object with slots."""

    def __init__(self, owner: Any, name: str, initial: Any) -> None:
        self.initial = initial
        self._owner, self._name = owner, name
        if isinstance(owner, type | ModuleType):
            self.get = partial(vars(owner).get, name, _ABSENT)
            self._put = partial(setattr, owner, name)
            self._remove = partial(delattr, owner, name)
        else:
            slot = getattr(type(owner), name)
            self.get = partial(_read_slot, slot, owner)
            self._put, self._remove = partial(slot.__set__, owner), partial(slot.__delete__, owner)

    def set(self, value: Any) -> None:
        if value is not _ABSENT:
            self._put(value)
        elif self.get() is not _ABSENT:
            self._remove()


class ProcessState:
    def __init__(self) -> None:
        self._cells: list[_Contents | _Attribute] = []
        self._saved: dict[object, list[Any]] = {}  # of the ranks whose turn it is not
        self._rank: object = None
        self.known: dict[int, object] = {}  # by id: all that the modules led to on import
        self._containers: list[tuple[Any, Any]] = []  # each with what it first held
        self._owners: list[tuple[Any, dict[str, Any], set[str]]] = []  # and its cells' names
        self._is_importing = False
        self._watch(vars(os.environ)["_data"], 0)
        self._watch_modules()
        around(importlib._bootstrap, "_find_and_load", self._import)

    def switch_to(self, rank: object) -> None:
        """A rank that is new, and None, find the modules as they were after import."""
        if rank is self._rank:
            return
        mine = [cell.get() for cell in self._cells]
        if self._rank is not None:
            self._saved[self._rank] = mine
        theirs = self._saved.pop(rank, [])
        theirs += [cell.initial for cell in self._cells[len(theirs) :]]
        for cell, old, new in zip(self._cells, mine, theirs, strict=True):
            if old is not new:
                cell.set(new)
        self._rank = rank

    def take(self, rank: object) -> list[Any]:
        """Its state, which is no longer kept."""
        if rank is self._rank:
            self.switch_to(None)
        return self._saved.pop(rank, [])

    def give(self, rank: object, state: list[Any]) -> None:
        self._saved[rank] = list(state)

    def learn(self) -> int:
        """Takes what has changed for the present rank's. Returns how much of it was news."""
        known = len(self._cells)
        for index in reversed(self._changed_containers()):
            self._cells.append(_Contents(*self._containers.pop(index)))
        for owner, initial, names in self._owners:
            for name in _changed_names(owner, initial) - names:
                names.add(name)
                self._cells.append(_Attribute(owner, name, initial.get(name, _ABSENT)))
        return len(self._cells) - known

    def _import(self, original: Any, name: str, *args: Any) -> Any:
        """What a late import registers is everyone's, since it will not run again."""
        if self._is_importing or not name.startswith("sglang.") or name in sys.modules:
            return original(name, *args)
        if self._rank is not None:
            self.learn()
        self._is_importing = True
        try:
            return original(name, *args)
        finally:
            self._is_importing = False
            for index in self._changed_containers():
                container = self._containers[index][0]
                self._containers[index] = container, container.copy()
            for owner, initial, names in self._owners:
                for changed in _changed_names(owner, initial) - names:
                    initial[changed] = _attributes(owner).get(changed, _ABSENT)
            self._watch_modules()

    def _changed_containers(self) -> list[int]:
        return [i for i, (now, first) in enumerate(self._containers) if not _same(now, first)]

    def _watch_modules(self) -> None:
        for name, module in list(sys.modules.items()):
            if name.startswith("sglang.") and type(module) is ModuleType:
                self._watch(module, _DEPTH)

    def _watch(self, value: Any, depth: int) -> None:
        kind: Any = type(value)
        if id(value) in self.known:
            return
        if kind in _CONTAINERS:
            self._containers.append((value, value.copy()))
            inner = value.values() if isinstance(value, dict) else value
        elif kind is ModuleType and depth == _DEPTH:
            inner = self._watch_attributes(value)
        elif issubclass(kind, type):
            is_plain = str(value.__module__).startswith("sglang.") and not issubclass(value, Enum)
            inner = self._watch_attributes(value) if is_plain else ()
        elif kind is threading.local or (
            str(kind.__module__).startswith("sglang.") and not issubclass(kind, Enum)
        ):
            inner = self._watch_attributes(value) if slots_of(kind) else []
            if kind.__dictoffset__ or issubclass(kind, threading.local):
                self._watch(value.__dict__, depth)
        else:
            return
        self.known[id(value)] = value
        for each in list(inner) if depth else ():
            self._watch(each, depth - 1)

    def _watch_attributes(self, owner: Any) -> list[Any]:
        initial = dict(_attributes(owner))
        self._owners.append((owner, initial, set()))
        return [value for name, value in initial.items() if not name.startswith("__")]


def _attributes(owner: Any) -> Any:
    if isinstance(owner, type | ModuleType):
        return vars(owner)
    kind: Any = type(owner)
    return {name: _read_slot(slot, owner) for name, slot in slots_of(kind)}


def _changed_names(owner: Any, initial: dict[str, Any]) -> set[str]:
    now = _attributes(owner)
    if _same(now, initial):
        return set()
    return {
        name
        for name in {*now, *initial}
        if now.get(name, _ABSENT) is not initial.get(name, _ABSENT)
        and not (name.startswith("__") or isinstance(now.get(name), ModuleType))
    }


def _same(now: Any, first: Any) -> bool:
    try:
        return bool(now == first)
    except (ValueError, RuntimeError):  # arrays that are not one and the same
        return False


def _read_slot(slot: Any, owner: object) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return _ABSENT
