"""Page lists, kept as runs so that their cost does not follow the number of tokens."""

from collections.abc import Iterator

Pages = tuple[tuple[int, int], ...]  # (first page, count) for each run, in token order


def page_count(pages: Pages) -> int:
    return pages[0][1] if len(pages) == 1 else sum([count for _, count in pages])


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def round_up(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size) * page_size


def cut(pages: Pages, start: int, end: int) -> Pages:
    """What `pages[start:end]` would be on the flat list."""
    if start >= end:
        return ()
    runs = []
    for first, count in pages:
        if start < count:
            if end <= count:
                runs.append((first + start, end - start))
                break
            runs.append((first + start, count - start))
            start = 0
        else:
            start -= count
        end -= count
    return tuple(runs)


def join(head: Pages, tail: Pages) -> Pages:
    if head and tail and head[-1][0] + head[-1][1] == tail[0][0]:
        return (*head[:-1], (head[-1][0], head[-1][1] + tail[0][1]), *tail[1:])
    return head + tail


def added_to(head: Pages, whole: Pages) -> Pages:
    """The tail whose `join` to `head` gives `whole`, or none if there is no such."""
    last = len(head) - 1
    if not 0 <= last < len(whole) or whole[:last] != head[:last]:
        return ()
    (first, count), (start, longer) = head[last], whole[last]
    if start != first or longer < count:
        return ()
    return ((first + count, longer - count),) * (longer > count) + whole[last + 1 :]


def shifted(pages: Pages, offset: int) -> Pages:
    return tuple([(first + offset, count) for first, count in pages])


def flatten(pages: Pages) -> list[int]:
    return [page for first, count in pages for page in range(first, first + count)]


def pair_runs(source: Pages, target: Pages) -> Iterator[tuple[int, int, int]]:
    """`(source page, target page, count)` for each stretch that is contiguous on both sides."""
    targets = iter(target)
    to, room = 0, 0
    for first, count in source:
        while count:
            if not room:
                to, room = next(targets, (0, 0))
                if not room:
                    return
            step = count if count < room else room
            yield first, to, step
            first, count, to, room = first + step, count - step, to + step, room - step


def describe(pages: Pages) -> str:
    runs = [f"{first}-{first + count - 1}" if count > 1 else str(first) for first, count in pages]
    return ", ".join(runs[:6]) + (", ..." if len(runs) > 6 else "")
