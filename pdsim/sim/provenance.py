"""What each token slot of a rank's pool really holds: whose token, which layers, which heads."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from pdsim.core.batch import Row
from pdsim.core.messages import HeadSlice
from pdsim.core.pages import Pages, added_to, page_count
from pdsim.judge.tokens import Misread, Writer
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim.sim.ranges import Ranges

Band = tuple[int, int]  # a pipeline stage's layers, and the first of the heads that move together
# Stream, position less slot, band, who put it there, and for a copy who had written its source.
Cell = tuple[int, int, Band, Writer, Writer | None]
Snapshot = list[tuple[int, int, list[tuple[int, int, Cell | None]]]]  # stage, head, cells

_GENERATED = 1 << 62
_STAGES_PER_LANE = 1 << 16


def offloaded(snapshot: Snapshot, tokens: int) -> Snapshot:
    """Its first positions. An earlier trip to the host is left out of who wrote them."""

    def direct(cell: Cell | None) -> Cell | None:
        return (*cell[:3], cell[4], None) if cell and cell[4] and cell[3].how == "restore" else cell

    return [
        (
            stage,
            head,
            [(at, min(end, tokens), direct(cell)) for at, end, cell in cells if at < tokens],
        )
        for stage, head, cells in snapshot
    ]


class Sequence(Struct, eq=False, gc=False):
    """A decoding request whose KV was found right, and that nothing has touched since.

    Its steps only advance `length`; the cells are filled in when somebody else comes to look.
    """

    row: Row
    pages: Pages
    capacity: int
    length: int
    written: int
    has_a_page_twice: bool = False


class Provenance:
    def __init__(
        self,
        deployment: Deployment,
        place: Place,
        now_ns: Callable[[], int],
        on_misread: Callable[[Misread], None],
        lane: int = 0,  # keeps apart the records of a rank's kinds of memory
        what: str = "KV",
    ) -> None:
        self._what = what
        self._node = place.node
        self.now_ns = now_ns
        self.on_misread = on_misread
        self._page_size = deployment.scenario.page_size
        ends = deployment.places[0], deployment.places[-1]
        self._band_heads = min(len(end.shard.kv_heads) for end in ends)
        self._first_head = place.shard.kv_heads.start
        is_decode = place.role == "decode"
        stages = range(ends[0].layout.pp_size) if is_decode else (place.pp_rank,)
        self._planes: dict[Band, Ranges[Cell]] = {
            (lane * _STAGES_PER_LANE + stage, head): Ranges()
            for stage in stages
            for head in place.shard.kv_heads[:: self._band_heads]
        }
        self._sequences: dict[int, Sequence] = {}
        self._watchers: Ranges[Sequence] = Ranges()

    # Forward passes

    def prefill(self, rows: list[Row]) -> None:
        for row in rows:
            if row.start:
                self._check(row, row.start, 0)
            self._check_room(row, row.start + row.count, 0)
            self._write(row, row.start, row.start + row.count)

    def decode(self, rows: list[Row], offset: int, steps: int) -> None:
        """Run `steps` steps, the first of them `offset` steps after the one in `rows`."""
        sequences = self._sequences
        for row in rows:
            sequence = sequences.get(row.rid)
            length = row.start + offset
            if sequence is None or sequence.pages is not row.pages or sequence.length != length:
                sequence = self._follow(row, length)
            sequence.length = length + steps + row.count - 1
            if sequence.length > sequence.capacity:
                self._check_room(row, sequence.length, length + steps - row.request.input_tokens)

    def verify(self, rows: list[Row], accepted: list[int]) -> None:
        """A speculative step needs room for all of its drafts, and keeps some."""
        for row, count in zip(rows, accepted, strict=True):
            self.decode([row], 0, 1)
            self._sequences[row.rid].length = row.start + count

    def check_prompt(self, row: Row) -> None:
        """At a sequence's end, for memory whose writers alert no reader."""

    def _first_read(self, position: int) -> int:
        return 0

    def _follow(self, row: Row, length: int) -> Sequence:
        if previous := self._sequences.get(row.rid):
            if previous.length == length and self._grows(previous, row):
                return previous
            self._settle(previous)
        sequence = Sequence(row, row.pages, page_count(row.pages) * self._page_size, length, length)
        self._claim(self._watched_pages(row), sequence)
        self._check(row, length, length - row.request.input_tokens + 1)
        self._sequences[row.rid] = sequence
        return sequence

    def _grows(self, sequence: Sequence, row: Row) -> bool:
        """If it only has more pages, its past need not be checked again at every one."""
        added = self._watched_pages(row) is row.pages and added_to(sequence.pages, row.pages)
        if not added:
            return False
        self._claim(added, sequence)
        if sequence.has_a_page_twice:
            return False
        sequence.row, sequence.pages = row, row.pages
        sequence.capacity += page_count(added) * self._page_size
        return True

    def _watched_pages(self, row: Row) -> Pages:
        return row.pages

    def _alert(self, pages: Pages) -> None:
        """Somebody else is about to use these pages."""
        size, sequences = self._page_size, self._sequences
        for first, count in pages if sequences else ():
            for watcher in self._watchers.values(first * size, (first + count) * size):
                if watcher and watcher.row.rid in sequences:
                    self._settle(watcher)

    def _claim(self, pages: Pages, sequence: Sequence) -> None:
        size = self._page_size
        for first, count in pages:
            for watcher in self._watchers.put(first * size, (first + count) * size, sequence):
                if watcher:
                    watcher.has_a_page_twice |= watcher is sequence
                    self._settle(watcher)

    def _settle(self, sequence: Sequence) -> None:
        if self._sequences.get(sequence.row.rid) is sequence:
            del self._sequences[sequence.row.rid]
            self._write(sequence.row, sequence.written, sequence.length)

    def _write(self, row: Row, start: int, end: int) -> None:
        writer = Writer("forward pass", row.rid, self._node, self.now_ns())
        for slot, slot_end, stream, shift in self._stretches(row, start, end):
            for band, plane in self._planes.items():
                plane.put(slot, slot_end, (stream, shift, band, writer, None))

    def _check(self, row: Row, end: int, token_index: int) -> None:
        for slot, slot_end, stream, shift in self._stretches(row, self._first_read(end), end):
            for band, plane in self._planes.items():
                for first, _, cell in plane.items(slot, slot_end):
                    if not cell or cell[0] != stream or cell[1] != shift or cell[2] != band:
                        self._report(row, token_index, first, first + shift, band, stream, cell)
                        return

    def _check_room(self, row: Row, end: int, token_index: int) -> None:
        capacity = page_count(row.pages) * self._page_size
        if end > capacity:
            found = "memory past its last page"
            self.on_misread(Misread(row.rid, token_index, self._node, capacity, -1, found, None))

    def _report(
        self,
        row: Row,
        token_index: int,
        slot: int,
        position: int,
        band: Band,
        stream: int,
        cell: Cell | None,
    ) -> None:
        if cell is None:
            found = f"{'memory' if self._what == 'KV' else self._what} that was never written"
        elif cell[0] != stream:
            found = f"{self._what} of other tokens"
        elif cell[2] != band:
            found = f"{self._what} of other heads or layers"
        else:
            found = f"{self._what} of another position"
        page, writers = slot // self._page_size, cell[3:] if cell else (None, None)
        self.on_misread(Misread(row.rid, token_index, self._node, position, page, found, *writers))

    def _stretches(
        self, row: Row, start: int, end: int, origin: int = 0
    ) -> Iterator[tuple[int, int, int, int]]:
        """`(slot, slot end, stream, shift)` for the positions that share a run and a stream.

        Position `origin` is in the first slot of the row's pages.
        """
        request = row.request
        spans = iter(request.adapted_spans() if request.adapter else request.spans)
        stream, span_end, run_end = 0, 0, origin
        for first, count in row.pages:
            shift = run_end - first * self._page_size
            run_end += count * self._page_size
            while start < end and start < run_end:
                while span_end <= start:
                    stream, span_end = next(spans, (-1 - row.rid, _GENERATED))
                stop = run_end if run_end < span_end else span_end
                if end < stop:
                    stop = end
                yield start - shift, stop - shift, stream, shift
                start = stop
            if start >= end:
                return

    # Copies

    def read(self, pages: Pages, heads: HeadSlice | None = None) -> Snapshot:
        """Cells by their offset among `pages`, for the given local heads or all of them."""
        self._alert(pages)
        size, snapshot = self._page_size, []
        for (stage, head), plane in self._planes.items():
            local = head - self._first_head
            if heads:
                if not heads.source <= local <= heads.source + heads.count - self._band_heads:
                    continue
                local += heads.target - heads.source
            cells: list[tuple[int, int, Cell | None]] = []
            offset = 0
            for first, count in pages:
                moved = first * size - offset
                for start, end, cell in plane.items(first * size, (first + count) * size):
                    cell = cell and (cell[0], cell[1] + moved, cell[2], cell[3], cell[4])
                    if cells and cells[-1][2] == cell:  # scattered here, but alike in the copy
                        cells[-1] = cells[-1][0], end - moved, cell
                    else:
                        cells.append((start - moved, end - moved, cell))
                offset += count * size
            snapshot.append((stage, local, cells))
        return snapshot

    def write(self, snapshot: Snapshot, pages: Pages, writer: Writer) -> None:
        self._alert(pages)
        size = self._page_size
        for stage, local, cells in snapshot:
            plane = self._planes.get((stage, self._first_head + local))
            if plane is None:
                continue
            runs = iter(pages)
            run_end = moved = 0
            for start, end, cell in cells:
                while start < end:
                    if start >= run_end:
                        first, count = next(runs, (0, 0))
                        if not count:
                            break
                        moved, run_end = first * size - run_end, run_end + count * size
                    stop = end if end < run_end else run_end
                    value = cell and (cell[0], cell[1] - moved, cell[2], writer, cell[3])
                    plane.put(start + moved, stop + moved, value)
                    start = stop
