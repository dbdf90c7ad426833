"""A load from the host tier fills the target model's pages, and not the draft model's."""

from pdsim.patches import HostLoad, HostTier, PageCopy, Patch, Req, cut, page_count, replace


class DraftKVMissingFromHostTier(Patch):
    class Tier(HostTier):
        def start_load(self, req: Req, load: HostLoad) -> PageCopy:
            copy, pages = super().start_load(req, load), page_count(load.source)
            return replace(copy, source=load.source, target=cut(copy.target, 0, pages))


PATCH = DraftKVMissingFromHostTier
