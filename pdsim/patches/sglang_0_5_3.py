"""SGLang 0.5.3 with Mooncake: hazards H1 to H11, and the later reports that it already had."""

from msgspec.structs import replace

from pdsim.core.events import Acquired
from pdsim.core.messages import Destinations, Generate, Message
from pdsim.core.queues import PREFILL_BOOTSTRAP, PREFILL_FORWARD, PREFILL_INFLIGHT
from pdsim.engine.transfer.push_sender import Chunk, Room
from pdsim.patches import (
    DECODE_DONE,
    DECODE_TRANSFER,
    DecodeMemory,
    DecodeReq,
    KVPoll,
    KVSender,
    PrefillReq,
    PrefillScheduler,
)
from pdsim.patches.bundled.abort_misses_retracted_queue import AbortMissesRetractedQueue
from pdsim.patches.bundled.h4_abort_unseen_in_ready_prealloc import AbortUnseenInReadyPrealloc
from pdsim.patches.bundled.h6_failed_lookup_lifted_to_ready import FailedLookupLiftedToReady
from pdsim.patches.bundled.h7_prefill_frees_pages_under_queued_chunks import (
    PrefillFreesPagesUnderQueuedChunks,
)
from pdsim.patches.bundled.h8_late_messages_recreate_rooms import LateMessagesRecreateRooms
from pdsim.patches.bundled.h9_first_stage_decides_bootstrap_alone import (
    FirstStageDecidesBootstrapAlone,
)
from pdsim.patches.bundled.h10_flush_ignores_transfers import FlushIgnoresTransfers
from pdsim.patches.bundled.metadata_slot_leak_on_waiting_queue_abort import (
    MetadataSlotLeakOnWaitingQueueAbort,
)
from pdsim.patches.sglang.release import SGLangRelease

_STUB_STREAM = 1 << 61


class SGLang053(  # type: ignore[misc]
    SGLangRelease,  # H2 and H3
    AbortUnseenInReadyPrealloc,  # H4
    MetadataSlotLeakOnWaitingQueueAbort,  # H5
    FailedLookupLiftedToReady,  # H6, and with it H11
    PrefillFreesPagesUnderQueuedChunks,  # H7
    LateMessagesRecreateRooms,  # H8, and with it H1
    FirstStageDecidesBootstrapAlone,  # H9
    FlushIgnoresTransfers,  # H10
    AbortMissesRetractedQueue,
):
    # It frees pages without a quarantine.
    moves = ((DECODE_TRANSFER, DECODE_DONE),)
    treats_ranks_alike = True

    class Prefill053(PrefillScheduler):
        sender: KVSender

        def setup(self) -> None:
            super().setup()
            self.aborted_inflight: set[int] = set()
            self.uprooted: set[int] = set()  # rids that locked a node of a flushed cache

        def flush_cache(self) -> None:
            if not self.batcher.keys.disable_radix_cache:
                self.uprooted.update(req.rid for req in self.requests.values() if req.node)
            super().flush_cache()

        def release_pages(self, req: PrefillReq) -> None:
            if req.rid in self.uprooted:
                raise AttributeError("unlocking a node of the flushed cache runs past its root")
            super().release_pages(req)

        def on_overlong_prompt(self, leg: Generate) -> None:
            """It is cut to one token and marked rejected, then computed and sent like any other."""
            stub = replace(leg.request, input_tokens=1, input_ids=(0,), spans=((_STUB_STREAM, 1),))
            req = self.make_req(replace(leg, request=replace(stub, output_tokens=2)))
            self.requests[req.rid] = req
            self.enqueue(req)

        def abort(self, req: PrefillReq) -> None:
            """Once its first chunk is launched, an abort only sets a flag that nothing reads."""
            if req.queue == PREFILL_BOOTSTRAP:
                self.sender.fail(self.sender.rooms[req.room], "aborted")
            elif req.queue == PREFILL_INFLIGHT:
                self.aborted_inflight.add(req.rid)
            elif req.queue != PREFILL_FORWARD:
                super().abort(req)

        def apply_inflight(self, reqs: list[PrefillReq], polls: list[int]) -> None:
            aborted = [req.rid in self.aborted_inflight for req in reqs]
            self.aborted_inflight.difference_update(req.rid for req in reqs)
            polls = [
                KVPoll.FAILED if gone else poll for gone, poll in zip(aborted, polls, strict=True)
            ]
            super().apply_inflight(reqs, polls)

        def apply_bootstrap(self, reqs: list[PrefillReq], polls: list[int]) -> None:
            """The first that finds no slot ends the scan, for failed requests too."""
            for req, poll in zip(reqs, polls, strict=True):
                super().apply_bootstrap([req], [poll])
                if poll == KVPoll.WAITING_FOR_INPUT and req.queue == PREFILL_BOOTSTRAP:
                    return

    class Sender053(SGLangRelease.DenyList):
        def on_write_failed(self, room: Room, to: Destinations) -> None:
            """Both patches apply: the session is denied, and that one rank is told."""
            super().on_write_failed(room, to)

        async def write_chunk(self, chunk: Chunk) -> None:
            """A room that was cleared meanwhile goes now, unless a status has brought it back."""
            await super().write_chunk(chunk)
            room = chunk.room
            if room.req is None and room.destinations and chunk.slot is None and not room.failure:
                room.destinations = {}
                self.close(room.number)

        def close(self, number: int) -> None:
            """Only a delivery removes a room's destinations."""
            room = self.rooms[number]
            if room.is_delivered or not room.destinations:
                super().close(number)
            else:
                self.needs_poll.pop(room.rid, None)
                room.req = None

    class Decode053(SGLangRelease.LateAborts):
        receiver: "SGLang053.Lookup053"

        async def handle(self, message: Message) -> None:
            if isinstance(message, Generate):
                await self.receiver.look_up(message.prefill_replica)
            await super().handle(message)

        def on_overlong_prompt(self, leg: Generate) -> None:
            self.emit(Acquired("rooms", leg.rid))  # opened before the answer, and never closed
            self.answer(self.make_req(leg), "rejected", "the prompt is too long")

        def abort(self, req: DecodeReq) -> None:
            """Several of the patches above change this, each for its own queue."""
            super().abort(req)

        async def poll_handshakes(self) -> None:
            if not self.retracted:
                await super().poll_handshakes()

        def commit(self, req: DecodeReq) -> None:
            """The first token is never tested for the end of the sequence."""
            first = self.receiver.metadata(req)
            assert first is not None
            if req.max_new_tokens > 1:
                super().commit(req)
            if req.rid in self.requests:
                self.first_tokens[req.rid] = replace(first, ended=False)
            if req.max_new_tokens == 1:  # it ends here, without waiting for a place in the batch
                self.stream_first_token(req)

        async def starve(self, last: DecodeReq) -> None:
            raise AssertionError("the only running request has no page for its next token")

    class Memory053(DecodeMemory):
        def resume_need(self, req: DecodeReq) -> int:
            """Its reserve counts even where the two together exceed the pool."""
            tokens = req.kv_tokens + 1
            return max(tokens + self.reserved_tokens, self.round_up(tokens))

    class Lookup053(SGLangRelease.Heartbeat, FailedLookupLiftedToReady.Handshake):
        async def look_up(self, replica: int) -> None:
            """It has one try, before the request is in any queue."""
            if replica in self.unrouted:  # so that try has failed
                for transfer in self.unrouted.pop(replica).values():
                    self.on_looked_up(transfer)
            elif not (await self.fetch_layout(replica, None) and await self.fetch_routes(replica)):
                self.scheduler.reach("lookup_failed")


PATCH = SGLang053
