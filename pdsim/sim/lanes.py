"""The record of a rank's memory where it keeps more than KV: draft KV, windows and states.

Each kind is a lane with a record of its own. A copy passes through all of them.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache

from pdsim.core.batch import Row
from pdsim.core.messages import HeadSlice
from pdsim.core.pages import Pages, page_count, pages_for, shifted
from pdsim.judge.tokens import Misread, Writer
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim.sim.provenance import Provenance, Snapshot

# A lane follows a sequence for as long as its pages are the very same object.
_shifted = lru_cache(maxsize=8192)(shifted)


class OwnLane(Provenance):
    """For memory that no two requests share."""

    def prefill(self, rows: list[Row]) -> None:
        for row in rows:
            self._alert(row.pages)
        super().prefill(rows)


class WindowLane(OwnLane):
    """A row's pages are its ring."""

    window_tokens = 0

    def _first_read(self, position: int) -> int:
        return max(0, position + 1 - self.window_tokens)

    def _stretches(
        self, row: Row, start: int, end: int, origin: int = 0
    ) -> Iterator[tuple[int, int, int, int]]:
        if size := page_count(row.pages) * self._page_size:
            start = max(start, end - size)
            for lap in range(start - start % size, end, size):
                yield from super()._stretches(row, max(start, lap), min(end, lap + size), lap)

    def _check_room(self, row: Row, end: int, token_index: int) -> None:
        first_page = self._first_read(end - row.count) // self._page_size
        if pages_for(end, self._page_size) - first_page > page_count(row.pages):
            found = "a window that its own pass overwrote"
            self.on_misread(Misread(row.rid, token_index, self._node, end - 1, -1, found, None))


class StateLane(OwnLane):
    """A state is recorded as the last position that went into it."""

    def _stretches(
        self, row: Row, start: int, end: int, origin: int = 0
    ) -> Iterator[tuple[int, int, int, int]]:
        if start < end:
            yield from super()._stretches(row, end - 1, end, end - 1)

    def _check_room(self, row: Row, end: int, token_index: int) -> None:
        if not row.pages:
            super()._check_room(row, end, token_index)


class Lanes:
    def __init__(
        self,
        kv_kind: type[Provenance],
        deployment: Deployment,
        place: Place,
        now_ns: Callable[[], int],
        on_misread: Callable[[Misread], None],
    ) -> None:
        self.on_misread, self.now_ns = on_misread, now_ns
        self._lanes: list[tuple[Provenance, Callable[[Row], Pages]]] = []
        space = deployment.capacities[place.role].space

        def add(kind: type[Provenance], what: str, pages_of: Callable[[Row], Pages]) -> Provenance:
            lane = kind(deployment, place, now_ns, on_misread, len(self._lanes), what)
            self._lanes.append((lane, pages_of))
            return lane

        add(kv_kind, "KV", lambda row: row.pages)
        if space.draft.count:
            add(kv_kind, "draft KV", lambda row: _shifted(row.pages, space.draft.first))
        if space.window.count:
            lane = add(WindowLane, "window KV", lambda row: row.extras.window if row.extras else ())
            assert isinstance(lane, WindowLane)
            lane.window_tokens = deployment.window_tokens
        if space.state.count:
            add(StateLane, "a state", lambda row: row.extras.state if row.extras else ())

    def prefill(self, rows: list[Row]) -> None:
        for lane, own in self._by_lane(rows):
            lane.prefill(own)

    def decode(self, rows: list[Row], offset: int, steps: int) -> None:
        for lane, own in self._by_lane(rows):
            lane.decode(own, offset, steps)

    def verify(self, rows: list[Row], accepted: list[int]) -> None:
        for lane, own in self._by_lane(rows):
            lane.verify(own, accepted)

    def check_prompt(self, row: Row) -> None:
        for lane, [own] in self._by_lane([row]):
            lane.check_prompt(own)

    def read(self, pages: Pages, heads: HeadSlice | None = None) -> Snapshot:
        return [plane for lane, _ in self._lanes for plane in lane.read(pages, heads)]

    def write(self, snapshot: Snapshot, pages: Pages, writer: Writer) -> None:
        for lane, _ in self._lanes:
            lane.write(snapshot, pages, writer)

    def _by_lane(self, rows: list[Row]) -> Iterator[tuple[Provenance, list[Row]]]:
        yield self._lanes[0][0], rows
        for lane, pages_of in self._lanes[1:]:
            yield lane, [Row(r.rid, r.request, pages_of(r), r.start, r.count) for r in rows]
