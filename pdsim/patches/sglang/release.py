"""What 0.5.3 and 0.5.23 have in common, hazards included."""

from pdsim.core.batch import Output
from pdsim.core.keys import ns_from_s
from pdsim.core.messages import Destinations
from pdsim.core.queues import DECODE_PREALLOC, DECODE_RUNNING, DECODE_TRANSFER
from pdsim.engine.scheduler import Flight
from pdsim.engine.transfer.push_sender import Chunk, Room
from pdsim.patches import DecodeReq, KVReceiver, Note, PrefillScheduler, Transfer
from pdsim.patches.bundled.h2_transfers_unpolled_while_retracted import (
    TransfersUnpolledWhileRetracted,
)
from pdsim.patches.bundled.h3_intake_ignores_decode_reserve import IntakeIgnoresDecodeReserve
from pdsim.patches.bundled.one_failure_blacklists_session_forever import (
    OneFailureBlacklistsSessionForever,
)
from pdsim.patches.bundled.router_leaves_other_leg import RouterLeavesOtherLeg
from pdsim.patches.bundled.stale_rank_ports_after_prefill_restart import (
    StaleRankPortsAfterPrefillRestart,
)
from pdsim.patches.sglang.base import SGLangBase
from pdsim.patches.sglang.decode import DecodeLoop
from pdsim.patches.sglang.transfer import SerialTransfers


# The bases reuse the names of their pieces. A patch collects all of them, and overrides none.
class SGLangRelease(  # type: ignore[misc]
    TransfersUnpolledWhileRetracted,  # H2
    IntakeIgnoresDecodeReserve,  # H3
    OneFailureBlacklistsSessionForever,
    StaleRankPortsAfterPrefillRestart,
    RouterLeavesOtherLeg,
    SGLangBase,
):
    class LateAborts(DecodeLoop.Decode):
        receiver: KVReceiver

        def setup(self) -> None:
            super().setup()
            self.doomed: set[int] = set()

        def abort(self, req: DecodeReq) -> None:
            """Outside the waiting queue it leaves a mark, for the next poll or the next result."""
            if req.queue in (DECODE_PREALLOC, DECODE_TRANSFER):
                self.receiver.fail(self.receiver.transfers[req.room], "aborted")
            elif req.queue == DECODE_RUNNING:
                self.doomed.add(req.rid)
            else:
                super().abort(req)

        def finish(self, flight: Flight[DecodeReq], output: Output) -> None:
            ending = [r for r in flight.reqs if r.rid in self.doomed and r.queue == DECODE_RUNNING]
            for req in ending:
                self.doomed.remove(req.rid)
                self.fail(req, "aborted", "aborted")
            self.memory.lingering += ending
            # Those that have just begun finishing must outlast the next step, not this one.
            kept = [index for index, req in enumerate(flight.reqs) if req not in ending]
            flight.reqs = [flight.reqs[index] for index in kept]
            tokens = output.tokens and [output.tokens[index] for index in kept]
            super().finish(flight, Output(tokens, output.ended))

    class Heartbeat(KVReceiver):
        def setup(self) -> None:
            super().setup()
            self.known: dict[int, None] = {}  # the replicas that have answered a first lookup
            self.ports.host.spawn("heartbeat", self._probe_in_turn())

        async def heartbeat(self, replica: int) -> None:
            """One thread does it for all replicas, from the start."""

        async def _probe_in_turn(self) -> None:
            while True:
                await self.ports.host.sleep(ns_from_s(self.timeouts.heartbeat_interval_s))
                for replica in list(self.known):
                    watched = [each for each in self.transfers.values() if each.replica == replica]
                    self.on_probe(replica, await self.probe(replica), watched)

        def on_probe(self, replica: int, answer: int, watched: list[Transfer]) -> None:
            is_up = answer >= 0  # whichever life of it answers
            self.misses[replica] = 0 if is_up else self.misses[replica] + 1
            if self.misses[replica] >= self.timeouts.heartbeat_max_failures:
                self.lose(replica)

        def lose(self, replica: int) -> None:
            self.known.pop(replica)
            self.routes.pop(replica, None)
            for transfer in self.transfers.values():
                if transfer.replica == replica and (transfer.unanswered or not transfer.is_sent):
                    self.scheduler.reach("heartbeat_lost", transfer.req.rid)
                    self.fail(transfer, "prefill stopped answering heartbeats")
            self.scheduler.wake()

        async def fetch_layout(self, replica: int, timeout_ns: int | None) -> bool:
            if replica not in self.known and await self.ports.routes.lookup(replica, timeout_ns):
                self.known[replica] = None
            return replica in self.known

        async def fetch_routes(self, replica: int) -> bool:
            """One call for each prefill rank that this rank needs."""
            if replica not in self.routes:
                sources = self.map_ranks(0)
                for _ in sources:
                    if not (routes := await self.ports.routes.lookup(replica, ns_from_s(5))):
                        return False
                assert routes
                self.routes[replica] = routes
                for source in sources:
                    register = Note("register", sender=self.ports.mailbox.address)
                    self.scheduler.courier.post(routes[source.rank], register)
            return True

    class Registration(PrefillScheduler):
        sender: "SGLangRelease.DenyList"

        def on_note(self, note: Note) -> None:
            super().on_note(note)
            if note.name == "register" and note.sender:
                self.sender.denied_since_ns.pop(note.sender, None)

    class DenyList(OneFailureBlacklistsSessionForever.Sender, SerialTransfers.Sender):
        async def write_chunk(self, chunk: Chunk) -> None:
            await SerialTransfers.Sender.write_chunk(self, chunk)

        async def write_kv_to(self, to: Destinations, chunk: Chunk) -> bool:
            return not self.is_denied(to.sender) and await super().write_kv_to(to, chunk)

        def end_delivery(self, room: Room, ok: bool) -> None:
            room.is_delivered = ok
            self.send_status(room, ok)
            if not ok:
                self.fail(room, "a write to decode failed")
