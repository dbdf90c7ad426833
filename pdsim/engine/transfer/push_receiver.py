"""Decode's end of a push transfer: it says where to write, and waits for each writer's status."""

from pdsim.core.messages import Address, Cancel, Destinations, KVPoll, Message, Status
from pdsim.engine.req import DecodeReq
from pdsim.engine.transfer.routed_end import RoutedEnd, RoutedTransfer


class Transfer(RoutedTransfer):
    def __init__(self, req: DecodeReq, opened_ns: int) -> None:
        super().__init__(req, opened_ns)
        self.unanswered: dict[int, Address] = {}  # by node
        self.metadata_writer: int | None = None  # the node that may still write the slot
        self.is_sent = False


class KVReceiver(RoutedEnd[Transfer]):
    kind = Transfer
    __serial = 0

    def start_transfer(self, req: DecodeReq) -> None:
        for to, destinations in self.destinations_for(req):
            self.scheduler.courier.post(to, destinations)

    def destinations_for(self, req: DecodeReq) -> list[tuple[Address, Destinations]]:
        """Start the transfer. The caller posts the messages."""
        transfer = self.transfers[req.room]
        assert transfer.routes is not None and req.slot is not None
        transfer.is_sent, transfer.timer_started_ns = True, self.ports.host.now_ns()
        self.ports.transport.store_metadata(req.slot, None)
        expected = max(1, self.scheduler.place.layout.attn_tp_size // self.prefill.attn_tp_size)
        self.__serial += 1
        me, messages = self.ports.mailbox.address, []
        serial, placement = self.__serial, self.scheduler.kv.placement(req)
        for source in self.sources_of(req):
            to = transfer.routes[source.rank]
            transfer.unanswered[to.node] = to
            if source.writes_metadata:
                transfer.metadata_writer = to.node
            slot = req.slot if source.writes_metadata else None
            message = Destinations(
                req.rid, req.room, me, expected, req.pages, source.heads, slot, serial, placement
            )
            messages.append((to, message))
        return messages

    def on_message(self, message: Message) -> None:
        if isinstance(message, Status):
            self.on_status(message)

    def on_status(self, status: Status) -> None:
        transfer = self.transfers.get(status.room)
        if transfer is None:
            return
        transfer.unanswered.pop(status.sender.node, None)
        if not status.ok:
            self.fail(transfer, "prefill reported a failure")
            if status.sender.node == transfer.metadata_writer:
                transfer.metadata_writer = None

    def poll(self, req: DecodeReq) -> int:
        transfer = self.transfers[req.room]
        if transfer.failure:
            return KVPoll.FAILED
        if not transfer.is_sent:
            if transfer.routes:
                return KVPoll.WAITING_FOR_INPUT
        elif self.is_complete(transfer):
            return KVPoll.SUCCESS
        started_ns = transfer.timer_started_ns
        if self.scheduler.times_out(req.rid, "waiting", started_ns, self.waiting_timeout_ns):
            self.fail(transfer, "timed out waiting for prefill")
            return KVPoll.FAILED
        return KVPoll.TRANSFERRING if transfer.is_sent else KVPoll.BOOTSTRAPPING

    def is_complete(self, transfer: Transfer) -> bool:
        """The metadata travels apart from the status, so it is part of the vote."""
        if transfer.unanswered:
            return False
        if self.metadata(transfer.req) is None:
            self.scheduler.reach("status_before_metadata", transfer.req.rid)
            return False
        return True

    def cancel(self, req: DecodeReq) -> None:
        if transfer := self.transfers.get(req.room):
            self.fail(transfer, "decode gave up")
            cancel = Cancel(req.rid, req.room, self.ports.mailbox.address)
            transfer.is_cancelled, writers = True, dict(transfer.unanswered)
            if transfer.metadata_writer is not None and self.metadata(req) is None:
                writers |= {
                    to.node: to
                    for to in transfer.routes or ()
                    if to.node == transfer.metadata_writer
                }
            for to in writers.values():
                self.scheduler.courier.post(to, cancel)

    def is_settled(self, req: DecodeReq) -> bool:
        """Whether every writer has answered, or is known to be dead."""
        transfer = self.transfers[req.room]
        if transfer.is_peer_dead:
            return True
        if transfer.unanswered:
            return False
        return transfer.metadata_writer is None or self.metadata(req) is not None

    def needs(self, req: DecodeReq) -> str | None:
        transfer = self.transfers.get(req.room)
        if transfer is None:
            return None
        if transfer.unanswered:
            names = map(self.scheduler.deployment.name, transfer.unanswered)
            return f"a status from {', '.join(names)}"
        if self.is_settled(req):
            return "to be polled: every prefill rank has reported the end of its transfer"
        return "its metadata"

    def on_peer_alive(self, transfer: Transfer) -> None:
        if transfer.is_cancelled and transfer.req.room in self.transfers:
            self.scheduler.reach("cancel_repeated", transfer.req.rid)
            self.cancel(transfer.req)  # the first, or its answer, may have been lost
