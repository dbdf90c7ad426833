"""Small choices, made by a seeded stream or by Hypothesis. The first option is the plainest."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Draws:
    def __init__(self, below: Callable[[int], int]) -> None:
        self.below = below

    def pick(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def between(self, least: int, most: int) -> int:
        return least + self.below(max(1, most - least + 1))

    def one_in(self, odds: int) -> bool:
        return self.below(odds) == odds - 1
