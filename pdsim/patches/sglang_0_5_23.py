"""SGLang 0.5.23 with Mooncake: H2, H3, H7 and H8 remain, and H1 needs a write that is 30 s late."""

from pdsim.core.batch import Batch, Output
from pdsim.core.keys import ns_from_s
from pdsim.core.messages import Address, Cancel, Destinations, Message
from pdsim.core.queues import (
    DECODE_PREALLOC,
    DECODE_TRANSFER,
    PREFILL_BOOTSTRAP,
    PREFILL_DONE,
    PREFILL_FORWARD,
    PREFILL_INFLIGHT,
)
from pdsim.engine.scheduler import Flight
from pdsim.engine.transfer.push_receiver import Transfer
from pdsim.engine.transfer.push_sender import Chunk, Room
from pdsim.patches import (
    DecodeMemory,
    DecodeReq,
    KVPoll,
    Note,
    PrefillBatcher,
    PrefillReq,
    PrefillScheduler,
)
from pdsim.patches.sglang.constants import deferred_release_s, lookup_retry_s
from pdsim.patches.sglang.release import SGLangRelease

_SESSION_PROBE_NS = ns_from_s(30)
_LOOKUP_TIMEOUT_NS, _LOOKUP_TRIES = ns_from_s(5), 15
_ACK = "status"  # to a fault, an acknowledgement is a status too


