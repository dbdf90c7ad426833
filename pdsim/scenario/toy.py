"""The checksum model: its KV is real numbers, and each token is a checksum of the KV it read.

Any wrong page, position, layer or head changes the token, on every backend. All values are small
integers, so they and their all-reduce are exact in bfloat16.
"""

import numpy as np
from numpy.typing import NDArray

from pdsim.core.batch import TokenDetails
from pdsim.core.request import Request, sample_of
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
        per_token = kv.reshape(len(kv), -1) @ self.weights.reshape(-1) % MODULUS
        return int(per_token @ np.arange(start + 1, start + len(kv) + 1)) % MODULUS


def to_digits(checksum: int) -> list[int]:
    """A share in the form that is all-reduced."""
    return [checksum >> shift & 15 for shift in _DIGIT_SHIFTS]


def from_digits(digits: list[int]) -> int:
    return sum(digit << shift for digit, shift in zip(digits, _DIGIT_SHIFTS, strict=True)) % MODULUS


def sample(checksum: int, rid: int) -> int:
    """The token, from the shares summed over all heads and pipeline stages."""
    return (checksum + 977 * sample_of(rid)) % MODULUS


def details_of(token: int) -> TokenDetails:
    """Fills every field of a metadata slot, with values that are exact in float32."""
    return TokenDetails(
        logprob=-token / 4096,
        top_logprobs=(-token / 4096, -8.0),
        top_tokens=(token, token + 1),
        draft_probs=(0.5, 0.25),
        draft_tokens=(token + 2, token + 3),
        hidden=token.to_bytes(4, "little"),
    )


class Oracle:
    """The plain computation: one process, no pages, no transfer."""

    def __init__(self, model: Model) -> None:
        whole = Shard(range(model.layers), range(model.attention_heads), range(model.kv_heads))
        self._model = model
        self._shard = ToyShard(model, whole)

    def tokens(self, request: Request, rid: int, count: int) -> list[int]:
        prompt = request.token_ids(0, request.input_tokens, self._model.vocab_size)
        checksum, output = self._shard.checksum(self._shard.kv(prompt, 0)), []
        for position in range(len(prompt), len(prompt) + count):
            output.append(sample(checksum, rid))
            checksum += self._shard.step(output[-1], position)[1]
        return output
