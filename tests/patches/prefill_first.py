"""Prefill computes first, and holds its KV until decode says where it should go."""

from pdsim.patches import KVPoll, KVReceiver, KVSender, Patch, TransferPair, pages_for


class HoldingSender(KVSender):
    def worth_polling(self, bootstrap):
        return list(bootstrap.values())

    def poll(self, req):
        return max(super().poll(req), KVPoll.WAITING_FOR_INPUT)

    def send(self, req, end_page, is_last):
        if is_last:
            self.scheduler.answer(req, "completed")

    def on_destinations(self, destinations):
        super().on_destinations(destinations)
        req = self.rooms[destinations.room].req
        super().send(req, pages_for(req.input_tokens, self.scheduler.page_size), is_last=True)


class PrefillFirst(Patch):
    transfer = TransferPair(HoldingSender, KVReceiver, leg_order=(("prefill",), ("decode",)))
