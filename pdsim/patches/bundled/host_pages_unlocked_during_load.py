"""A hit on the host tier takes no lock, so another prompt's write may evict it before the load."""

from pdsim.patches import HostTier, Patch, Req


class HostPagesUnlockedDuringLoad(Patch):
    class Tier(HostTier):
        def lock_hit(self, req: Req, on_device_tokens: int, most_tokens: int) -> int:
            tokens = super().lock_hit(req, on_device_tokens, most_tokens)
            if load := self.loads.get(req.rid):
                self.tree.unlock(req.rid, load.host_node)
            return tokens

        def end_load(self, req: Req) -> None:
            self.loads.pop(req.rid, None)


PATCH = HostPagesUnlockedDuringLoad
