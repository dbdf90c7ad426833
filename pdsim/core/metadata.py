"""A metadata slot: what prefill writes to decode beside the KV, and its layout in bytes."""

import struct
import zlib

from pdsim.core.batch import TokenDetails
from pdsim.core.messages import Data

_ALIGNMENT_BYTES = 64  # RDMA is slow on anything smaller
MAX_TOP_LOGPROBS = 128
MAX_DRAFT_TOKENS = 16
_HEADER = struct.Struct("<Iq?iii")  # checksum, room, ended, and the three variable lengths


class Metadata(Data):
    room: int
    token: int
    ended: bool
    cached_tokens: int
    details: TokenDetails | None = None


class SlotLayout:
    """Each field is padded to 64 bytes. A checksum makes a half-written slot read as empty."""

    def __init__(self, hidden_bytes: int) -> None:
        sizes = {
            "header": _HEADER.size,
            "token": 4,
            "cached_tokens": 4,
            "logprob": 4,
            "top_logprobs": 4 * MAX_TOP_LOGPROBS,
            "top_tokens": 4 * MAX_TOP_LOGPROBS,
            "draft_probs": 4 * MAX_DRAFT_TOKENS,
            "draft_tokens": 4 * MAX_DRAFT_TOKENS,
            "hidden": hidden_bytes,
        }
        self.hidden_bytes = hidden_bytes
        self.offsets: dict[str, int] = {}
        self.slot_bytes = 0
        for field, size in sizes.items():
            self.offsets[field] = self.slot_bytes
            self.slot_bytes += max(1, -(-size // _ALIGNMENT_BYTES)) * _ALIGNMENT_BYTES

    def pack(self, metadata: Metadata | None) -> bytes:
        slot = bytearray(self.slot_bytes)
        if metadata is None:
            return bytes(slot)
        details = metadata.details or TokenDetails()
        top, draft, hidden = len(details.top_tokens), len(details.draft_tokens), len(details.hidden)
        if top > MAX_TOP_LOGPROBS or draft > MAX_DRAFT_TOKENS or hidden > self.hidden_bytes:
            raise ValueError(f"{top} logprobs, {draft} drafts and {hidden} bytes overflow a slot")
        for field, code, values in (
            ("token", "i", (metadata.token,)),
            ("cached_tokens", "i", (metadata.cached_tokens,)),
            ("logprob", "f", (details.logprob,)),
            ("top_logprobs", "f", details.top_logprobs),
            ("top_tokens", "i", details.top_tokens),
            ("draft_probs", "f", details.draft_probs),
            ("draft_tokens", "i", details.draft_tokens),
            ("hidden", "B", details.hidden),
        ):
            struct.pack_into(f"<{len(values)}{code}", slot, self.offsets[field], *values)
        top = top if metadata.details else -1
        _HEADER.pack_into(slot, 0, 0, metadata.room, metadata.ended, top, draft, hidden)
        struct.pack_into("<I", slot, 0, _checksum(bytes(slot)))
        return bytes(slot)

    def unpack(self, slot: bytes) -> Metadata | None:
        checksum, room, ended, top, draft, hidden = _HEADER.unpack_from(slot)
        if checksum != _checksum(slot):
            return None

        def ints(field: str, count: int) -> tuple[int, ...]:
            return struct.unpack_from(f"<{count}i", slot, self.offsets[field])

        def floats(field: str, count: int) -> tuple[float, ...]:
            return struct.unpack_from(f"<{count}f", slot, self.offsets[field])

        details = None
        if top >= 0:
            details = TokenDetails(
                floats("logprob", 1)[0],
                floats("top_logprobs", top),
                ints("top_tokens", top),
                floats("draft_probs", draft),
                ints("draft_tokens", draft),
                slot[self.offsets["hidden"] :][:hidden],
            )
        return Metadata(room, ints("token", 1)[0], ended, ints("cached_tokens", 1)[0], details)


def _checksum(slot: bytes) -> int:
    return zlib.crc32(slot[4:]) | 1  # never 0, so a zeroed slot is empty
