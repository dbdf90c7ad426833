"""A rank's pool with the toy model's real numbers in it."""

from functools import lru_cache

import numpy as np

from pdsim.core.batch import Row
from pdsim.core.messages import HeadSlice
from pdsim.core.pages import Pages
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim.scenario.toy import Ints, ToyShard

_shard_of = lru_cache(maxsize=256)(ToyShard)


class ToyMemory:
    def __init__(self, deployment: Deployment, place: Place) -> None:
        self._page_size = deployment.scenario.page_size
        self._vocab_size = deployment.model.vocab_size
        self._shard = _shard_of(deployment.model, place.shard)
        self.layers = place.shard.layers
        slots = deployment.capacities[place.role].pages * self._page_size
        self._kv = np.zeros((slots, len(self.layers), len(place.shard.kv_heads)), np.uint8)
        self._flat_kv = self._kv.reshape(slots, -1)
        # Sums of rows that nothing but their own steps has written since: pages, length, checksum.
        self._sums: dict[int, tuple[Pages, int, int]] = {}

    def prefill(self, row: Row) -> int:
        tokens = row.request.token_ids(row.start, row.start + row.count, self._vocab_size)
        slots = self._slots(row.pages)[: row.start + row.count]
        self._kv[slots[row.start :]] = self._shard.kv(tokens, row.start)[: len(slots[row.start :])]
        self._sums.clear()
        return self._checksum(slots)

    def decode(self, row: Row, position: int, token: int) -> int:
        """Write the token's KV, and give this rank's share of the checksum of all up to it."""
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
        return _slots(pages, self._page_size)


@lru_cache(maxsize=512)
def _slots(pages: Pages, size: int) -> Ints:
    runs = [np.arange(first * size, (first + count) * size) for first, count in pages]
    return np.concatenate(runs or [np.arange(0)])
