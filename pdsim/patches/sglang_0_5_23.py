"""SGLang 0.5.23 with Mooncake: H2 and H3 remain, and H1 needs a write that is 30 s late."""

from pdsim.messages import Address
from pdsim.patches import DecodeReq, DecodeScheduler, KVPoll
from pdsim.patches.bundled.h2_transfers_unpolled_while_retracted import (
    TransfersUnpolledWhileRetracted,
)
from pdsim.patches.bundled.h3_intake_ignores_decode_reserve import IntakeIgnoresDecodeReserve
from pdsim.patches.bundled.one_failure_blacklists_session_forever import (
    OneFailureBlacklistsSessionForever,
)
from pdsim.patches.bundled.preallocation_starves_last_running_request import (
    PreallocationStarvesLastRunningRequest,
)
from pdsim.patches.bundled.router_leaves_other_leg import RouterLeavesOtherLeg

_DEFERRED_RELEASE_NS = 30_000_000_000
_SESSION_PROBE_NS = 30_000_000_000


class SGLang0523(
    TransfersUnpolledWhileRetracted,
    IntakeIgnoresDecodeReserve,
    OneFailureBlacklistsSessionForever,
    PreallocationStarvesLastRunningRequest,
    RouterLeavesOtherLeg,
):
    class DecodeRelease(DecodeScheduler):
        def setup(self) -> None:
            super().setup()
            self.held_since_ns: dict[int, int] = {}

        def hold(self, req: DecodeReq) -> None:
            self.held_since_ns[req.rid] = self.host.now_ns()
            super().hold(req)

        def poll_settled(self, req: DecodeReq) -> int:
            """The time limit frees the pages without proof that the writes are over."""
            if self.is_due(self.held_since_ns[req.rid] + _DEFERRED_RELEASE_NS):
                return KVPoll.SUCCESS
            return super().poll_settled(req)

        def forget(self, req: DecodeReq) -> None:
            self.held_since_ns.pop(req.rid, None)
            super().forget(req)

        async def poll_handshakes(self) -> None:
            if not self.retracted:
                await super().poll_handshakes()

        def grow_survivors(self) -> None:
            if self.memory.step_fits():
                self.memory.grow()
            else:
                [last] = self.running.values()
                self.fail(last, "failed", "out of memory, with no other request to retract")

    class SenderRelease(OneFailureBlacklistsSessionForever.Sender):
        def is_denied(self, session: Address) -> bool:
            """A probe restores the session."""
            since_ns = self.denied_since_ns.get(session)
            if since_ns is not None and self.ports.host.now_ns() >= since_ns + _SESSION_PROBE_NS:
                del self.denied_since_ns[session]
            return super().is_denied(session)


PATCH = SGLang0523
