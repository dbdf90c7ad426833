"""The `faults` list of a scenario."""

from typing import Annotated, Literal

from msgspec import Meta

from pdsim.core.keys import Count, Keys, NonNegative, Positive, Role, Size


class Anchor(Keys):
    """A protocol point, such as `decode.transfer`, reached by a request on a rank."""

    point: str
    request: Count | None = None  # None: any
    rank: Count | None = None
    visit: Size = 1


class BaseFault(Keys, tag_field="kind", kw_only=True):
    """A fault starts `after_ms` after its anchor is reached, or else after `at_s`."""

    at_s: NonNegative = 0
    when: Anchor | None = None
    after_ms: NonNegative = 0


class ReplicaFault(BaseFault, kw_only=True):
    role: Role
    replica: Count = 0


class RankFault(ReplicaFault, kw_only=True):
    rank: Count | None = None  # None: every rank of the replica


class Abort(BaseFault, tag="abort", kw_only=True):
    """The client gives up."""

    request: Count


class DelayLeg(BaseFault, tag="delay_leg", kw_only=True):
    request: Count
    role: Role
    by_ms: Positive


class LoseLeg(BaseFault, tag="lose_leg", kw_only=True):
    request: Count
    role: Role


class RefuseLeg(BaseFault, tag="refuse_leg", kw_only=True):
    """The server answers with an error after `by_ms`, and its scheduler never has the request."""

    request: Count
    role: Role
    by_ms: NonNegative = 0


class MessageFault(BaseFault, kw_only=True):
    message: str  # one of the life cycle's, or a patch's own
    request: Count | None = None
    rank: Count | None = None  # of the receiver


class DelayMessage(MessageFault, tag="delay_message", kw_only=True):
    """Later messages between the same two ranks wait behind it, as on a socket."""

    by_ms: Positive


class LoseMessage(MessageFault, tag="lose_message", kw_only=True):
    """Each sender's first matching message never arrives."""


class DuplicateMessage(MessageFault, tag="duplicate_message", kw_only=True):
    """Each sender's first matching message is sent again `by_ms` later, as a retry would be."""

    by_ms: NonNegative = 0


class WriteFault(BaseFault, kw_only=True):
    part: Literal["kv", "metadata"] = "kv"
    request: Count | None = None
    rank: Count | None = None  # of the writer
    to_rank: Count | None = None


class DelayWrite(WriteFault, tag="delay_write", kw_only=True):
    part: Literal["kv", "metadata", "host"] = "kv"  # type: ignore[assignment]
    by_ms: Positive
    chunk: Size | None = None  # only a request's nth write to that rank, so that the next can pass


class TimeoutWrite(WriteFault, tag="timeout_write", kw_only=True):
    """The first matching write reports a timeout at once, and lands `by_ms` later all the same."""

    by_ms: Positive


class FailWrite(WriteFault, tag="fail_write", kw_only=True):
    """The first matching write fails."""


class FailLookup(BaseFault, tag="fail_lookup", kw_only=True):
    times: Size = 1
    rank: Count | None = None  # of the decode rank that asks


class Pause(RankFault, tag="pause", kw_only=True):
    for_ms: Positive


class Slow(RankFault, tag="slow", kw_only=True):
    """Each iteration takes `by_ms` longer."""

    by_ms: Positive
    for_ms: Positive


class ClockSkew(RankFault, tag="clock_skew", kw_only=True):
    """The clock steps forward."""

    by_ms: Positive


class ClockDrift(RankFault, tag="clock_drift", kw_only=True):
    """From now on the clock runs fast, or slow if `percent` is negative."""

    percent: Annotated[float, Meta(ge=-50, le=1000)]


class FullSocket(RankFault, tag="full_socket", kw_only=True):
    """The other side's sends to this rank find no room."""

    for_ms: Positive


class Partition(ReplicaFault, tag="partition", kw_only=True):
    """The replica is cut off from the other side, but not from the router."""

    for_ms: Positive


class Crash(ReplicaFault, tag="crash", kw_only=True):
    restart_after_ms: NonNegative | None = None


class FlushCache(ReplicaFault, tag="flush_cache", kw_only=True):
    pass


class HealthCheck(ReplicaFault, tag="health_check", kw_only=True):
    pass


class BlockingSends(BaseFault, tag="blocking_sends", kw_only=True):
    """A send between pipeline stages returns only once it has been received."""


class FirePoint(BaseFault, tag="fire_point", kw_only=True):
    """A patch's own fault point answers yes, once."""

    point: str
    request: Count | None = None
    rank: Count | None = None


Fault = (
    Abort
    | DelayLeg
    | LoseLeg
    | DelayMessage
    | DelayWrite
    | FailWrite
    | FailLookup
    | Pause
    | Slow
    | ClockSkew
    | FullSocket
    | Partition
    | Crash
    | FlushCache
    | HealthCheck
    | BlockingSends
    | FirePoint
    | RefuseLeg
    | LoseMessage
    | DuplicateMessage
    | TimeoutWrite
    | ClockDrift
)
