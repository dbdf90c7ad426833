"""What goes into a forward pass, and what comes out."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from pdsim.core.messages import Ballot, Data, Message
from pdsim.core.pages import Pages
from pdsim.core.request import Request

LAST_SAMPLED = -1


class TokenDetails(Data):
    """What travels to decode beside the first token."""

    logprob: float = 0.0
    top_logprobs: tuple[float, ...] = ()
    top_tokens: tuple[int, ...] = ()
    draft_probs: tuple[float, ...] = ()
    draft_tokens: tuple[int, ...] = ()
    hidden: bytes = b""


def details_of(token: int) -> TokenDetails:
    """What stands for a real model's. It fills every field, with values exact in float32."""
    return TokenDetails(
        logprob=-token / 4096,
        top_logprobs=(-token / 4096, -8.0),
        top_tokens=(token, token + 1),
        draft_probs=(0.5, 0.25),
        draft_tokens=(token + 2, token + 3),
        hidden=token.to_bytes(4, "little"),
    )


class PageCopy(Data):
    """Made on the stream, once the row's positions before `position` are computed."""

    position: int
    source: Pages
    target: Pages


class Extras(Struct, array_like=True, gc=False):
    """What the features that are on tell a pass about one row."""

    window: Pages = ()  # a ring: the sequence's page i is at place i modulo its length
    state: Pages = ()
    copies: tuple[PageCopy, ...] = ()
    adapter_slot: int = 0
    loads_adapter: bool = False  # its request's adapter goes into that slot first
    follows_a_step: bool = False  # `start` counts the drafts that the step before may reject
    draft_input: TokenDetails | None = None  # for its first speculative step


class Row(Data):
    """Computes positions `start` to `start + count` and attends over all before them.

    Position p lives in `pages` at offset p, which may run past the last position.
    """

    rid: int
    request: Request
    pages: Pages
    start: int
    count: int
    # Decode's input. Under overlap the host does not know it yet: LAST_SAMPLED stands for what
    # the previous decode batch sampled for this rid.
    token: int = LAST_SAMPLED
    extras: Extras | None = None

    @property
    def samples_a_token(self) -> bool:
        return self.start + self.count >= self.request.input_tokens

    @property
    def ends(self) -> bool:
        """Whether the token that it samples is the end of the sequence."""
        return self.ends_after(self.count)

    @property
    def has_own_draft_input(self) -> bool:
        """After its first speculative step, a request's hidden state stays on the device."""
        if self.start != self.request.input_tokens:
            return True
        return bool(self.extras and self.extras.draft_input == details_of(self.token))

    def ends_after(self, count: int) -> bool:
        return self.start + count + 1 >= self.request.input_tokens + self.request.output_tokens

    def settled(self, rejected_before: int) -> "Row":
        """A speculative step where it really starts, which only the device knows in time."""
        if self.extras and self.extras.follows_a_step:
            return replace(self, start=self.start - rejected_before)
        return self


class Batch(Data):
    kind: Literal["prefill", "decode", "mixed", "idle"]  # mixed: decode's rows, then prefill's
    rows: list[Row]
    dp_tokens: tuple[int, ...] = ()  # under DP attention, each attention group's token count
    hidden: bytes = b""  # from the previous pipeline stage

    def unmixed(self) -> tuple["Batch", "Batch"]:
        """The decode step and the prefill that a mixed batch consists of."""
        steps = sum([row.start >= row.request.input_tokens for row in self.rows])
        return Batch("decode", self.rows[:steps]), Batch("prefill", self.rows[steps:])


class Output(Data):
    """Every rank of the last stage gets the same tokens. Other stages give `hidden` alone."""

    # One for each row, though a middle chunk's means nothing. Empty for a simulated decode
    # step of a model whose tokens are not computed.
    tokens: list[int]
    ended: list[int]  # rids
    details: list[TokenDetails] | None = None  # one for each prefill row
    hidden: bytes = b""
    accepted: list[int] = []  # by a speculative step: how many of `tokens` each row has


class Turn(Data):
    """What a pipeline stage hands to the next, round the ring."""

    messages: list[Message] = []
    verdicts: list[Ballot] = []  # agreed by every stage, for every stage to apply
    ballots: list[Ballot] = []  # still gathering votes
    sampled: Output | None = None  # of the batch that has been through every stage
    hidden: bytes = b""


class Horizon(Data):
    """An offer to repeat the decode step just launched, with nothing else changing."""

    steps: int
    overlapped: bool


class Cadence(Data):
    """When a row of steps gave their tokens: each gap is `growth_ns` longer than the last."""

    first_ns: int
    gap_ns: int
    growth_ns: int

    def token_ns(self, step: int) -> int:
        return self.first_ns + step * self.gap_ns + self.growth_ns * (step * (step - 1) // 2)


class MultiStepOutput(Data):
    """The world took up a horizon: `steps` more were launched, and as many results came in."""

    steps: int
    tokens: list[int]  # step by step, then row by row; empty where tokens are not computed
    cadence: Cadence
