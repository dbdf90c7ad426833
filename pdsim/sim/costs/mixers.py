"""The work that depends on a request's past: attending to its KV, or carrying its state."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from math import hypot, inf
from typing import NamedTuple

from pdsim.scenario.footprint import LayerShare
from pdsim.scenario.hardware import Tiles
from pdsim.sim.costs.rates import Rates

_FEWEST_SPARSE_HEADS = 64  # the sparse latent kernels pad a rank's heads to this
# What a chunked scan moves for each token and element of state, in SGLang's gated delta rule.
_SCAN_BYTES = 0.72


class Span(NamedTuple):
    """A stretch of the context that some layers read. Times are for one token of it."""

    limit: float
    is_chunked: bool
    pair_ns: float  # one query of a prefill attending to it
    read_ns: float
    decode_pair_ns: float

    def pairs_up_to(self, tokens: int) -> float:
        """Of query and key, over the first `tokens` of a request."""
        if tokens <= self.limit:
            return tokens * (tokens + 1) / 2
        whole = self.limit * (self.limit + 1) / 2
        if self.is_chunked:
            chunks, rest = divmod(tokens, self.limit)
            return chunks * whole + rest * (rest + 1) / 2
        return whole + (tokens - self.limit) * self.limit


class Mixers:
    def __init__(self, shares: Sequence[LayerShare], rates: Rates, tiles: Tiles) -> None:
        self._tiles = tiles
        self._spans = [span for share in shares for span in _spans(share, rates)]
        # The contexts past which some layer stops reading more.
        self.bends = sorted({int(span.limit) for span in self._spans if span.limit < inf})
        self._state_ns = self._scan_ns = 0.0
        for share in shares:
            self._state_ns += share.count * 2 * share.state_bytes / rates.state_memory
            self._scan_ns += share.count * _SCAN_BYTES * share.state_elements / rates.memory

    def prefill_ns(self, chunks: Sequence[tuple[int, int]]) -> float:
        """Over `(cached, new)` tokens of each request."""
        tokens = context = longest = all_pairs = 0
        for cached, new in chunks:
            tokens += new
            context += cached + new
            longest = max(longest, cached + new)
            all_pairs += new * cached + new * (new + 1) // 2
        total_ns = tokens * self._scan_ns + len(chunks) * self._state_ns
        for span in self._spans:
            pairs: float = all_pairs
            read: float = context
            if longest > span.limit:
                pairs = sum(span.pairs_up_to(c + n) - span.pairs_up_to(c) for c, n in chunks)
                read = sum(min(cached, span.limit) + new for cached, new in chunks)
            pairs = max(pairs, min(longest, span.limit) * self._tiles.attention_queries)
            total_ns += max(pairs * span.pair_ns, read * span.read_ns)
        return total_ns

    def stretch_of(self, mean_context: int) -> int:
        """How many bends lie behind it."""
        return bisect_right(self.bends, mean_context)

    def decode_line(self, batch_size: int, stretch: int, queries: int = 1) -> tuple[float, float]:
        """Within that stretch: a fixed time, and the time for one more token in every request."""
        width = hypot(batch_size, self._tiles.decode_requests) if batch_size else 0
        fixed_ns, growth_ns = batch_size * queries * self._state_ns, 0.0
        for span in self._spans:
            token_ns = width * max(span.read_ns, queries * span.decode_pair_ns)
            if stretch and span.limit <= self.bends[stretch - 1]:
                fixed_ns += token_ns * span.limit / (2 if span.is_chunked else 1)
            else:
                growth_ns += token_ns
        return fixed_ns, growth_ns


def _spans(share: LayerShare, rates: Rates) -> Iterator[Span]:
    attention = share.layer.attention
    if not attention:
        return
    heads, width = share.heads, attention.head_dim + attention.value_dim
    # In decode, latent attention works on the latent itself rather than expanding it.
    decode_width = 2 * attention.latent_size - attention.rope_dim or width
    if attention.top_k and attention.latent_size:  # and so does its sparse prefill
        heads, width = max(heads, _FEWEST_SPARSE_HEADS), decode_width

    def span(limit: float, entries: float, is_chunked: bool = False) -> Span:
        return Span(
            limit,
            is_chunked,
            entries * 2 * heads * width / rates.attention,
            entries * share.entry_bytes / rates.kv_memory,
            entries * 2 * heads * decode_width / rates.decode_attention,
        )

    if attention.window:
        yield span(attention.window, share.count, attention.is_chunked)
    if attention.stride:
        entries = share.count / attention.stride
        yield span(attention.top_k * attention.stride or inf, entries)
        if indexer := attention.indexer:
            matmul = rates.matmul.get("fp8", rates.matmul["bf16"])
            score_ns = entries * 2 * indexer.heads * indexer.head_dim / matmul
            read_ns = entries * indexer.entry_bytes / rates.state_memory
            yield Span(inf, False, score_ns, read_ns, score_ns)
