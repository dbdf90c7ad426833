"""All of a rank's memory, numbered as the pages of one space.

KV comes first, then the draft model's KV, sliding windows and states, and then the host tier with
its own draft KV. A state takes one page, whatever its size.
"""

from msgspec import Struct

from pdsim.core.pages import Pages, shifted


class Stretch(Struct, frozen=True):
    first: int
    count: int
    page_bytes: float  # on one rank

    @property
    def end(self) -> int:
        return self.first + self.count


class PageSpace(Struct, frozen=True):
    kv: Stretch
    draft: Stretch
    window: Stretch
    state: Stretch
    host: Stretch
    host_draft: Stretch

    @classmethod
    def of(cls, *sizes: tuple[int, float]) -> "PageSpace":
        """From the count and the page's bytes of each stretch, in order."""
        stretches, first = [], 0
        for count, page_bytes in sizes:
            stretches.append(Stretch(first, count, page_bytes))
            first += count
        return cls(*stretches)

    @classmethod
    def of_kv(cls, pages: int, page_bytes: float = 0) -> "PageSpace":
        return cls.of((pages, page_bytes), *[(0, 0)] * 5)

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
        return pages + shifted(pages, stretch.count)

    def size_bytes(self, pages: Pages) -> int:
        stretches = self.kv, self.draft, self.window, self.state, self.host, self.host_draft
        return round(
            sum(
                max(0, min(first + count, each.end) - max(first, each.first)) * each.page_bytes
                for first, count in pages
                for each in stretches
            )
        )
