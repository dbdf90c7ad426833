"""A client that leaves while its prefill leg is open is forgotten, and neither worker is told."""

from pdsim.patches import ROLES, Patch, Router


class ClientCancelStopsAtRouter(Patch):
    class Gateway(Router):
        def abort(self, request_id: int) -> None:
            for rid in self.samples.get(request_id, ()):
                if "prefill" in self.legs[rid]:
                    for role in ROLES:
                        self.close_leg(rid, role)
            super().abort(request_id)


PATCH = ClientCancelStopsAtRouter
