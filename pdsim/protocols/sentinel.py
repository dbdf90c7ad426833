"""The bit pattern that means "not here yet", and the tests for it."""

import math

from pdsim.protocols.bits import Format
from pdsim.protocols.ops import PACKET_BYTES, WORD_BYTES
from pdsim.scenario.allreduce import AllReduceScenario


class Sentinel:
    def __init__(self, keys: AllReduceScenario) -> None:
        self._keys = keys
        self._data = Format(keys.dtype, keys.fast_math)
        words = Format("fp32", keys.fast_math)
        self._polled = self._data if keys.poll == "element" else words
        fills = {"word": words, "element": self._data, "half": Format("fp16")}
        self.fill = None if keys.fill == "none" else self._packet(fills[keys.fill])
        self.clear = self._packet(self._polled)

    def has_arrived(self, packet: bytes) -> bool:
        tested = packet[:WORD_BYTES] if self._keys.poll == "first-word" else packet
        return not any(map(self._looks_empty, self._polled.split(tested)))

    def sanitize(self, packet: bytes) -> bytes:
        """Gives the other sign to every zero that would pass for the sentinel."""
        if not self._keys.sanitize:
            return packet
        data = self._data
        empty = self._bits(data)
        return data.join(b ^ data.sign_bit if b == empty else b for b in data.split(packet))

    def _bits(self, unit: Format) -> int:
        return unit.sign_bit if self._keys.sentinel == "negative-zero" else 0

    def _packet(self, unit: Format) -> bytes:
        return unit.join([self._bits(unit)] * (PACKET_BYTES // unit.element_bytes))

    def _looks_empty(self, bits: int) -> bool:
        unit = self._polled
        if self._keys.compare == "bits":
            return bits == self._bits(unit)
        value, empty = unit.decode(bits), unit.decode(self._bits(unit))
        same_sign = math.copysign(1, value) == math.copysign(1, empty)
        return value == empty and (same_sign or self._keys.compare == "float")
