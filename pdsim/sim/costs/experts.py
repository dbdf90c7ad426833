"""The routed experts of one kind of layer, on the rank that finishes last."""

from functools import lru_cache
from math import log1p, sqrt
from statistics import NormalDist

from pdsim.scenario.footprint import LayerShare
from pdsim.scenario.topology import Layout
from pdsim.sim.costs.rates import Product, Rates, product_ns
from pdsim.sim.interconnect import Interconnect

_COPY_PASSES = 7  # through memory, of a token's copy for one expert: sorted, multiplied and summed


class Experts:
    def __init__(
        self, share: LayerShare, layout: Layout, rates: Rates, skew: float | None, is_sent: bool
    ) -> None:
        """With no `skew`, every rank has the mean load. `is_sent`: tokens come by all-to-all."""
        assert share.layer.moe
        self._moe = moe = share.layer.moe
        self._factor = rates.expert_factor
        self._count, self._ep_size, self._ranks = share.count, layout.ep_size, layout.tp_size
        self._held = share.experts
        self._variance = (skew or 0) ** 2
        self._lead = 0 if skew is None else _expected_largest(layout.ep_size)
        # Tokens that were sent come sorted by expert, so plain grouped products can take them.
        self._products = rates.products(
            share.expert, share.count, 1 if is_sent else rates.kernels.experts
        )
        copy_bytes = 2 * _COPY_PASSES * moe.token_size * rates.counts_activations
        self._copy_ns = share.count * copy_bytes / rates.memory
        narrowed = [each.matmul for each in share.expert if rates.quantises([each])]
        self._sent_bytes = {"fp8": 1.03, "fp4": 0.5625}[narrowed[0]] if narrowed else 2

    def compute_ns(self, group_tokens: float) -> float:
        """Only the experts that some token picked are read."""
        if not group_tokens:
            return 0
        picks = group_tokens * self._moe.per_token / self._ep_size
        picked = self._picked_share(group_tokens)
        read = self._held * picked
        read = min(self._held, read + self._lead * sqrt(read * (1 - picked)))
        picks *= self._load(picks)
        weights = [Product(read * read_ns, token_ns) for read_ns, token_ns in self._products]
        return self._factor * (product_ns(weights, picks) + picks * self._copy_ns)

    def exchange_ns(self, wires: Interconnect, group_tokens: float, is_decode: bool) -> float:
        """Dispatch and combine."""
        moe, tokens = self._moe, group_tokens / self._ranks
        return self._count * wires.expert_exchange_ns(
            self._ranks, moe, tokens, self._sent_bytes, is_decode
        )

    def _picked_share(self, tokens: float) -> float:
        chance = self._moe.per_token / self._moe.routed
        if not self._variance or chance == 1 or tokens <= 1:
            return float(1 - (1 - chance) ** tokens)
        # Popularity follows a gamma distribution. The first token's picks are all different.
        draws = (1 - tokens) * log1p(-chance)
        return float(1 - (1 - chance) * (1 + draws * self._variance) ** (-1 / self._variance))

    def _load(self, mean_picks: float) -> float:
        """The busiest rank's over the mean: its experts are more popular, and it was unlucky."""
        spread = sqrt(self._variance / self._held + 1 / mean_picks)
        return min(1 + self._lead * spread, self._ep_size)


@lru_cache
def _expected_largest(count: int) -> float:
    """Of this many standard normal draws, by Blom's approximation."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))
