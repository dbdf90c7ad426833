"""A protocol is memory and actors. `run`, `fuzz` and `check` all execute the same one."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pdsim.core.errors import InputError
from pdsim.protocols.ops import PACKET_BYTES, WORD_BYTES, Address, Counter, Program, Region
from pdsim.scenario.protocol_keys import ProtocolScenario

# Far above any protocol that can be checked, and low enough to refuse a typo at once.
MEMORY_LIMIT_BYTES = 16 * 2**20

Scenario = TypeVar("Scenario", bound=ProtocolScenario)
Actors = dict[str, Callable[[], Program]]


class Protocol(Generic[Scenario]):
    """Subclass this: allocate memory in `setup`, and name each actor's program in `actors`.

    A program must be deterministic, and may learn of other actors only through what it yields.
    """

    checks_alignment = True  # as a GPU does

    def __init__(self, keys: Scenario) -> None:
        self.keys = keys
        self.regions: list[Region] = []
        self.size_bytes = 0

    def setup(self) -> None:
        """Allocates regions and counters, and refuses impossible keys."""

    def actors(self) -> Actors:
        """Names that begin with the same two words ("rank 0 host") share a column in reports."""
        raise InputError(f"{type(self).__name__} has no actors; define its `actors` method")

    def bounds(self) -> str:
        """The size of the problem, for the checker's statement of what it covered."""
        return type(self).__name__

    def region(
        self,
        name: str,
        size_bytes: int,
        pattern: bytes = b"\0",
        *,
        rank: int | None = None,
        private_to: str | None = None,
    ) -> Region:
        region = Region(name, size_bytes, self.size_bytes, pattern, rank, private_to)
        self.regions.append(region)
        self.size_bytes += -(-size_bytes // PACKET_BYTES) * PACKET_BYTES
        if self.size_bytes > MEMORY_LIMIT_BYTES:
            raise InputError(
                f"the protocol needs more than {MEMORY_LIMIT_BYTES >> 20} MiB of modelled memory; "
                "use fewer ranks or packets"
            )
        return region

    def counter(self, name: str) -> Counter:
        return Counter(self.region(name, WORD_BYTES).at())


class Model:
    """A protocol, set up. Memory is cut into cells, the units that land whole."""

    def __init__(self, protocol: Protocol[Scenario]) -> None:
        protocol.setup()
        actors = protocol.actors()
        self.keys: ProtocolScenario = protocol.keys
        self.protocol: Protocol[Any] = protocol
        self.names = list(actors)
        self.programs = list(actors.values())
        self.bounds = protocol.bounds()
        self.cell_bytes = WORD_BYTES if self.keys.tearing == "word" else PACKET_BYTES
        self._regions = protocol.regions
        memory = bytearray(protocol.size_bytes)
        for region in self._regions:
            memory[region.start : region.start + region.size_bytes] = region.filled(region.pattern)
        self.initial_memory = bytes(memory)

    def locate(self, cell: int) -> Address:
        flat = cell * self.cell_bytes
        region = self._regions[bisect_right(self._regions, flat, key=lambda r: r.start) - 1]
        return region.at(flat - region.start)
