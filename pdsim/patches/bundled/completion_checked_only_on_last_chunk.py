"""Chunks are written without waiting for each other, and each sends a notice when it lands.

Decode counts the notices only when one is marked as the last. If that one overtakes an earlier
chunk's, the count is short, and it is never taken again.
"""

from collections import Counter

from pdsim.patches import (
    Chunk,
    DecodeReq,
    DecodeScheduler,
    KVReceiver,
    KVSender,
    Note,
    Patch,
    PrefillReq,
    Transfer,
    cut,
)


class CompletionCheckedOnlyOnLastChunk(Patch):
    class Sender(KVSender):
        def setup(self) -> None:
            super().setup()
            self.chunks_posted: Counter[int] = Counter()  # by room

        def send(self, req: PrefillReq, end_page: int, is_last: bool) -> None:
            room, first = self.rooms[req.room], req.sent_pages
            if room.failure or (end_page == first and not is_last):
                return
            req.sent_pages = end_page
            room.chunks_out += 1
            self.chunks_posted[req.room] += 1
            pages, slot = cut(req.pages, first, end_page), req.slot if is_last else None
            write = self.post(
                Chunk(room, first, end_page, pages, slot), self.chunks_posted[req.room]
            )
            self.ports.host.spawn("write", write)

        async def post(self, chunk: Chunk, number: int) -> None:
            room = chunk.room
            metadata = [] if chunk.slot is None else self.start_metadata(room, chunk.slot)
            if await self.await_writes(room, "kv", self.start_kv(chunk)):
                values = room.number, 0 if chunk.slot is None else number
                for to in room.destinations.values():
                    self.scheduler.courier.post(to.sender, Note("chunk", room.rid, values=values))
            await self.await_writes(room, "metadata", metadata)
            room.chunks_out -= 1
            if room.failure:
                self.conclude(room)
            elif not room.chunks_out and room.rid in self.scheduler.queues["prefill.inflight"]:
                self.send_status(room, ok=True)
                room.is_delivered = True
            self.scheduler.wake()

    class Receiver(KVReceiver):
        def setup(self) -> None:
            super().setup()
            self.missing: Counter[int] = Counter()  # by room: chunks announced less chunks seen
            self.all_seen: set[int] = set()  # rooms

        def on_chunk(self, room: int, total: int) -> None:
            """`total` is 0 unless the chunk is its sender's last."""
            self.missing[room] += total - 1
            if total and not self.missing[room]:
                self.all_seen.add(room)

        def is_complete(self, transfer: Transfer) -> bool:
            return transfer.req.room in self.all_seen and super().is_complete(transfer)

        def close(self, req: DecodeReq) -> None:
            self.all_seen.discard(req.room)
            super().close(req)

    class Decode(DecodeScheduler):
        receiver: "CompletionCheckedOnlyOnLastChunk.Receiver"

        def on_note(self, note: Note) -> None:
            super().on_note(note)
            if note.name == "chunk":
                self.receiver.on_chunk(*note.values)


PATCH = CompletionCheckedOnlyOnLastChunk
