"""H11: two ways for a rank to stop without anyone noticing.

Decode's scheduler fetches routes itself, once and with no time limit, as it takes a request in. An
exception in a transfer worker ends that worker alone, and its queue goes on filling.
"""

from contextlib import suppress

from pdsim.patches import DecodeScheduler, KVReceiver, KVSender, Message, Patch, Transfer


class LookupBlocksScheduler(Patch):
    class Decode(DecodeScheduler):
        receiver: KVReceiver

        async def handle(self, message: Message) -> None:
            await super().handle(message)
            for replica in list(self.receiver.unrouted):
                await self.receiver.look_up(replica)

    class Receiver(KVReceiver):
        def start_lookup(self, replica: int) -> None:
            """Left to the scheduler."""

        async def look_up(self, replica: int) -> None:
            if routes := await self.ports.routes.lookup(replica, None):
                self.routes[replica] = routes
            else:
                self.scheduler.reach("lookup_failed")
            for transfer in self.unrouted.pop(replica).values():
                self.on_looked_up(transfer)

        def on_looked_up(self, transfer: Transfer) -> None:
            if not self.route(transfer):
                self.fail(transfer, "could not fetch prefill's routes")

    class Sender(KVSender):
        async def work(self, transfer_queue: int) -> None:
            with suppress(Exception):
                await super().work(transfer_queue)


PATCH = LookupBlocksScheduler
