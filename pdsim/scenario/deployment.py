"""A scenario with every name looked up, every size worked out and every rule checked."""

from msgspec import Struct
from msgspec.structs import replace

from pdsim.core.keys import Role
from pdsim.core.life_cycle import LifeCycle
from pdsim.core.queues import PUSH
from pdsim.scenario.features import Feature
from pdsim.scenario.footprint import WHOLE, footprint_of
from pdsim.scenario.hardware import Hardware, engine_of
from pdsim.scenario.model import Model
from pdsim.scenario.page_space import PageSpace
from pdsim.scenario.schema import Scenario
from pdsim.scenario.topology import ROUTER, Layout, Place


class Capacity(Struct, frozen=True):
    """Per rank of one side."""

    pages: int
    max_running: int
    rows: int  # requests that may hold KV at once
    slots: int
    window_tokens: int = 0
    state_slots: int = 0
    beside_pages: PageSpace | None = None  # None: the rank has nothing but its pages of KV
    numbers_per_page: int = 1

    @property
    def space(self) -> PageSpace:
        return self.beside_pages or PageSpace.of_kv(self.pages)

    @property
    def page_numbers(self) -> int:
        """Of KV."""
        return self.pages * self.numbers_per_page

    def spread(self, numbers_per_page: int) -> "Capacity":
        space = self.beside_pages and self.beside_pages.spread(numbers_per_page)
        return replace(self, beside_pages=space, numbers_per_page=numbers_per_page)


class Deployment(Struct, frozen=True):
    scenario: Scenario
    model: Model
    hardware: Hardware
    places: tuple[Place, ...]
    layouts: dict[Role, Layout]
    capacities: dict[Role, Capacity]
    life_cycle: LifeCycle = PUSH  # an outside engine's adapter puts its own here
    notes: tuple[str, ...] = ()  # on how the model was read and its pools were sized
    features: frozenset[Feature] = frozenset()

    @property
    def step_tokens(self) -> int:
        """What a decode step computes for each request."""
        keys = self.scenario.speculative
        return keys.num_draft_tokens if keys else 1

    @property
    def window_tokens(self) -> int:
        """How far back a sliding window reaches, if it has a pool of its own."""
        return footprint_of(self.model, WHOLE).window_tokens if "window" in self.features else 0

    @property
    def mixes_batches(self) -> bool:
        """Whether a colocated rank decodes in the passes that prefill."""
        if (asked := self.scenario.prefill.enable_mixed_chunk) is not None:
            return asked
        engine = engine_of(self.scenario, self.hardware, self.model)
        return bool(engine and engine.mixes_batches)

    @property
    def decode_prefills(self) -> bool:
        """Whether a decode rank may compute prompts too."""
        return self.scenario.colocated or self.scenario.transfer.recomputes

    @property
    def has_room(self) -> bool:
        """Whether its pools have more page numbers than pages."""
        return self.capacities["decode"].numbers_per_page > 1

    def place(self, node: int) -> Place:
        return self.places[node - 1]

    def name(self, node: int) -> str:
        return "router" if node == ROUTER else self.places[node - 1].name

    def replica(self, role: Role, replica: int) -> tuple[Place, ...]:
        prefill, size = self.layouts["prefill"], self.layouts[role].world_size
        first = replica * size + (0 if role == "prefill" else prefill.replicas * prefill.world_size)
        return self.places[first : first + size]
