"""The checksum model's passes on one rank, over any memory: with drafts, windows and states."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from pdsim.core.batch import Extras, Row
from pdsim.core.pages import Pages
from pdsim.scenario import toy
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim.scenario.toy import Ints

Shares = tuple[int, int]  # of the model's checksum, and of the draft model's

_PLAIN = Extras()


class Store(Protocol):
    """Values are shaped `[slots, layers, heads]`."""

    def read_slots(self, slots: Ints) -> Ints: ...

    def write_slots(self, slots: Ints, values: Ints) -> None: ...


class ToyPass:
    """What falls outside a row's pages is neither written nor read, so its token is wrong."""

    def __init__(self, deployment: Deployment, place: Place, store: Store) -> None:
        space = deployment.capacities[place.role].space
        self._store = store
        self._shard = toy.shard_of(deployment.model, place.shard)
        self._page_size = deployment.scenario.page_size
        self._vocab_size = deployment.model.vocab_size
        self._window_tokens = deployment.window_tokens
        self._draft_offset = space.draft.first * self._page_size if space.draft.count else 0
        self._adapters: dict[int, int] = {}  # by slot

    def load_adapters(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if row.extras and row.extras.loads_adapter:
                self._adapters[row.extras.adapter_slot] = row.request.adapter

    def prefill(self, row: Row) -> int:
        """This rank's share of the checksum. Copies that precede the row have been made."""
        start, end, store = row.start, row.start + row.count, self._store
        for copy in (row.extras or _PLAIN).copies:
            if copy.position > row.start:
                self._extend(
                    row, start, row.request.token_ids(start, copy.position, self._vocab_size)
                )
                source, target = self._slots(copy.source), self._slots(copy.target)
                store.write_slots(target[: len(source)], store.read_slots(source[: len(target)]))
                start = copy.position
        self._extend(row, start, row.request.token_ids(start, end, self._vocab_size))
        return self._shares(row, end)[0]

    def step(self, row: Row, position: int, token: int, is_kept: bool = True) -> Shares:
        """A draft that is not kept leaves its KV behind, but the state as it was."""
        self._extend(row, position, [token], is_kept)
        return self._shares(row, position + 1) if is_kept else (0, 0)

    def _extend(self, row: Row, start: int, tokens: list[int], is_kept: bool = True) -> None:
        if not tokens:
            return
        extras, store, end = row.extras or _PLAIN, self._store, start + len(tokens)
        adapter = self._adapters.get(extras.adapter_slot, 0)
        values = self._shard.kv(toy.adapted(tokens, adapter), start)
        slots = self._slots(row.pages)[start:end]
        store.write_slots(slots, values[: len(slots)])
        if self._draft_offset:
            store.write_slots(slots + self._draft_offset, values[: len(slots)])
        if extras.window:
            ring = self._slots(extras.window)
            positions = np.arange(max(start, end - len(ring)), end)
            store.write_slots(ring[positions % len(ring)], values[positions - start])
        if extras.state and is_kept:
            slot = self._slots(extras.state)[:1]
            before = store.read_slots(slot) if start else 0
            store.write_slots(slot, toy.state_after(before, values))

    def _shares(self, row: Row, end: int) -> Shares:
        extras, shard, read = row.extras or _PLAIN, self._shard, self._store.read_slots
        beside = 0
        if extras.window:
            ring, first = self._slots(extras.window), max(0, end - self._window_tokens)
            beside += shard.window_checksum(read(ring[np.arange(first, end) % len(ring)]), first)
        if extras.state:
            beside += shard.state_checksum(read(self._slots(extras.state)[:1]))
        slots = self._slots(row.pages)[:end]
        own = draft = shard.checksum(read(slots))
        if self._draft_offset:
            draft = shard.checksum(read(slots + self._draft_offset))
        return (own + beside) % toy.MODULUS, (draft + beside) % toy.MODULUS

    def _slots(self, pages: Pages) -> Ints:
        return slots_of(pages, self._page_size)


def verify(
    rows: Sequence[Row],
    inputs: Sequence[int],
    drawn: Sequence[int],
    draft_tokens: int,
    step_all: Callable[[int, list[int], list[bool]], list[Shares]],
) -> list[list[int]]:
    """Each row's accepted tokens. `step_all` takes an offset, the tokens there and which of them
    are kept, and gives the whole group's checksums.

    The toy's drafts are right up to the drawn length, unless the draft model reads something wrong.
    """
    accepted: list[list[int]] = [[] for _ in rows]
    tokens, are_kept = list(inputs), [True] * len(rows)
    most = [count if row.has_own_draft_input else 1 for row, count in zip(rows, drawn, strict=True)]
    for offset in range(draft_tokens):
        for index, (own, draft) in enumerate(step_all(offset, tokens, are_kept)):
            if are_kept[index]:
                accepted[index].append(token := toy.sample(own, rows[index].rid))
                are_kept[index] = own == draft and offset + 1 < most[index]
                tokens[index] = token if are_kept[index] else token + 1
    return accepted


@lru_cache(maxsize=512)
def slots_of(pages: Pages, page_size: int) -> Ints:
    runs = [np.arange(first * page_size, (first + count) * page_size) for first, count in pages]
    return np.concatenate(runs or [np.arange(0)])
