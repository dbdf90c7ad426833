"""Finds loads that PTX's memory model allows to be stale, although this run's were not.

The machine lets stores land late, but all its loads are fresh. A card promises that only where a
release and an acquire of a wide enough scope, a barrier or a kernel's boundary lies in between.
So a plain load must be ordered after the store that it read, and a poll must be wide enough to
see it. A poll may read a plain store: that is the Lamport protocol.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pdsim.protocols.history import History, Look, Write
from pdsim.protocols.machine import Taken
from pdsim.protocols.ops import WORD_BYTES, Await, Poll, Signal
from pdsim.protocols.ptx.instructions import Order, Scope
from pdsim.protocols.ptx.thread import Origin


class StaleRead(NamedTuple):
    load: Taken
    store: Taken
    needed: Scope
    is_plain: bool  # otherwise one of the two has too narrow a scope


@dataclass
class _View:
    """Sets of steps, as bit masks. The lists are by scope."""

    visible: int = 0
    released: list[int] = field(default_factory=lambda: [0] * len(Scope))  # by fences so far
    unacquired: list[int] = field(default_factory=lambda: [0] * len(Scope))  # until the next fence


def first_stale_read(history: History) -> StaleRead | None:
    return next(_Audit(history).stale_reads(), None)


class _Audit:
    def __init__(self, history: History) -> None:
        self._history = history
        self._bits = {taken: 1 << index for index, taken in enumerate(history.steps)}
        self._released: dict[Taken, list[int]] = {}  # what each write passes on, by scope

    def stale_reads(self) -> Iterator[StaleRead]:
        views: dict[int, _View] = {}
        for taken in self._history.steps:
            view, op, origin = (
                views.setdefault(taken.actor, _View()),
                taken.step.op,
                origin_of(taken),
            )
            if origin and origin.fence:
                for scope in range(origin.fence + 1):
                    view.visible |= view.unacquired[scope]
                view.released[: origin.fence + 1] = [view.visible] * (origin.fence + 1)
            if isinstance(op, Await):
                self._synchronise(view, taken, op.count)
            elif origin and not isinstance(op, Signal):
                for word, order in enumerate(_orders(taken, origin)):
                    yield from self._read(view, taken, word, order)
            view.visible |= self._bits[taken]
            if isinstance(op, Signal):
                self._released[taken] = [view.visible * op.orders_memory] * len(Scope)
            elif origin and self._history.writes[taken]:
                order = origin.orders[0]
                self._released[taken] = [
                    (view.visible if order.releases and scope <= order.scope else fenced)
                    for scope, fenced in enumerate(view.released)
                ]

    def _synchronise(self, view: _View, taken: Taken, count: int) -> None:
        for look in self._history.looks[taken]:
            for before, write in zip(look.writes, look.writes[1:], strict=False):
                if int.from_bytes(before.value, "little") >= count or write.step is None:
                    break
                view.visible |= self._released[write.step][Scope.SYS]

    def _read(self, view: _View, taken: Taken, word: int, order: Order) -> Iterator[StaleRead]:
        look = self._history.looks[taken][word]
        known = next(at for at in range(look.seen, -1, -1) if self._sees(view, look.writes[at]))
        if not order.scope:
            store = look.writes[look.seen].step
            if store and any(
                look.value(at) != look.value(look.seen) for at in range(known, look.seen)
            ):
                yield StaleRead(taken, store, _needed(taken, store), True)
            return
        # Credit only the earliest write that ends the spin; a later one was luck.
        is_spin = isinstance(taken.step.op, Poll)
        earliest = self._history.first_that_passes(taken, word, known) if is_spin else look.seen
        for store in _release_sequence(look, earliest):
            needed, origin = _needed(taken, store), origin_of(store)
            widths = order.scope, origin.orders[0].scope if origin else Scope.NONE
            if earliest > known and any(Scope.NONE < width < needed for width in widths):
                yield StaleRead(taken, store, needed, False)
            passed = self._released[store][needed] if store in self._released else 0
            if order.acquires:
                view.visible |= passed
            else:
                view.unacquired[needed] |= passed

    def _sees(self, view: _View, write: Write) -> bool:
        return write.step is None or bool(view.visible & self._bits[write.step])


def _release_sequence(look: Look, index: int) -> Iterator[Taken]:
    """A write, and those before it that only atomics have changed since."""
    for write in look.writes[index:0:-1]:
        if write.step:
            yield write.step
        if write.part is not None:
            return


def origin_of(taken: Taken) -> Origin | None:
    tag = getattr(taken.step.op, "tag", None)
    return tag if isinstance(tag, Origin) else None


def _orders(taken: Taken, origin: Origin) -> list[Order]:
    """One for each word that the step reads."""
    op = taken.step.op
    sizes = [size for _, size in op.places] if isinstance(op, Poll) else None
    sizes = sizes or [sum(span.stop - span.start for span in taken.step.reads)]
    counts = [-(-size // WORD_BYTES) for size in sizes]
    return [order for order, count in zip(origin.orders, counts, strict=True) for _ in range(count)]


def _needed(load: Taken, store: Taken) -> Scope:
    """The narrowest scope that holds both."""
    a, b = origin_of(load), origin_of(store)
    if a and b and a.rank != b.rank:
        return Scope.SYS
    if not a or not b or (a.call, a.position.cluster) != (b.call, b.position.cluster):
        return Scope.GPU
    return Scope.CTA if a.position.block == b.position.block else Scope.CLUSTER
