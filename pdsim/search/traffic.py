"""The requests of a plan. Requests drawn one by one seldom add up to any pressure, so a plan
draws one shape for all.

Lengths are counted in units, which a plan ties to its page size. So a shape that fills a pool or
cuts a prompt into chunks at one page size does so at any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pdsim.core.pages import round_up
from pdsim.scenario.fuzz_keys import FuzzKeys
from pdsim.scenario.workload_schema import Scripted
from pdsim.search.draws import Draws

_MOST_OVERRUN_UNITS = 16


@dataclass(frozen=True)
class Shape:
    counts: tuple[int, ...]
    arrivals_s: tuple[float, ...]
    input_units: Sequence[int]
    output_units: range
    reserve_units: tuple[int, ...] = (0, 0, 0, 1, 2, 4, 8, 16)
    chunk_pages: tuple[int, ...] = (8192, 8192, 1, 2, 3, 5, 8)
    max_running: tuple[int | None, ...] = (None, None, None, 1, 2)
    outgrows_admission: bool = False  # all are admitted at once, and then overrun their reserve
    is_in_turn: bool = False  # each arrival time is a gap from the one before


MIXED = Shape(
    (1, 2, 2, 2, 3, 3, 4), (0, 0, 0, 0.01, 0.05, 0.07, 0.11, 0.2, 0.4), range(1, 15), range(1, 10)
)
BURST = Shape((2, 3, 3, 4), (0,), range(1, 15), range(1, 6))  # fills queues
GROWING = Shape(
    (2, 3, 3, 3, 4),
    (0,),
    (1, 1, 1, 2, 3),
    range(2, 8),
    reserve_units=(0, 0, 1, 2, 3, 4, 4, 6),
    max_running=(None,) * 14 + (1, 2),
    outgrows_admission=True,
)
# Requests of different ages wait together behind a prompt's chunks.
STAGGERED = Shape(
    (3, 3, 4), (0, 0.005, 0.015, 0.025, 0.07), range(2, 13), range(1, 3), chunk_pages=(1, 2, 3)
)
# One after another through very few slots, so that each finds what another has left behind.
IN_TURN = Shape(
    (3, 3, 4), (0.25, 0.25, 0.1), range(1, 7), range(1, 4), max_running=(1,), is_in_turn=True
)
# Long enough for anything that should have stopped it to be seen not to.
LONG_ANSWERS = Shape((1, 1, 2), (0, 0, 0.07), range(1, 9), range(24, 48))
SHAPES = (
    MIXED,
    MIXED,
    MIXED,
    MIXED,
    BURST,
    GROWING,
    GROWING,
    GROWING,
    STAGGERED,
    STAGGERED,
    IN_TURN,
    LONG_ANSWERS,
)


@dataclass(frozen=True)
class Units:
    """Tokens in one unit of a prompt, and of an answer or a reserve."""

    page_size: int
    input_tokens: int
    output_tokens: int

    @classmethod
    def draw(cls, draws: Draws, page_size: int, shape: Shape) -> "Units":
        part = max(1, page_size // draws.pick((1, 1, 4)))
        if shape.outgrows_admission and not draws.one_in(4):
            return cls(page_size, part, part)
        # Long answers are slow to run. Short ones cross a page if the prompt ends near one.
        return cls(page_size, draws.pick((page_size, part)), 1)

    def prompt(self, draws: Draws, units: int) -> int:
        """Often on the edge of a page, or a token or two from it."""
        tokens = units * self.input_tokens
        if self.input_tokens == 1:
            return tokens
        offsets = (0, 0, -1, -1, -2, -3, 1, -draws.below(self.input_tokens))
        return max(1, tokens + draws.pick(offsets))


def draw_script(
    draws: Draws, shape: Shape, units: Units, keys: FuzzKeys, reserved_tokens: int
) -> tuple[Scripted, ...]:
    count = keys.max_requests if draws.one_in(12) else draws.pick(shape.counts)
    overrun = min(2 * reserved_tokens, _MOST_OVERRUN_UNITS * units.output_tokens)
    script, at_s = [], 0.0
    for index in range(min(count, keys.max_requests)):
        gap_s = draws.pick(shape.arrivals_s)
        at_s = round(at_s + gap_s * bool(index), 3) if shape.is_in_turn else gap_s
        input_tokens = units.prompt(draws, draws.pick(shape.input_units))
        output_tokens = draws.pick(shape.output_units) * units.output_tokens
        output_tokens += overrun * shape.outgrows_admission
        shared = (0, 0, 0, round_up(input_tokens // 2, units.page_size), input_tokens)
        request = Scripted(at_s, input_tokens, output_tokens)
        script.append(_with_quirks(draws, request, min(input_tokens, draws.pick(shared)), keys))
    return tuple(script)


def draw_own_script(draws: Draws, own: Sequence[Scripted], keys: FuzzKeys) -> tuple[Scripted, ...]:
    """Requests of the scenario's own sizes. Most answers are cut short, for speed."""
    script = []
    for _ in range(min(draws.pick((1, 2, 2, 3)), keys.max_requests)):
        like = draws.pick(own)
        output_tokens = min(like.output_tokens, draws.pick((1024, 2, 4, 8)))
        request = Scripted(draws.pick(MIXED.arrivals_s), like.input_tokens, output_tokens)
        script.append(
            _with_quirks(draws, request, draws.pick((0, 0, like.input_tokens // 2)), keys)
        )
    return tuple(script)


def _with_quirks(draws: Draws, request: Scripted, prefix_tokens: int, keys: FuzzKeys) -> Scripted:
    tokens = request.output_tokens
    return replace(
        request,
        max_new_tokens=draws.pick((None,) * 5 + (tokens + 4, 1 + tokens // 2)),
        prefix_tokens=prefix_tokens,
        samples=keys.max_samples if draws.one_in(12) else 1,
        reject_first_token=draws.one_in(24) and keys.reject_first_token,
    )
