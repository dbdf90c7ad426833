"""Under pull, a prompt needs only a slot to leave the bootstrap queue, so few are worth a vote."""

from itertools import islice

from pdsim.engine.req import PrefillReq
from pdsim.engine.transfer.pull_holder import KVHolder

_REFUSALS_KEPT = 32  # for a finding to quote


class ShortBallots(KVHolder):
    def worth_polling(self, bootstrap: dict[int, PrefillReq]) -> list[PrefillReq]:
        if self.ports.pp.size > 1:  # any number of slots may be freed before the verdict
            return super().worth_polling(bootstrap)
        return list(islice(bootstrap.values(), self.scheduler.kv.slots.free + _REFUSALS_KEPT))
