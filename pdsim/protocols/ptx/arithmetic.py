"""What each PTX instruction that touches only registers computes.

A register holds its bits as a number that is not negative. It may be wider than the instruction's
type, so operands are cut to size here, and the caller cuts a result to its register.
"""

import math
import operator
import re
from collections.abc import Callable
from functools import cache

from pdsim.protocols.ptx.floats import FLOATS, Function, float_comparison, float_operation

_INTEGER = re.compile(r"[bsu](8|16|32|64)|pred")
_UNSIGNED_TESTS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_TO_INTEGER: dict[str, Callable[[float], int]] = {
    "rzi": math.trunc,
    "rni": round,
    "rmi": math.floor,
    "rpi": math.ceil,
}


def type_bits(type_name: str) -> int | None:
    found = re.fullmatch(r"(?:[bsuf]|bf)(8|16|32|64|128)(x2)?", type_name)
    return int(found[1]) * (2 if found[2] else 1) if found else {"pred": 1}.get(type_name)


@cache
def reader(type_name: str) -> Callable[[int], int]:
    """From a register's bits to the integer that they mean."""
    bits = type_bits(type_name) or 0
    mask, sign = (1 << bits) - 1, (1 << bits) >> 1
    return (lambda x: (x & mask ^ sign) - sign) if type_name[0] == "s" else mask.__and__


@cache
def operation(opcode: str) -> Function | None:
    """None if any part of the opcode is not understood."""
    name, *suffixes = opcode.split(".")
    if not suffixes:
        return None
    if name == "cvt":
        return _conversion(set(suffixes[:-2]), *suffixes[-2:]) if len(suffixes) > 1 else None
    *modifiers, type_name = suffixes
    if name == "setp":
        return _comparison(modifiers, type_name)
    if name in ("mov", "selp") and not modifiers and type_bits(type_name):
        return (lambda a: a) if name == "mov" else lambda a, b, chosen: a if chosen else b
    if _INTEGER.fullmatch(type_name):
        return _integer_operations(type_name).get(".".join((name, *modifiers)))
    return float_operation(name, set(modifiers), type_name)


@cache
def _integer_operations(type_name: str) -> dict[str, Function]:
    value, bits = reader(type_name), type_bits(type_name) or 0
    raw = ((1 << bits) - 1).__and__

    def quotient(a: int, b: int) -> int:
        x, y = value(a), value(b)
        return (abs(x) // abs(y) if (x < 0) == (y < 0) else -(abs(x) // abs(y))) if y else -1

    def extract(a: int, start: int, length: int) -> int:
        field = value(a) >> (start & 255) & (1 << (length & 255)) - 1
        sign = (1 << (length & 255)) >> 1 if type_name[0] == "s" else 0
        return (field ^ sign) - sign

    def insert(a: int, b: int, start: int, length: int) -> int:
        mask = (1 << (length & 255)) - 1 << (start & 255)
        return b & ~mask | a << (start & 255) & mask

    def permute(a: int, b: int, selectors: int) -> int:
        source = (raw(b) << 32 | raw(a)).to_bytes(8, "little")
        picks = [selectors >> shift & 15 for shift in (0, 4, 8, 12)]
        picked = [(source[p & 7] >> 7) * 255 if p & 8 else source[p] for p in picks]
        return int.from_bytes(bytes(picked), "little")

    def truth_table(a: int, b: int, c: int, table: int) -> int:
        rows = (row for row in range(8) if table >> row & 1)
        return sum(
            raw((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c)) for r in rows
        )

    return _LOGIC | {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda a, b: value(a) * value(b) >> bits,
        "mul.wide": lambda a, b: value(a) * value(b),
        "mad.lo": lambda a, b, c: a * b + c,
        "mad.hi": lambda a, b, c: (value(a) * value(b) >> bits) + c,
        "mad.wide": lambda a, b, c: value(a) * value(b) + c,
        "div": quotient,
        "rem": lambda a, b: value(a) - quotient(a, b) * value(b) if value(b) else -1,
        "neg": operator.neg,
        "abs": lambda a: abs(value(a)),
        "min": lambda a, b: min(value(a), value(b)),
        "max": lambda a, b: max(value(a), value(b)),
        "not": operator.invert,
        "cnot": lambda a: not raw(a),
        "shl": lambda a, b: a << min(b & 0xFFFFFFFF, bits),
        "shr": lambda a, b: value(a) >> min(b & 0xFFFFFFFF, bits),
        "shf.l.wrap": lambda a, b, c: (raw(b) << 32 | raw(a)) << (c & 31) >> 32,
        "shf.r.wrap": lambda a, b, c: (raw(b) << 32 | raw(a)) >> (c & 31),
        "popc": lambda a: raw(a).bit_count(),
        "clz": lambda a: bits - raw(a).bit_length(),
        "brev": lambda a: int(f"{raw(a):0{bits}b}"[::-1], 2),
        "bfe": extract,
        "bfi": insert,
        "prmt": permute,
        "lop3": truth_table,
    }


def _comparison(modifiers: list[str], type_name: str) -> Function | None:
    test, *rest = modifiers or [""]
    logic = [each for each in rest if each != "ftz"]
    test = _UNSIGNED_TESTS.get(test, test)
    compare = float_comparison(test, "ftz" in rest, type_name)
    if _INTEGER.fullmatch(type_name) and test in ("eq", "ne", "lt", "le", "gt", "ge"):
        value, relation = reader(type_name), getattr(operator, test)

        def compare(a: int, b: int) -> int:
            return int(relation(value(a), value(b)))

    if compare is None or not logic:
        return compare
    combine = _LOGIC.get(".".join(logic))
    return (lambda a, b, c: combine(compare(a, b), c)) if combine else None


def _conversion(modifiers: set[str], to: str, source: str) -> Function | None:
    flush, rounding = "ftz" in modifiers, ".".join(modifiers - {"ftz"})
    wanted, given = FLOATS.get(to.removesuffix("x2")), FLOATS.get(source)
    if _INTEGER.fullmatch(to) and _INTEGER.fullmatch(source) and not modifiers:
        cut, value = reader(to), reader(source)
        return lambda a: cut(value(a))
    if wanted and given and rounding in ("", "rn"):

        def convert(a: int) -> int:  # only an f32 is ever flushed
            return wanted.encode(given.decode(a, flush and source == "f32"), flush and to == "f32")

        return (lambda a, b: convert(a) << 16 | convert(b)) if to.endswith("x2") else convert
    if to in FLOATS and re.fullmatch(r"[su](8|16|32)", source) and rounding == "rn":
        return lambda a: FLOATS[to].encode(reader(source)(a))
    if given and re.fullmatch(r"[su](8|16|32)", to) and rounding in _TO_INTEGER:
        least = -(1 << int(to[1:]) - 1) if to[0] == "s" else 0
        most = least + (1 << int(to[1:])) - 1

        def saturate(a: int) -> int:
            number = given.decode(a, flush)
            return 0 if math.isnan(number) else _TO_INTEGER[rounding](min(max(number, least), most))

        return saturate
    return None
