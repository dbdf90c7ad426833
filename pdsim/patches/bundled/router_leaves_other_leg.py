"""When one leg fails, the router tells the client and leaves the other leg to its own timers.

A client that gives up still aborts both.
"""

from pdsim.patches import ROLES, LegEnded, Patch, Router


class RouterLeavesOtherLeg(Patch):
    class Gateway(Router):
        def on_leg_ended(self, ended: LegEnded) -> None:
            if ended.outcome != "completed":
                for role in ROLES:
                    self.close_leg(ended.rid, role)
            super().on_leg_ended(ended)


PATCH = RouterLeavesOtherLeg
