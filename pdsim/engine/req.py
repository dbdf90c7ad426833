"""One rank's record of one request."""

from pdsim.core.batch import LAST_SAMPLED
from pdsim.core.messages import Generate
from pdsim.core.pages import Pages
from pdsim.engine.radix import Node

# When, what it lacked, and the numbers that go into those words.
Refusal = tuple[int, str, tuple[int, ...]]


class Req:
    def __init__(self, leg: Generate) -> None:
        self.leg = leg
        self.rid = leg.rid
        self.room = leg.room
        self.request = leg.request
        self.input_tokens = leg.request.input_tokens
        self.max_new_tokens = leg.request.max_new_tokens
        self.queue = ""
        self.slot: int | None = None
        self.pages: Pages = ()
        self.capacity_tokens = 0  # what its pages can hold
        self.node: Node | None = None  # its lock in the prefix cache
        self.host_copy: object | None = None
        self.refusal: Refusal | None = None  # the latest, since it entered its queue
        self.kv_tokens = 0  # positions that are cached, received or launched
        self.cached_tokens = 0


class PrefillReq(Req):
    def __init__(self, leg: Generate) -> None:
        super().__init__(leg)
        self.order = 0  # of arrival on this rank
        self.sent_pages = 0


class DecodeReq(Req):
    def __init__(self, leg: Generate) -> None:
        super().__init__(leg)
        self.final_kv_tokens = 0  # `kv_tokens` once its last allowed token has been launched
        self.next_input = LAST_SAMPLED
        self.last_token = 0

    @property
    def output_tokens(self) -> int:
        """So far, counting one that is still in flight."""
        return self.kv_tokens - self.input_tokens + 1
