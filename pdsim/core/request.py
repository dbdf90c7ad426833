"""A request, and the workload that a client draws requests from."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from msgspec import Struct, field

Spans = tuple[tuple[int, int], ...]

# A request's samples run apart, each under a `rid`: the request's id, with the sample on top.
_SAMPLE_SHIFT = 40
_ADAPTER_SHIFT = 48  # above any stream


class Request(Struct, frozen=True, array_like=True, gc=False, omit_defaults=True):
    """A prompt is a path through a tree of token streams, so it need not list its tokens.

    Each span is `(stream, end)`: up to position `end`, the tokens are those of that stream. A
    stream leaves its parent at one place only, so a stream and a position name a whole prefix:
    two prompts share their first n tokens exactly when position n - 1 lies on the same stream.
    Streams are not negative, and ends rise.
    """

    id: int
    spans: Spans
    input_tokens: int
    output_tokens: int  # where the model will stop; the scheduler must not look
    max_new_tokens: int
    samples: int = 1
    reject_first_token: bool = False
    # A factory keeps it in the encoding, so only the fields after it drop out of a digest.
    input_ids: tuple[int, ...] | None = field(default_factory=lambda: None)
    adapter: int = 0  # LoRA's; 0 is the base model
    priority: int = 0  # the higher goes first

    def adapted_spans(self) -> Spans:
        """The same tokens have other KV under another adapter."""
        salt = self.adapter << _ADAPTER_SHIFT
        return tuple([(stream + salt, end) for stream, end in self.spans]) if salt else self.spans

    def token_ids(self, start: int, end: int, vocab_size: int) -> list[int]:
        if self.input_ids is not None:
            return list(self.input_ids[start:end])
        tokens: list[int] = []
        for stream, span_end in self.spans:
            positions = range(start + len(tokens), min(end, span_end))
            tokens += [_stream_token(stream, position) % vocab_size for position in positions]
        return tokens


class Arrival(Struct, frozen=True, gc=False):
    at_ns: int
    request: Request


class Workload(Protocol):
    """Serves one run."""

    @property
    def total(self) -> int | None:
        """How many requests there will be, if that is known."""

    def arrivals(self) -> Iterator[Arrival]:
        """The requests that wait for no other, in order of time."""

    def follow_ups(self, request_id: int, now_ns: int) -> list[Arrival]:
        """The requests that the end of this one sets off, whatever its outcome."""


def sample_rid(request_id: int, sample: int) -> int:
    return request_id | sample << _SAMPLE_SHIFT


def request_of(rid: int) -> int:
    return rid & ((1 << _SAMPLE_SHIFT) - 1)


def sample_of(rid: int) -> int:
    return rid >> _SAMPLE_SHIFT


def rid_text(rid: int) -> str:
    sample = sample_of(rid)
    return f"{request_of(rid)}" + (f" sample {sample}" if sample else "")


def rid_label(rid: int) -> str:
    return f"request {rid_text(rid)}"


def rids_label(rids: Iterable[int]) -> str:
    return f"requests [{', '.join(map(rid_text, rids))}]"


def batch_label(kind: str, rows: Iterable[tuple[int, int, int]]) -> str:
    told = ", ".join(f"({rid_text(rid)}, {start}, {count})" for rid, start, count in rows)
    return f"a {kind} batch of (request, start, tokens) [{told}]"


def _stream_token(stream: int, position: int) -> int:
    mixed = ((stream + 1) * 0x9E3779B1 + position * 0x85EBCA6B) & 0xFFFFFFFF
    return ((mixed ^ mixed >> 15) * 0xC2B2AE35 & 0xFFFFFFFF) >> 8
