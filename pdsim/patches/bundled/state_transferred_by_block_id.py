"""The transfer finds a request's state by its first block, though states have their own slots."""

from pdsim.patches import KVMemory, Patch, Placement, Req


class StateTransferredByBlockId(Patch):
    class Memory(KVMemory):
        def placement(self, req: Req) -> Placement:
            states = self.space.state
            index = req.pages[0][0] % states.count if req.pages else 0
            return Placement(tail=((states.first + index, 1),))


PATCH = StateTransferredByBlockId
