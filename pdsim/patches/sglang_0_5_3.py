"""SGLang 0.5.3 with Mooncake: hazards H1 to H11, and the later reports that it already had."""

from pdsim.engine.sender import Room
from pdsim.events import PREFILL_FORWARD
from pdsim.messages import Destinations
from pdsim.patches import (
    DecodeMemory,
    DecodeReq,
    DecodeScheduler,
    KVSender,
    PrefillReq,
    PrefillScheduler,
)
from pdsim.patches.bundled.abort_misses_retracted_queue import AbortMissesRetractedQueue
from pdsim.patches.bundled.h2_transfers_unpolled_while_retracted import (
    TransfersUnpolledWhileRetracted,
)
from pdsim.patches.bundled.h3_intake_ignores_decode_reserve import IntakeIgnoresDecodeReserve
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
from pdsim.patches.bundled.one_failure_blacklists_session_forever import (
    OneFailureBlacklistsSessionForever,
)
from pdsim.patches.bundled.preallocation_starves_last_running_request import (
    PreallocationStarvesLastRunningRequest,
)
from pdsim.patches.bundled.router_leaves_other_leg import RouterLeavesOtherLeg
from pdsim.patches.bundled.stale_rank_ports_after_prefill_restart import (
    StaleRankPortsAfterPrefillRestart,
)


class SGLang053(
    TransfersUnpolledWhileRetracted,  # H2
    IntakeIgnoresDecodeReserve,  # H3
    AbortUnseenInReadyPrealloc,  # H4
    MetadataSlotLeakOnWaitingQueueAbort,  # H5
    FailedLookupLiftedToReady,  # H6, and with it H11
    PrefillFreesPagesUnderQueuedChunks,  # H7
    LateMessagesRecreateRooms,  # H8, and with it H1
    FirstStageDecidesBootstrapAlone,  # H9
    FlushIgnoresTransfers,  # H10
    AbortMissesRetractedQueue,
    OneFailureBlacklistsSessionForever,
    PreallocationStarvesLastRunningRequest,
    StaleRankPortsAfterPrefillRestart,
    RouterLeavesOtherLeg,
):
    class PrefillRelease(PrefillScheduler):
        def abort(self, req: PrefillReq) -> None:
            """Once its first chunk is launched, an abort only sets a flag that nothing reads."""
            if req.queue != PREFILL_FORWARD:
                super().abort(req)

    class DecodeRelease(DecodeScheduler):
        def abort(self, req: DecodeReq) -> None:
            """Two of the patches above change this, each for its own queue."""
            super().abort(req)

        async def poll_handshakes(self) -> None:
            if not self.retracted:
                await super().poll_handshakes()

    class MemoryRelease(DecodeMemory):
        def resume_need(self, req: DecodeReq) -> int:
            """Its reserve counts even where the two together exceed the pool."""
            tokens = req.kv_tokens + 1
            return max(tokens + self.reserved_tokens, self.round_up(tokens))

    class SenderRelease(KVSender):
        def on_write_failed(self, room: Room, to: Destinations) -> None:
            """Both patches apply: the session is denied, and that one rank is told."""
            super().on_write_failed(room, to)


PATCH = SGLang053
