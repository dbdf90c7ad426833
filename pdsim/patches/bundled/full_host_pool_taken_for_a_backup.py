"""Nothing looks at whether the host found pages for a write, so a full host pool is fatal."""

from pdsim.patches import HostTier, Patch, Req


class FullHostPoolTakenForABackup(Patch):
    class Tier(HostTier):
        def make_host_room(self, req: Req, pages: int) -> bool:
            super().make_host_room(req, pages)
            return True


PATCH = FullHostPoolTakenForABackup
