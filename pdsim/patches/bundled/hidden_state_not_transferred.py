"""Decode ignores the hidden state in the metadata slot, so its first drafts rest on nothing."""

from pdsim.patches import DecodeReq, Metadata, Patch, Speculation, replace


class HiddenStateNotTransferred(Patch):
    class Drafter(Speculation):
        def take_draft_input(self, req: DecodeReq, metadata: Metadata) -> None:
            super().take_draft_input(req, replace(metadata, details=None))


PATCH = HiddenStateNotTransferred
