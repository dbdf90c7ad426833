"""Decode caches prefill's rank ports under the bootstrap address, which survives a restart.

Only a failed heartbeat evicts them. After a quick restart the server answers as if nothing had
happened, and every request is sent to the old ports.
"""

from pdsim.patches import REFUSED, KVReceiver, Patch, Transfer


class StaleRankPortsAfterPrefillRestart(Patch):
    class Receiver(KVReceiver):
        def route(self, transfer: Transfer) -> bool:
            transfer.routes = self.routes.get(transfer.replica)
            return transfer.routes is not None

        def on_probe(self, replica: int, answer: int, watched: list[Transfer]) -> None:
            super().on_probe(replica, answer, watched)
            if answer == REFUSED or self.misses[replica] >= self.timeouts.heartbeat_max_failures:
                self.routes.pop(replica, None)


PATCH = StaleRankPortsAfterPrefillRestart
