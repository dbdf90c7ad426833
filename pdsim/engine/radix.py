"""The prefix cache: a radix tree of whole pages, with locks and LRU eviction."""

from collections import OrderedDict
from collections.abc import Callable

from pdsim.core.events import CACHE, Acquired, Cached, Event, Released
from pdsim.core.pages import Pages, cut, join
from pdsim.core.request import Spans
from pdsim.engine.pools import PagePool

_END = 1 << 62


class Node:
    """Pages `start` to `end` of a prompt. A page belongs to the stream of its last token."""

    __slots__ = ("children", "end", "locks", "pages", "parent", "start", "stream")

    def __init__(self, parent: "Node | None", stream: int, end: int, pages: Pages) -> None:
        self.parent = parent
        self.stream = stream
        self.start: int = parent.end if parent else 0
        self.end: int = end
        self.pages = pages
        self.children: dict[int, Node] = {}
        self.locks = 0


class RadixCache:
    """A request locks one node, and with it every node up to the root."""

    def __init__(self, pool: PagePool, page_size: int, emit: Callable[[Event], None]) -> None:
        self._pool = pool
        self._page_size = page_size
        self._emit = emit
        self.reset()

    def reset(self) -> None:
        """Forget everything, without returning its pages."""
        self.evictable_pages = 0
        self._root = Node(None, -1, 0, ())
        # Unlocking goes from leaf to root, so the oldest entry is always a leaf.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()

    def lock_prefix(self, rid: int, spans: Spans, max_tokens: int) -> tuple[Node, Pages]:
        """The longest cached prefix: its last node, and its pages."""
        self._emit(Acquired("cache_locks", rid))
        return self._descend(self._root, spans, max_tokens // self._page_size)

    def match(self, spans: Spans, max_tokens: int) -> int:
        """How many pages `lock_prefix` would give."""
        node, pages = self._root, 0
        for stream, span_end in spans:
            stop = min(span_end, max_tokens) // self._page_size
            while pages < stop:
                child = node.children.get(stream) if pages == node.end else None
                if child is None:
                    return pages
                node, pages = child, min(child.end, stop)
        return pages

    def insert(
        self, rid: int, spans: Spans, tokens: int, node: Node, pages: Pages
    ) -> tuple[Node, Pages]:
        """Cache a request's whole pages below its locked `node`, and move the lock down.

        Pages that another request cached meanwhile are freed in favour of the cached copies.
        """
        start, end = node.end, tokens // self._page_size
        node, copies = self._descend(node, spans, end)
        if copies:
            self._pool.give(rid, cut(pages, start, node.end))
            pages = join(join(cut(pages, 0, start), copies), cut(pages, node.end, _END))
        if node.end < end:
            self._emit(Cached(rid, cut(pages, node.end, end)))
        for stream, span_end in spans:
            stop = min(span_end // self._page_size, end)
            if stop > node.end:
                child = Node(node, stream, stop, cut(pages, node.end, stop))
                child.locks = 1
                node.children[stream] = child
                node = child
        return node, pages

    def unlock(self, rid: int, node: Node) -> None:
        self._emit(Released("cache_locks", rid))
        while node.parent:
            node.locks -= 1
            if not node.locks:
                self._unlocked[node] = None
                self.evictable_pages += node.end - node.start
            node = node.parent

    def evict(self, count: int) -> None:
        """Free at least `count` pages, if that many are unlocked."""
        runs: Pages = ()
        while count > 0 and self._unlocked:
            node, _ = self._unlocked.popitem(last=False)
            assert node.parent and not node.children
            del node.parent.children[node.stream]
            runs += node.pages
            count -= node.end - node.start
            self.evictable_pages -= node.end - node.start
        self._pool.give(CACHE, runs)

    def _descend(self, node: Node, spans: Spans, end: int) -> tuple[Node, Pages]:
        """Lock the cached nodes below `node` that lie on the prompt, up to page `end`."""
        pages: Pages = ()
        for stream, span_end in spans:
            stop = min(span_end // self._page_size, end)
            while node.end < stop:
                child = node.children.get(stream)
                if child is None:
                    return node, pages
                if child.end > stop:
                    child = self._split(node, child, stop)
                elif not child.locks:
                    del self._unlocked[child]
                if not child.locks:
                    self.evictable_pages -= child.end - child.start
                child.locks += 1
                node, pages = child, join(pages, child.pages)
        return node, pages

    @staticmethod
    def _split(parent: Node, lower: Node, at: int) -> Node:
        upper = Node(parent, lower.stream, at, cut(lower.pages, 0, at - lower.start))
        upper.locks = lower.locks
        parent.children[lower.stream] = upper
        upper.children[lower.stream] = lower
        lower.pages = cut(lower.pages, at - lower.start, _END)
        lower.parent, lower.start = upper, at
        return upper
