"""How many tokens a speculative step yields. Every backend draws the same."""

from bisect import bisect
from itertools import accumulate

from pdsim.core.request import Request
from pdsim.scenario.feature_keys import Speculative

_MASK = (1 << 64) - 1


class Acceptance:
    """Each draft is right with one probability, and a step keeps those up to the first wrong."""

    def __init__(self, keys: Speculative, seed: int) -> None:
        self._seed = seed
        low, high, drafts = 0.0, 1.0, range(keys.num_draft_tokens)
        for _ in range(40):
            share = (low + high) / 2
            is_too_high = sum(share**draft for draft in drafts) > keys.mean_accepted
            low, high = (low, share) if is_too_high else (share, high)
        self._bounds = list(accumulate(share**draft * (1 - share) for draft in drafts[:-1]))

    def tokens(self, request: Request, rid: int, position: int) -> int:
        """For the step whose first input stands at `position`. None follows a sequence's end."""
        mixed = (
            (self._seed + 1) * 0x9E3779B97F4A7C15 + rid * 0xD1B54A32D192ED03 + position
        ) & _MASK
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            mixed = (mixed ^ mixed >> 31) * factor & _MASK
        left = request.input_tokens + request.output_tokens - 1 - position
        return max(1, min(left, 1 + bisect(self._bounds, mixed / _MASK)))
