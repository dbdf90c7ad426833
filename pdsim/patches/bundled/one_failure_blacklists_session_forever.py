"""Prefill never writes again to a decode rank after one write to it has failed.

Only a restart, which gives the rank a new address, gets it off the list.
"""

from pdsim.patches import Address, Chunk, Destinations, KVSender, Patch, Room


class OneFailureBlacklistsSessionForever(Patch):
    class Sender(KVSender):
        def setup(self) -> None:
            super().setup()
            self.denied_since_ns: dict[Address, int] = {}

        def on_write_failed(self, room: Room, to: Destinations) -> None:
            self.denied_since_ns.setdefault(to.sender, self.ports.host.now_ns())
            super().on_write_failed(room, to)

        def is_denied(self, session: Address) -> bool:
            return session in self.denied_since_ns

        async def write_chunk(self, chunk: Chunk) -> None:
            for to in chunk.room.destinations.values():
                if self.is_denied(to.sender):
                    chunk.room.failure = "the decode session is on the deny list"
                    self.on_write_failed(chunk.room, to)
                    return
            await super().write_chunk(chunk)


PATCH = OneFailureBlacklistsSessionForever
