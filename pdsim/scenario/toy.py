"""The checksum model: its KV is real numbers, and each token is a checksum of the KV it read.

Any wrong page, position, layer or head changes the token, on every backend. All values are small
integers, so they and their all-reduce are exact in bfloat16.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pdsim.core.batch import details_of as details_of
from pdsim.core.request import Request, sample_of
from pdsim.scenario.footprint import WHOLE, footprint_of
from pdsim.scenario.model import Model
from pdsim.scenario.topology import Shard

Ints = NDArray[np.int64]

MODULUS = 32749  # the largest prime below the toy vocabulary
_VALUE_MODULUS = 251  # bfloat16 holds every integer up to 256
_DIGIT_SHIFTS = (0, 4, 8, 12)  # 4-bit digits stay exact when summed over 16 ranks


class ToyShard:
    """One rank's part. KV is shaped `[tokens, layers, kv_heads]`, over its own layers and heads.

    A real backend stores each value in every element of that head's K and V.
    """

    def __init__(self, model: Model, shard: Shard) -> None:
        self._salts = np.array(
            [
                [1 + layer * model.kv_heads + head for head in shard.kv_heads]
                for layer in shard.layers
            ]
        )
        # Weighing by query head counts a replicated KV head rightly.
        self.weights: Ints = np.zeros_like(self._salts)
        for head in shard.attention_heads:
            kv_head = head * model.kv_heads // model.attention_heads - shard.kv_heads.start
            for row, layer in enumerate(shard.layers):
                self.weights[row, kv_head] += (1 + layer * model.attention_heads + head) ** 2
        # A layer reads one kind of memory. Without a pool for windows, it reads all of its KV.
        layers = [model.stack[layer] for layer in shard.layers]
        self.window_tokens = footprint_of(model, WHOLE).window_tokens
        has_state = np.array([[bool(each.recurrent)] for each in layers])
        slides = np.array([[bool(each.attention and each.attention.window)] for each in layers])
        slides &= bool(self.window_tokens)
        self._window_weights, self._state_weights = self.weights * slides, self.weights * has_state
        self.weights = self.weights * ~(slides | has_state)
        self._cells = list(
            zip(self._salts.ravel().tolist(), self.weights.ravel().tolist(), strict=True)
        )

    def step(self, token: int, position: int) -> tuple[list[int], int]:
        """`kv` (flattened) and `checksum` for one token, for which numpy is too slow."""
        seed, values, total = token * 31 + position * 7919 + 1, [], 0
        for salt, weight in self._cells:
            value = seed * salt % MODULUS % _VALUE_MODULUS + 1
            values.append(value)
            total += value * weight
        return values, total * (position + 1) % MODULUS

    def kv(self, tokens: list[int], start: int) -> Ints:
        """The KV of tokens that stand at `start` onwards."""
        seeds = [token * 31 + position * 7919 + 1 for position, token in enumerate(tokens, start)]
        values: Ints = np.multiply.outer(seeds, self._salts) % MODULUS % _VALUE_MODULUS + 1
        return values

    def checksum(self, kv: Ints, start: int = 0) -> int:
        """This rank's share, for KV that stands at `start` onwards. Shares add up."""
        return _weighed(kv, self.weights, start)

    def window_checksum(self, kv: Ints, start: int) -> int:
        return _weighed(kv, self._window_weights, start)

    def state_checksum(self, state: Ints) -> int:
        return _weighed(state, self._state_weights, 0)


shard_of = lru_cache(maxsize=256)(ToyShard)


def _weighed(kv: Ints, weights: Ints, start: int) -> int:
    per_token = kv.reshape(len(kv), weights.size) @ weights.reshape(-1) % MODULUS
    return int(per_token @ np.arange(start + 1, start + len(kv) + 1)) % MODULUS


def state_after(before: Ints | int, kv: Ints) -> Ints:
    """A running sum, shaped as one token's KV."""
    state: Ints = (before + kv.sum(axis=0, keepdims=True)) % _VALUE_MODULUS
    return state


def adapted(tokens: list[int], adapter: int) -> list[int]:
    """An adapter changes the KV of every token."""
    return [token + 1009 * adapter for token in tokens] if adapter else tokens


def to_digits(checksum: int) -> list[int]:
    """A share in the form that is all-reduced."""
    return [checksum >> shift & 15 for shift in _DIGIT_SHIFTS]


def from_digits(digits: list[int]) -> int:
    return sum(digit << shift for digit, shift in zip(digits, _DIGIT_SHIFTS, strict=True)) % MODULUS


def sample(checksum: int, rid: int) -> int:
    """The token, from the shares summed over all heads and pipeline stages."""
    return (checksum + 977 * sample_of(rid)) % MODULUS


class Oracle:
    """The plain computation: one process, no pages, no transfer."""

    def __init__(self, model: Model) -> None:
        whole = Shard(range(model.layers), range(model.attention_heads), range(model.kv_heads))
        self._model = model
        self._shard = ToyShard(model, whole)
        self._is_hybrid = not self._shard.weights.any(axis=1).all()

    def tokens(self, request: Request, rid: int, count: int) -> list[int]:
        shard, adapter, output = self._shard, request.adapter, list[int]()
        prompt = request.token_ids(0, request.input_tokens, self._model.vocab_size)
        kv = shard.kv(adapted(prompt, adapter), 0)
        checksum, state = shard.checksum(kv), state_after(0, kv)
        for position in range(len(prompt), len(prompt) + count):
            beside = 0
            if self._is_hybrid:
                kv = kv[max(0, len(kv) - shard.window_tokens) :]
                beside = shard.window_checksum(kv, position - len(kv)) + shard.state_checksum(state)
            output.append(sample(checksum + beside, rid))
            token = adapted(output[-1:], adapter)
            checksum += shard.step(token[0], position)[1]
            if self._is_hybrid:
                latest = shard.kv(token, position)
                kv, state = np.concatenate([kv, latest]), state_after(state, latest)
        return output
