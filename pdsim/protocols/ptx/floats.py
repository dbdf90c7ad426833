"""PTX's floating-point instructions, on bit patterns and with the card's rounding."""

import math
import operator
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

Function = Callable[..., int]


@dataclass(frozen=True)
class Float:
    bits: int
    fraction_bits: int
    least_exponent: int  # of a normal number
    code: str  # for struct; bf16 is the upper half of an f32

    def decode(self, bits: int, flush: bool = False) -> float:
        size = struct.calcsize(self.code)
        raw = (bits & (1 << self.bits) - 1) << 8 * size - self.bits
        value: float = struct.unpack(self.code, raw.to_bytes(size, "little"))[0]
        return self._flushed(value) if flush else value

    def encode(self, value: float, flush: bool = False) -> int:
        """Rounds to the nearest, ties to even."""
        if math.isnan(value):
            return (1 << self.bits - 1) - 1
        if math.isfinite(value):
            exponent = max(math.frexp(value)[1] - 1, self.least_exponent) - self.fraction_bits
            units = round(math.ldexp(value, -exponent))
            value = math.copysign(math.ldexp(units, exponent), value)
            if abs(value) >= 2.0 ** (2 - self.least_exponent):
                value = math.copysign(math.inf, value)
        packed = struct.pack(self.code, self._flushed(value) if flush else value)
        return int.from_bytes(packed, "little") >> 8 * len(packed) - self.bits

    def _flushed(self, value: float) -> float:
        return math.copysign(0.0, value) if abs(value) < 2.0**self.least_exponent else value


FLOATS = {
    "f32": Float(32, 23, -126, "<f"),
    "f16": Float(16, 10, -14, "<e"),
    "bf16": Float(16, 7, -126, "<f"),
}


def _fused(a: float, b: float, c: float) -> float:
    """The product is exact in a double. An inexact sum is made odd, so that it rounds only once."""
    total = a * b + c
    if math.isfinite(total) and (error := math.fsum((a * b, c, -total))):
        is_even = not struct.unpack("<Q", struct.pack("<d", total))[0] & 1
        return math.nextafter(total, math.copysign(math.inf, error)) if is_even else total
    return total


def _extreme(pick: Callable[..., float], a: float, b: float) -> float:
    numbers = [each for each in (a, b) if not math.isnan(each)] or [a]
    return pick(numbers, key=lambda value: (value, math.copysign(1, value)))


_OPERATIONS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "fma": _fused,
    "neg": operator.neg,
    "abs": abs,
    "min": partial(_extreme, min),
    "max": partial(_extreme, max),
}


def float_operation(name: str, modifiers: set[str], type_name: str) -> Function | None:
    """None for whatever rounds in another way, or is approximate."""
    unit, operation = FLOATS.get(type_name.removesuffix("x2")), _OPERATIONS.get(name)
    if not unit or not operation or modifiers - {"rn", "ftz"}:
        return None
    flush = "ftz" in modifiers

    def scalar(*operands: int) -> int:
        return unit.encode(operation(*[unit.decode(each, flush) for each in operands]), flush)

    def pair(*operands: int) -> int:
        return scalar(*operands) | scalar(*[each >> 16 for each in operands]) << 16

    return pair if type_name.endswith("x2") else scalar


def float_comparison(test: str, flush: bool, type_name: str) -> Function | None:
    unit, relation = FLOATS.get(type_name), test.removesuffix("u")
    if not unit or relation not in ("eq", "ne", "lt", "le", "gt", "ge", "num", "nan"):
        return None

    def compare(a: int, b: int) -> int:
        x, y = unit.decode(a, flush), unit.decode(b, flush)
        if math.isnan(x) or math.isnan(y):
            return test == "nan" or test != relation
        return test == "num" or (test != "nan" and getattr(operator, relation)(x, y))

    return compare
