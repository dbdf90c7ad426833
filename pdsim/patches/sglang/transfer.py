"""SGLang's transfer threads: one for each decode rank, which does one thing at a time."""

from dataclasses import replace

from pdsim.core.events import WriteEnded, WriteStarted
from pdsim.core.messages import Destinations
from pdsim.core.pages import cut
from pdsim.core.ports import KVWrite
from pdsim.engine.transfer.push_sender import TRANSFER_QUEUES, Chunk, Room
from pdsim.engine.transfer.routed_end import Source
from pdsim.patches import KVReceiver, KVSender, Patch, PrefillReq


class SerialTransfers(Patch):
    class Sender(KVSender):
        def send(self, req: PrefillReq, end_page: int, is_last: bool) -> None:
            room = self.rooms[req.room]
            if room.destinations:
                peer = self.scheduler.deployment.place(min(room.destinations))
                room.transfer_queue = peer.replica % TRANSFER_QUEUES
            super().send(req, end_page, is_last)

        async def write_chunk(self, chunk: Chunk) -> None:
            """To each destination in turn, KV and then metadata. The status comes after all."""
            room, has_metadata = chunk.room, True
            for to in list(room.destinations.values()):
                if not await self.write_kv_to(to, chunk):
                    self.on_write_failed(room, to)
                    return
                if chunk.slot is not None:
                    has_metadata &= await self._write_metadata(to, chunk.slot)
            if chunk.slot is not None:
                self.end_delivery(room, has_metadata)

        def end_delivery(self, room: Room, ok: bool) -> None:
            room.is_delivered = ok
            if ok:
                self.send_status(room, ok=True)
            else:
                self.fail(room, "a write to decode failed")

        async def write_kv_to(self, to: Destinations, chunk: Chunk) -> bool:
            if not (to.heads and chunk.pages):
                return True
            target = cut(to.pages, chunk.first_page, chunk.end_page)
            self.ports.emit(WriteStarted(to.rid, to.sender.node, "kv", target))
            write = KVWrite(to.rid, chunk.pages, target, to.heads)
            ok = await self.ports.transport.write_kv(to.sender, write)
            self.ports.emit(WriteEnded(to.rid, to.sender.node, "kv", ok))
            return bool(ok)  # a timeout is taken for final

        async def _write_metadata(self, to: Destinations, slot: int) -> bool:
            if to.slot is None:
                return True
            self.ports.emit(WriteStarted(to.rid, to.sender.node, "metadata", ((to.slot, 1),)))
            ok = await self.ports.transport.write_metadata(to.sender, to.rid, slot, to.slot)
            self.ports.emit(WriteEnded(to.rid, to.sender.node, "metadata", ok))
            return bool(ok)

    class Receiver(KVReceiver):
        def map_ranks(self, dp_rank: int) -> list[Source]:
            """Every rank of the last stage that sends KV writes the metadata too."""
            last_stage = self.prefill.rank_at(self.prefill.pp_size - 1, 0, 0)
            return [
                replace(source, writes_metadata=source.rank >= last_stage and bool(source.heads))
                for source in super().map_ranks(dp_rank)
            ]
