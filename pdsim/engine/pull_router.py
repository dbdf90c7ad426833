"""The router of a pull transfer: it takes the lease from prefill to decode, or else revokes it."""

from msgspec.structs import replace

from pdsim.core.events import Reached
from pdsim.core.keys import Role
from pdsim.core.messages import Abort, Generate, Lease, LegEnded, Message, Outcome
from pdsim.core.ports import NodePorts
from pdsim.engine.parts import Parts
from pdsim.engine.router import Router
from pdsim.scenario.deployment import Deployment


class PullRouter(Router):
    request_tables = (*Router.request_tables, "leases")

    def __init__(self, deployment: Deployment, ports: NodePorts, parts: Parts) -> None:
        super().__init__(deployment, ports, parts)
        self.leases: dict[int, Lease] = {}  # of the unresolved

    def handle(self, message: Message) -> None:
        if isinstance(message, LegEnded) and message.lease:
            if message.rid in self.legs:
                self.leases[message.rid] = message.lease
            else:  # its abort may have overtaken it
                self.ports.emit(Reached("lease_unclaimed", message.rid))
                self.revoke(message.rid, message.lease)
        super().handle(message)

    def open_leg(self, generate: Generate, role: Role, replica: int, dp_rank: int) -> None:
        leased = replace(generate, lease=self.leases.get(generate.rid))
        super().open_leg(leased, role, replica, dp_rank)

    def resolve(self, rid: int, outcome: Outcome, reason: str = "") -> None:
        """A decode that refused the request, died or never had it will send no notification."""
        lease = self.leases.pop(rid, None)
        if lease and outcome != "completed":
            self.revoke(rid, lease)
        super().resolve(rid, outcome, reason)

    def revoke(self, rid: int, lease: Lease) -> None:
        self.courier.post(lease.holder, Abort(rid))
