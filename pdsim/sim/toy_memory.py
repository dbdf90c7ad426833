"""A rank's pool with the toy model's real numbers in it."""

from functools import cached_property

import numpy as np

from pdsim.core.batch import Row
from pdsim.core.messages import HeadSlice
from pdsim.core.pages import Pages
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim.scenario.toy import Ints, shard_of
from pdsim.scenario.toy_pass import ToyPass, slots_of


class ToyMemory:
    def __init__(self, deployment: Deployment, place: Place) -> None:
        self._page_size = deployment.scenario.page_size
        self._vocab_size = deployment.model.vocab_size
        self._shard = shard_of(deployment.model, place.shard)
        self.layers = place.shard.layers
        slots = deployment.capacities[place.role].space.host_draft.end * self._page_size
        self._kv = np.zeros((slots, len(self.layers), len(place.shard.kv_heads)), np.uint8)
        self._flat_kv = self._kv.reshape(slots, -1)
        # Sums of rows that nothing but their own steps has written since: pages, length, checksum.
        self._sums: dict[int, tuple[Pages, int, int]] = {}
        self._built_for = deployment, place

    @cached_property
    def passes(self) -> ToyPass:
        """For rows with extras. Plain ones have faster ways here."""
        return ToyPass(*self._built_for, self)

    def read_slots(self, slots: Ints) -> Ints:
        values: Ints = self._kv[slots].astype(np.int64)
        return values

    def write_slots(self, slots: Ints, values: Ints) -> None:
        self._kv[slots] = values

    def prefill(self, row: Row) -> int:
        if row.extras:
            return self.passes.prefill(row)
        tokens = row.request.token_ids(row.start, row.start + row.count, self._vocab_size)
        slots = self._slots(row.pages)[: row.start + row.count]
        self._kv[slots[row.start :]] = self._shard.kv(tokens, row.start)[: len(slots[row.start :])]
        self._sums.clear()
        return self._checksum(slots)

    def decode(self, row: Row, position: int, token: int) -> int:
        """Write the token's KV, and give this rank's share of the checksum of all up to it."""
        if row.extras:
            return self.passes.step(row, position, token)[0]
        slots = self._slots(row.pages)
        pages, length, checksum = self._sums.get(row.rid, ((), 0, 0))
        if pages is not row.pages or length != position:
            checksum = self._checksum(slots[:position])
        values, share = self._shard.step(token, position)
        if position < len(slots):
            self._flat_kv[slots[position]] = values
        self._sums[row.rid] = row.pages, position + 1, checksum + share
        return checksum + share

    def _checksum(self, slots: Ints) -> int:
        return self._shard.checksum(self._kv[slots].astype(np.int64)) if len(slots) else 0

    def read(self, pages: Pages, heads: HeadSlice | None = None) -> Ints:
        values: Ints = self._kv[self._slots(pages)].astype(np.int64)
        return values[:, :, heads.source : heads.source + heads.count] if heads else values

    def write(self, values: Ints, pages: Pages, first_layer: int, first_head: int) -> None:
        slots = self._slots(pages)[: len(values)]
        self._sums.clear()
        layer = first_layer - self.layers.start
        target = self._kv[:, layer : layer + values.shape[1], first_head:][:, :, : values.shape[2]]
        target[slots] = values[: len(slots), :, : target.shape[2]]

    def _slots(self, pages: Pages) -> Ints:
        return slots_of(pages, self._page_size)
