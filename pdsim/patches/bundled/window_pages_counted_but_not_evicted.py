"""Admission counts cached window pages as free, but allocation does not ask for their eviction."""

from pdsim.patches import HybridMemory, Patch, Req


class WindowPagesCountedButNotEvicted(Patch):
    class Memory(HybridMemory):
        def make_free(self, req: Req, window_pages: int, states: int) -> None:
            super().make_free(req, 0, states)


PATCH = WindowPagesCountedButNotEvicted
