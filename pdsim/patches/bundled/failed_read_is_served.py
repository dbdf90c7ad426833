"""The failure of a read never reaches the scheduler, which takes the transfer for finished."""

from pdsim.patches import KVReader, Patch, Read


class FailedReadIsServed(Patch):
    class Reader(KVReader):
        def on_read_failed(self, read: Read) -> None:
            pass


PATCH = FailedReadIsServed
