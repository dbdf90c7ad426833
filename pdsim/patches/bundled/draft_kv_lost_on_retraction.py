"""A retraction copies the target model's KV to the host, and leaves the draft model's behind."""

from pdsim.patches import KVMemory, Pages, Patch, Req, cut, pages_for


class DraftKVLostOnRetraction(Patch):
    class Memory(KVMemory):
        def saved_pages(self, req: Req) -> Pages:
            return cut(req.pages, 0, pages_for(req.kv_tokens, self.page_size))


PATCH = DraftKVLostOnRetraction
