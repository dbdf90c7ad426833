"""H3: decode's intake leaves out the reserve that admission will charge.

A prompt that fits the pool only without its reserve stays at the head of the queue for good.
"""

from pdsim.patches import DecodeReq, DecodeScheduler, Generate, Patch

_SPARE_TOKENS = 5


class IntakeIgnoresDecodeReserve(Patch):
    class Decode(DecodeScheduler):
        def longest_request_tokens(self) -> int:
            return min(self.deployment.model.context_length, self.pool_tokens) - 1

        def make_req(self, leg: Generate) -> DecodeReq:
            req = super().make_req(leg)
            room_tokens = self.longest_request_tokens() - req.input_tokens - 1
            req.max_new_tokens = min(req.max_new_tokens, room_tokens)
            return req

        def screen(self, req: DecodeReq) -> str | None:
            limit = self.longest_request_tokens() - _SPARE_TOKENS
            if req.input_tokens >= limit:
                return f"a prompt must be shorter than {limit} tokens"
            return None


PATCH = IntakeIgnoresDecodeReserve
