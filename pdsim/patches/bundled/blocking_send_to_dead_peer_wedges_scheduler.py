"""Decode's scheduler sends to prefill itself, under the socket's lock and with no time limit.

A dead prefill never empties the buffer. The heartbeat needs the same lock to drop the socket, and
the other DP ranks wait for the scheduler in their next collective.
"""

from functools import cached_property

from pdsim.patches import REFUSED, DecodeReq, DecodeScheduler, KVReceiver, Lock, Patch


class BlockingSendToDeadPeerWedgesScheduler(Patch):
    class Receiver(KVReceiver):
        @cached_property
        def socket_locks(self) -> list[Lock]:
            replicas = range(self.prefill.replicas)
            return [self.ports.host.lock(f"socket to prefill{replica}") for replica in replicas]

        async def probe(self, replica: int) -> int:
            answer = await super().probe(replica)
            if answer == REFUSED:
                await self.socket_locks[replica].acquire()
                self.routes.pop(replica, None)
                self.socket_locks[replica].release()
            return answer

    class Decode(DecodeScheduler):
        receiver: "BlockingSendToDeadPeerWedgesScheduler.Receiver"

        async def send_destinations(self, req: DecodeReq) -> None:
            lock = self.receiver.socket_locks[req.leg.prefill_replica]
            await lock.acquire()
            for to, destinations in self.receiver.destinations_for(req):
                await self.ports.mailbox.send(to, destinations, None)
            lock.release()


PATCH = BlockingSendToDeadPeerWedgesScheduler
