"""Packets of fp32, fp16 and bf16 as real bit patterns."""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b

from pdsim.protocols.ops import PACKET_BYTES, number
from pdsim.scenario.allreduce import Dtype, Inputs

_SMALLEST_NORMAL_FP32 = 2.0**-126


@dataclass(frozen=True)
class Format:
    dtype: Dtype
    flushes_subnormals: bool = False  # as fp32 arithmetic does under fast-math

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "fp32" else 2

    @property
    def sign_bit(self) -> int:
        return 1 << (8 * self.element_bytes - 1)

    def split(self, packet: bytes) -> list[int]:
        width = self.element_bytes
        return [number(packet[at : at + width]) for at in range(0, len(packet), width)]

    def join(self, elements: Iterable[int]) -> bytes:
        return b"".join(bits.to_bytes(self.element_bytes, "little") for bits in elements)

    def decode(self, bits: int) -> float:
        """The element as an operand of fp32 arithmetic."""
        if self.dtype == "fp16":
            value = float(struct.unpack("<e", bits.to_bytes(2, "little"))[0])
        else:
            widened = bits << 16 if self.dtype == "bf16" else bits
            value = float(struct.unpack("<f", widened.to_bytes(4, "little"))[0])
        if self.flushes_subnormals and abs(value) < _SMALLEST_NORMAL_FP32:
            return math.copysign(0.0, value)
        return value

    def encode(self, value: float) -> int:
        """Rounds to the nearest element, ties to even."""
        code = "<e" if self.dtype == "fp16" else "<f"
        try:
            bits = number(struct.pack(code, value))
        except OverflowError:
            bits = number(struct.pack(code, math.copysign(math.inf, value)))
        if self.dtype != "bf16":
            return bits
        return 0x7FFF if math.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16

    def add(self, packets: Iterable[bytes]) -> bytes:
        """Accumulates in fp32, in the order given."""
        single = Format("fp32", self.flushes_subnormals)
        sums = []
        for column in zip(*map(self.split, packets), strict=True):
            total = 0.0
            for bits in column:
                total = single.decode(single.encode(total + self.decode(bits)))
            sums.append(self.encode(total))
        return self.join(sums)

    def first_difference(self, got: bytes, expected: bytes) -> str | None:
        """Zeros of either sign are equal, since sanitising may change the sign."""
        for index, (a, b) in enumerate(zip(self.split(got), self.split(expected), strict=True)):
            if a != b and (a | b) != self.sign_bit:
                return f"element {index} is {self.decode(a):g}, not {self.decode(b):g}"
        return None

    def input_packet(self, inputs: Inputs, rank: int, call: int, packet: int) -> bytes:
        """Hashed rather than counted, so that two misplaced packets cannot cancel in a sum."""
        count = PACKET_BYTES // self.element_bytes
        noise = blake2b(f"{rank} {call} {packet}".encode(), digest_size=count).digest()
        elements = [self.encode(1 + byte % 255) for byte in noise]
        if inputs == "positive-zeros":
            elements[:2] = 0, 0
        elif inputs == "signed-zeros":
            elements[:3] = 0, self.sign_bit, self.sign_bit
        elif inputs == "subnormals":
            elements[:2] = 1 + noise[0] % 127, self.sign_bit + 1 + noise[1] % 127
        elif inputs == "mixed":
            turn = packet + 5 * call + 7 * rank
            awkward = self._awkward_words()
            chosen = awkward[turn // 4 % len(awkward)]
            elements[turn % 4 * len(chosen) : (turn % 4 + 1) * len(chosen)] = chosen
        return self.join(elements)

    def _awkward_words(self) -> list[tuple[int, ...]]:
        """Words that may pass for a sentinel. Over 16 packets, each is in each place."""
        sign = self.sign_bit
        if self.dtype == "fp32":
            return [(sign,), (0,), (sign + 1,)]
        return [(0, sign), (sign, sign), (0, 0), (1, sign + 1)]
