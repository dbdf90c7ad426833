"""Decode ticks off a transfer's chunks by number, in one set, without noting who sent them.

Every pipeline stage numbers its chunks from zero, so one stage's are enough to fill the set.
"""

from collections import Counter, defaultdict

from pdsim.patches import (
    Chunk,
    DecodeReq,
    DecodeScheduler,
    KVReceiver,
    KVSender,
    Note,
    Patch,
    Transfer,
)


class ChunkIdsCollideAcrossPpSenders(Patch):
    class Sender(KVSender):
        def setup(self) -> None:
            super().setup()
            self.chunks_sent: Counter[int] = Counter()  # by room

        async def write_chunk(self, chunk: Chunk) -> None:
            await super().write_chunk(chunk)
            room = chunk.room
            values = (room.number, self.chunks_sent[room.number], int(chunk.slot is not None))
            self.chunks_sent[room.number] += 1
            if not room.failure:
                for to in room.destinations.values():
                    self.scheduler.courier.post(to.sender, Note("chunk", room.rid, values=values))

        def close(self, number: int) -> None:
            del self.chunks_sent[number]
            super().close(number)

    class Receiver(KVReceiver):
        def setup(self) -> None:
            super().setup()
            self.received: defaultdict[int, set[int]] = defaultdict(set)  # by room
            self.expected: dict[int, int] = {}

        def on_chunk(self, room: int, number: int, is_last: int) -> None:
            if room in self.transfers:
                self.received[room].add(number)
                if is_last:
                    self.expected[room] = number + 1

        def is_complete(self, transfer: Transfer) -> bool:
            room = transfer.req.room
            has_all = len(self.received[room]) == self.expected.get(room)
            return has_all and self.metadata(transfer.req) is not None

        def close(self, req: DecodeReq) -> None:
            self.received.pop(req.room, None)
            self.expected.pop(req.room, None)
            super().close(req)

    class Decode(DecodeScheduler):
        receiver: "ChunkIdsCollideAcrossPpSenders.Receiver"

        def on_note(self, note: Note) -> None:
            super().on_note(note)
            if note.name == "chunk":
                self.receiver.on_chunk(*note.values)


PATCH = ChunkIdsCollideAcrossPpSenders
