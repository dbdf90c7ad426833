"""A request that decode rejects at intake opens no transfer, so its lease must run out."""

from pdsim.patches import LegEnded, Patch, PullRouter


class RejectedRequestStrandsLeasedPages(Patch):
    class Proxy(PullRouter):
        def on_leg_ended(self, ended: LegEnded) -> None:
            if ended.role == "decode" and ended.outcome == "rejected":
                self.leases.pop(ended.rid, None)
            super().on_leg_ended(ended)


PATCH = RejectedRequestStrandsLeasedPages
