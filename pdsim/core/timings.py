"""What calibration measures, before any fit. `pdsim calibrate` stores it beside the profile."""

from typing import Literal

from msgspec import Struct, field

from pdsim.core.keys import Count, Keys, NonNegative, Positive, Role, Size


class BatchTiming(Struct, frozen=True, array_like=True):
    """A forward pass over requests of one shape. A decode request has one new token."""

    kind: Role
    batch_size: Size
    new_tokens: Size
    cached_tokens: Count
    time_ms: Positive
    launch_ms: NonNegative | None = None  # the host's share, which work already queued hides
    # `step`: with the host's work for it. `client`: through a server, which may cut it in chunks.
    clock: Literal["device", "step", "client"] = "device"


class WriteTiming(Struct, frozen=True, array_like=True):
    """A request's KV and its metadata."""

    size_bytes: Size
    pieces: Size
    time_ms: Positive
    card_ms: float | None = None  # by which it lengthened decode's steps on a shared card


class TransportTimings(Keys):
    message_us: NonNegative
    writes: list[WriteTiming]
    idle_card_ms: Positive | None = None  # the first of them, while nobody has the shared card


class AllReduceTiming(Struct, frozen=True, array_like=True):
    ranks: Size
    algorithm: str
    size_bytes: Size
    time_us: Positive


class Device(Keys):
    name: str
    count: Size = 1
    memory_gb: Positive | None = None
    compute_capability: tuple[Count, Count] | None = None


class Timings(Keys, kw_only=True):
    """Whatever is None or empty was not measured, and keeps the base profile's value."""

    version: Literal[1] = 1
    source: str
    batches: list[BatchTiming]
    backend: Literal["cpu", "gpu"] | None = None  # None: another engine
    date: str = ""
    software: str = ""
    device: Device | None = None
    model_shape: str = ""
    tp_size: Size | None = None
    token_multiple: Size = 1  # to which the executor pads a prefill
    tick_us: NonNegative | None = None
    turn_us: NonNegative | None = None
    host_copy_gb_per_s: Positive | None = None
    transports: dict[str, TransportTimings] = field(default_factory=dict)
    all_reduces: list[AllReduceTiming] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
