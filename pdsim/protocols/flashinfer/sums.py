"""The inputs of real kernels, and which sums are right."""

from collections.abc import Iterator
from functools import cache, partial

from pdsim.protocols.bits import Format
from pdsim.scenario.allreduce import AllReduceScenario


class Sums:
    def __init__(self, keys: AllReduceScenario) -> None:
        self._keys = keys
        self._format = Format(keys.dtype)
        self._packet = cache(partial(self._format.input_packet, keys.inputs))
        self.error = cache(self._error)

    def input(self, rank: int, call: int, packets: int) -> bytes:
        return b"".join(self._packet(rank, call, packet) for packet in range(packets))

    def _error(self, call: int, packet: int, total: bytes) -> str | None:
        errors = []
        for right in self._right_sums(
            [self._packet(r, call, packet) for r in range(self._keys.ranks)]
        ):
            errors.append(self._format.first_difference(total, right))
            if errors[-1] is None:
                return None
        return f"call {call}: wrong sum in packet {packet}: {errors[0]}"

    def _right_sums(self, copies: list[bytes]) -> Iterator[bytes]:
        """Ranks are added in order, in fp32 or the element's type, flushing subnormals or not."""
        for flushes in True, False:
            unit = Format(self._keys.dtype, flushes)
            yield unit.add(copies)
            total = copies[0]
            for copy in copies[1:]:
                total = unit.add((total, copy))
            yield total
