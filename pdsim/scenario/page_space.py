"""All of a rank's memory, numbered as the pages of one space.

KV comes first, then the draft model's KV, sliding windows and states, and then the host tier with
its own draft KV. A state takes one page, whatever its size.
"""

from msgspec import Struct
from msgspec.structs import astuple

from pdsim.core.pages import Pages, shifted


class Stretch(Struct, frozen=True):
    first: int
    count: int
    page_bytes: float  # on one rank
    room: int  # how many page numbers it has, which in a simulation may be more than its pages

    @property
    def end(self) -> int:
        return self.first + self.room


class PageSpace(Struct, frozen=True):
    kv: Stretch
    draft: Stretch
    window: Stretch
    state: Stretch
    host: Stretch
    host_draft: Stretch

    @classmethod
    def of(cls, *sizes: tuple[int, float], numbers_per_page: int = 1) -> "PageSpace":
        """From the count and the page's bytes of each stretch, in order."""
        stretches, first = [], 0
        for count, page_bytes in sizes:
            stretches.append(Stretch(first, count, page_bytes, count * numbers_per_page))
            first = stretches[-1].end
        return cls(*stretches)

    @classmethod
    def of_kv(cls, pages: int, page_bytes: float = 0) -> "PageSpace":
        return cls.of((pages, page_bytes), *[(0, 0)] * 5)

    def spread(self, numbers_per_page: int) -> "PageSpace":
        sizes = [(each.count, each.page_bytes) for each in astuple(self)]
        return self.of(*sizes, numbers_per_page=numbers_per_page)

    @property
    def device_pages(self) -> int:
        return self.host.first

    @property
    def host_pages(self) -> int:
        return self.host_draft.end - self.host.first

    def with_draft(self, pages: Pages) -> Pages:
        """Pages of KV, on the device or the host, and then the draft's for the same tokens."""
        if not self.draft.count or not pages:
            return pages
        stretch = self.kv if pages[0][0] < self.kv.end else self.host
        return pages + shifted(pages, stretch.room)

    def size_bytes(self, pages: Pages) -> int:
        stretches = [(each.first, each.end, each.page_bytes) for each in astuple(self) if each.room]
        return round(
            sum(
                (min(first + count, end) - max(first, start)) * page_bytes
                for first, count in pages
                for start, end, page_bytes in stretches
                if first < end and start < first + count
            )
        )
