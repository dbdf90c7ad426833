"""Nothing renews the lease of a request that decode has yet to admit, so a surge fails it."""

from pdsim.patches import KVReader, Patch, Read


class LeaseNotRenewedWhileQueued(Patch):
    class Reader(KVReader):
        def wants_lease(self, read: Read) -> bool:
            return read.is_started and super().wants_lease(read)


PATCH = LeaseNotRenewedWhileQueued
