"""What a request keeps beside its prompt's pages, as the two ends of a transfer tell each other.

All of a rank's memory is numbered as pages of one space, so one write or read moves any of it.
"""

from msgspec import Struct

from pdsim.core.pages import Pages, cut, page_count, shifted


class Placement(Struct, frozen=True, array_like=True, gc=False):
    held_pages: int = 0  # leading pages that this end has cached, and that need not travel
    draft_offset: int = 0  # from a page to the draft model's KV of the same tokens
    tail: Pages = ()  # the sliding window at the prompt's end, and then the state


def travelling(
    source: Pages,
    at_source: Placement | None,
    target: Pages,
    at_target: Placement | None,
    first_page: int,
    is_last: bool,
) -> tuple[Pages, Pages]:
    """All that moves, given both ends' pages for the part of a prompt from `first_page` on."""
    skipped = max(0, at_target.held_pages - first_page) if at_target else 0

    def at_one_end(pages: Pages, placement: Placement) -> Pages:
        pages = cut(pages, skipped, page_count(pages))
        if placement.draft_offset:
            pages += shifted(pages, placement.draft_offset)
        return pages + placement.tail if is_last else pages

    plain = Placement()
    return at_one_end(source, at_source or plain), at_one_end(target, at_target or plain)
