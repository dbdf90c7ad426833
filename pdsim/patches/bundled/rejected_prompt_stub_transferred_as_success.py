"""Prefill turns a prompt down by cutting it to one token, and then queues it like any other.

That token's KV is sent and reported as a success. Decode allocated for the whole prompt.
"""

from pdsim.patches import Generate, Patch, PrefillScheduler, replace


class RejectedPromptStubTransferredAsSuccess(Patch):
    class Prefill(PrefillScheduler):
        def on_generate(self, leg: Generate) -> None:
            if self.screen(self.make_req(leg)):
                stub = replace(leg.request, input_tokens=1, max_new_tokens=1)
                leg = replace(leg, request=stub)
            super().on_generate(leg)


PATCH = RejectedPromptStubTransferredAsSuccess