class SGLang0523(SGLangRelease):
    # It frees pages without a quarantine.
    moves = ((PREFILL_FORWARD, PREFILL_DONE),)
    treats_ranks_alike = True

    class Prefill0523(PrefillScheduler):
        sender: "SGLang0523.Sender0523"

        def setup(self) -> None:
            super().setup()
            self.doomed: set[int] = set()
            self.early_sends: list[tuple[PrefillReq, int]] = []  # behind the pass in flight

        def abort(self, req: PrefillReq) -> None:
            if req.queue in (PREFILL_BOOTSTRAP, PREFILL_INFLIGHT):
                self.sender.fail(self.sender.rooms[req.room], "aborted")
            elif req.queue == PREFILL_FORWARD and req is not self.batcher.chunked:
                self.doomed.add(req.rid)
            else:
                self._drop(req)

        def _drop(self, req: PrefillReq) -> None:
            """These paths fail the room and never clear it."""
            self.answer(req, "aborted", "aborted")
            self.cancel_transfer(req)
            if self.batcher.chunked is req:
                self.batcher.chunked = None
            self.release_pages(req)
            self.release_slot(req)
            self.sender.abandoned.add(req.room)
            self.forget(req)

        def hold(self, req: PrefillReq) -> None:
            """H7: a write that has begun goes on reading these pages."""
            self.release(req)

        async def next_batch(self) -> tuple[Batch | None, list[PrefillReq]]:
            if reqs := list(self.waiting.values()):
                polls = await self.vote("waiting", reqs, self.sender.poll)
                for req, poll in zip(reqs, polls, strict=True):
                    if poll == KVPoll.FAILED:
                        self.fail_transfer(req)
            return await super().next_batch()

        def launch(self, batch: Batch, reqs: list[PrefillReq]) -> None:
            """What is cached is sent before the rest is computed."""
            self.early_sends += zip(reqs, [row.start for row in batch.rows], strict=True)
            if not self.in_flight:
                self._send_early()
            super().launch(batch, reqs)

        def finish(self, flight: Flight[PrefillReq], output: Output) -> None:
            self._send_early()
            for req, row in zip(flight.reqs, flight.batch.rows, strict=True):
                if req.rid in self.doomed and row.samples_a_token:
                    self.doomed.remove(req.rid)
                    self._drop(req)
            super().finish(flight, output)

        def _send_early(self) -> None:
            for req, tokens in self.early_sends:
                if req.queue == PREFILL_FORWARD and tokens // self.page_size > req.sent_pages:
                    self.sender.send(req, tokens // self.page_size, is_last=False)
            self.early_sends = []

    class Batcher0523(PrefillBatcher):
        spare_pages = 1

        def admit(self, req: PrefillReq, spent_tokens: int) -> bool:
            """With chunking on, `max_prefill_tokens` ends a batch only once it is used up."""
            if self.keys.chunked_prefill_size < 0:
                return super().admit(req, spent_tokens)
            return spent_tokens < self.keys.max_prefill_tokens and super().admit(req, 0)

        def pages_to_evict(self, wanted: int) -> int:
            return wanted - self.kv.pages.free

    class Sender0523(SGLangRelease.DenyList):
        def setup(self) -> None:
            super().setup()
            self.writing: set[int] = set()  # rooms
            self.poisoned: set[int] = set()  # rooms with a write whose fate is unknown
            self.abandoned: set[int] = set()  # rooms
            self.unacknowledged: list[Cancel] = []

        def close(self, number: int) -> None:
            if number in self.abandoned:
                self.needs_poll.pop(self.rooms[number].rid, None)
                self.rooms[number].req = None
            else:
                super().close(number)

        def on_cancel(self, cancel: Cancel) -> None:
            room = self.rooms.get(cancel.room)
            if room and (room.req or room.is_ready) and not room.is_delivered:
                self.fail(room, "decode gave up")
            self.unacknowledged.append(cancel)
            self._acknowledge()

        def _acknowledge(self) -> None:
            cancels, self.unacknowledged = self.unacknowledged, []
            for cancel in cancels:
                if cancel.room in self.writing:
                    self.unacknowledged.append(cancel)
                elif cancel.room not in self.poisoned:
                    ack = Note(_ACK, cancel.rid, self.ports.mailbox.address, (cancel.room,))
                    self.scheduler.courier.post(cancel.sender, ack)

        def conclude(self, room: Room) -> None:
            """Prefill's own aborts and timeouts stay local."""

        def expire_orphans(self) -> None:
            """H8: destinations that come after their request has gone stay for good."""

        async def write_chunk(self, chunk: Chunk) -> None:
            self.writing.add(chunk.room.number)
            await super().write_chunk(chunk)
            self.writing.remove(chunk.room.number)
            self._acknowledge()

        def end_delivery(self, room: Room, ok: bool) -> None:
            if not ok:
                self.poisoned.add(room.number)
            if room.number in self.rooms:
                super().end_delivery(room, ok and not room.failure)

        def on_write_failed(self, room: Room, to: Destinations) -> None:
            if not self.is_denied(to.sender):
                self.poisoned.add(room.number)
            super().on_write_failed(room, to)
            if room.number in self.rooms:
                self.send_status(room, ok=False)

        def is_denied(self, session: Address) -> bool:
            """A probe every 30 s restores the session."""
            since_ns, now_ns = self.denied_since_ns.get(session), self.ports.host.now_ns()
            if since_ns is not None and now_ns // _SESSION_PROBE_NS > since_ns // _SESSION_PROBE_NS:
                del self.denied_since_ns[session]
            return super().is_denied(session)

    class Decode0523(SGLangRelease.LateAborts):
        receiver: "SGLang0523.Receiver0523"

        def setup(self) -> None:
            super().setup()
            self.held_since_ns: dict[int, int] = {}

        async def handle(self, message: Message) -> None:
            await super().handle(message)
            await self.receiver.route_known()

        def abort(self, req: DecodeReq) -> None:
            super().abort(req)
            if req.queue in (DECODE_PREALLOC, DECODE_TRANSFER):
                self.receiver.cancel(req)

        async def poll_queues(self) -> None:
            self.handshaking.update(self.prealloc)  # every entry is polled, ready or not
            await super().poll_queues()

        async def poll_handshakes(self) -> None:
            if not self.retracted:
                await self.receiver.look_up_due()
                self.handshaking = dict(self.prealloc)
                await super().poll_handshakes()

        def joins_in_an_iteration_of_its_own(self) -> bool:
            return False

        def retire(self, req: DecodeReq) -> None:
            """The step in flight keeps no page."""
            if req.queue == DECODE_TRANSFER:
                self.held_since_ns[req.rid] = self.host.now_ns()
                self.hold(req)
            else:
                self.release(req)

        def poll_settled(self, req: DecodeReq) -> int:
            """The time limit frees the pages without proof that the writes are over."""
            limit_ns = ns_from_s(deferred_release_s(self.receiver.timeouts))
            if self.is_due(self.held_since_ns[req.rid] + limit_ns):
                return KVPoll.SUCCESS
            return super().poll_settled(req)

        def forget(self, req: DecodeReq) -> None:
            self.held_since_ns.pop(req.rid, None)
            super().forget(req)

        def on_note(self, note: Note) -> None:
            super().on_note(note)
            if note.name == _ACK and note.sender:
                self.receiver.unacknowledged.get(note.values[0], set()).discard(note.sender.node)

        async def starve(self, last: DecodeReq) -> None:
            self.fail(last, "failed", "out of memory, with no other request to retract")

    class Memory0523(DecodeMemory):
        def resume_need(self, req: DecodeReq) -> int:
            return self.round_up(req.kv_tokens) + self.reserved_tokens

    class Receiver0523(SGLangRelease.Heartbeat):
        def setup(self) -> None:
            super().setup()
            self.unacknowledged: dict[int, set[int]] = {}  # nodes, by cancelled room
            self.tries: dict[int, tuple[int, int]] = {}  # by replica: how many, and when the last

        def start_lookup(self, replica: int) -> None:
            """Left to the scheduler."""

        async def look_up_due(self) -> None:
            retry_ns = ns_from_s(lookup_retry_s(self.timeouts))
            for replica in [each for each in self.unrouted if each not in self.known]:
                count, last_ns = self.tries.get(replica, (0, 0))
                if not self.unrouted[replica]:
                    continue
                if count and not self.scheduler.is_due(last_ns + retry_ns):
                    continue
                await self.look_up(replica)
            await self.route_known()

        async def look_up(self, replica: int) -> None:
            count = self.tries.get(replica, (0, 0))[0] + 1
            self.tries[replica] = count, self.scheduler.now_ns
            self.scheduler.changed = True
            if await self.fetch_layout(replica, _LOOKUP_TIMEOUT_NS):
                del self.tries[replica]
            elif count == _LOOKUP_TRIES:
                del self.tries[replica]
                for transfer in self.unrouted.pop(replica).values():
                    self.fail(transfer, "could not reach prefill's bootstrap server")

        async def route_known(self) -> None:
            for replica in [each for each in self.unrouted if each in self.known]:
                for transfer in self.unrouted.pop(replica).values():
                    if transfer.failure:
                        continue
                    if not (await self.fetch_routes(replica) and self.route(transfer)):
                        self.fail(transfer, "could not fetch prefill's routes")

        def poll(self, req: DecodeReq) -> int:
            transfer = self.transfers[req.room]
            if not (transfer.routes or transfer.failure):
                return KVPoll.BOOTSTRAPPING
            had_failed, poll = transfer.failure, super().poll(req)
            if poll == KVPoll.FAILED and not had_failed:  # a timeout: suspect the routes
                if self.routes.get(transfer.replica) is transfer.routes:
                    del self.routes[transfer.replica]
                self.cancel(req)
            return poll

        def cancel(self, req: DecodeReq) -> None:
            if not (transfer := self.transfers.get(req.room)):
                return
            is_news = transfer.is_sent or transfer.failure == "aborted"
            if transfer.routes and is_news and req.room not in self.unacknowledged:
                peers = self._peers(transfer)
                self.unacknowledged[req.room] = {peer.node for peer in peers}
                for peer in peers:
                    cancel = Cancel(req.rid, req.room, self.ports.mailbox.address)
                    self.scheduler.courier.post(peer, cancel)

        def is_settled(self, req: DecodeReq) -> bool:
            return not self.unacknowledged.get(req.room)

        def close(self, req: DecodeReq) -> None:
            self.unacknowledged.pop(req.room, None)
            super().close(req)

        def _peers(self, transfer: Transfer) -> list[Address]:
            sources = self.map_ranks(transfer.req.room % self.prefill.dp_size)
            return [transfer.routes[source.rank] for source in sources if transfer.routes]


PATCH = SGLang0523
