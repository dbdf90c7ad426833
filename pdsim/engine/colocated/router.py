"""The router of colocated replicas: a request has one leg, and there is no room."""

from pdsim.core.messages import Generate
from pdsim.core.request import Request
from pdsim.engine.parts import LegOrder
from pdsim.engine.router import Router


class ColocatedRouter(Router):
    def can_dispatch(self) -> bool:
        return bool(self.loads["decode"])

    def leg_order(self) -> LegOrder:
        return (("decode",),)

    def dispatch(self, rid: int, request: Request) -> None:
        # By prefill's policy, since these replicas have a prefix cache.
        replica = self.policies["prefill"].choose(request, self.loads["decode"])
        generate = Generate(rid, rid, request, replica, 0)
        self.open_leg(generate, "decode", replica, self.next_dp_rank("decode", replica))
