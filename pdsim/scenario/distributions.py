"""The distributions that a length or a pause may be drawn from."""

import math
from random import Random
from typing import Annotated

from msgspec import Meta

from pdsim.core.keys import Keys, NonNegative, Positive, Rate


class Bounded(Keys, tag_field="distribution", kw_only=True):
    """A draw outside the bounds is moved to the nearer one."""

    min: NonNegative = 0
    max: NonNegative = 1e12

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError(f"min {self.min:g} is above max {self.max:g}; swap them")

    def _clip(self, value: float) -> float:
        return min(max(value, self.min), self.max)


class Uniform(Bounded, tag="uniform", kw_only=True):
    max: NonNegative

    def draw(self, random: Random) -> float:
        return random.uniform(self.min, self.max)


class Normal(Bounded, tag="normal", kw_only=True):
    mean: NonNegative
    std: NonNegative

    def draw(self, random: Random) -> float:
        return self._clip(random.normalvariate(self.mean, self.std))


class LogNormal(Bounded, tag="lognormal", kw_only=True):
    """`mean` and `std` are those of the values, not of their logarithms."""

    mean: Rate
    std: NonNegative

    def draw(self, random: Random) -> float:
        variance = math.log1p((self.std / self.mean) ** 2)
        return self._clip(self.mean * random.lognormvariate(-variance / 2, math.sqrt(variance)))


class Exponential(Bounded, tag="exponential", kw_only=True):
    mean: Positive

    def draw(self, random: Random) -> float:
        return self._clip(self.mean * random.expovariate(1))


class Choice(Keys, tag_field="distribution", tag="choice"):
    values: Annotated[tuple[NonNegative, ...], Meta(min_length=1)]
    weights: tuple[Positive, ...] | None = None

    def __post_init__(self) -> None:
        if self.weights is not None and len(self.weights) != len(self.values):
            raise ValueError(f"{len(self.values)} values need as many weights")

    def draw(self, random: Random) -> float:
        return random.choices(self.values, self.weights)[0]


Distribution = Uniform | Normal | LogNormal | Exponential | Choice


def draw_count(count: int | Distribution, random: Random) -> int:
    """A whole number, at least 1."""
    if isinstance(count, int):
        return count
    if isinstance(count, Uniform):  # rounding would halve the chance of each end
        return max(1, random.randint(round(count.min), round(count.max)))
    return max(1, round(count.draw(random)))


def draw_seconds(seconds: float | Distribution, random: Random) -> float:
    return seconds if isinstance(seconds, int | float) else seconds.draw(random)
