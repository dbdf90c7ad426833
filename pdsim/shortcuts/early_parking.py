"""A rank parks straight after a change, where it can tell that the next iteration is idle."""

from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.prefill import PrefillScheduler
from pdsim.engine.transfer.push_sender import KVSender

# What the iteration that is skipped would call. One that a patch replaces must get its turn.
_ANY_LOOP = (
    "intake read_inbox share poll_queues vote poll schedule next_batch dp_sync token_count rest "
    "is_due times_out fail_transfer check_invariants"
)
PREFILL_PIECES = frozenset(
    f"{_ANY_LOOP} expire_orphans poll_bootstrap nominate worth_polling poll_inflight "
    "apply_inflight".split()
)
DECODE_PIECES = frozenset(
    f"{_ANY_LOOP} poll_transfer is_complete metadata commit full_requests next_step launch "
    "finish_oldest finish steps_in_flight note_tokens".split()
)


class PrefillEarlyParking(PrefillScheduler):
    def is_caught_up(self) -> bool:
        sender = self.sender
        if self.waiting or self.quarantine or self.in_flight or self.batcher.chunked:
            return False
        if not isinstance(sender, KVSender) or sender.needs_poll or self.ports.pp.size > 1:
            return False
        return not any(map(sender.failure_of, self.inflight.values()))


class DecodeEarlyParking(DecodeScheduler):
    def is_caught_up(self) -> bool:
        if self.prealloc or self.waiting or self.retracted or self.quarantine or self.finishing:
            return False
        if self.deployment.decode_prefills:
            return False
        return len(self.running) == self.last_batch_size
