"""The keys that every flag-protocol scenario has."""

from typing import Annotated, Any, Literal, dataclass_transform

from msgspec import Meta, Struct, field

from pdsim.core.keys import Count, Keys, Size

Ranks = Annotated[int, Meta(ge=1, le=64)]
Nanoseconds = Annotated[int, Meta(ge=0, le=10**12)]


class Latency(Keys):
    """The timing of `run`. `check` tries every timing."""

    step_ns: Annotated[int, Meta(ge=1, le=10**12)] = 100
    store_ns: Nanoseconds = 700  # from issuing a store to its landing
    jitter_ns: Nanoseconds = 200  # the most that is added to either, drawn from the seed
    tear_ns: Nanoseconds = 0  # the most that is added to each word of a store on its own


class Delay(Keys):
    """Slows one step of one actor. An actor's steps are numbered from 0."""

    actor: str
    step: Count
    stall_ns: Nanoseconds = 0  # before the step
    land_ns: Nanoseconds = 0  # before its stores land


class Turn(Keys):
    """One entry of a forced order: the actor's next step, or the landing of an earlier one."""

    actor: str
    does: str = ""  # for the reader; a replay goes by position
    choice: Count = 0
    late: bool = False  # the step's stores stay in flight until a later turn lands them
    lands: Count | None = None  # the number of the actor's step whose stores land
    parts: tuple[Count, ...] | None = None  # which words of that store; null: all that remain


@dataclass_transform(frozen_default=True)
class ProtocolScenario(
    Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, tag_field="kind"
):
    version: Literal[1] = 1
    description: str = ""
    source: str = ""
    seed: Count = 0
    patches: tuple[str, ...] = ()
    memory_model: Literal["weak", "sc"] = "weak"
    tearing: Literal["word", "none"] = "word"
    ignore: tuple[Literal["deadlock", "corruption", "crash"], ...] = ()
    max_states: Size = 2_000_000
    max_memory_mb: Size = 1000
    latency: Latency = Latency()
    delays: tuple[Delay, ...] = ()
    schedule: tuple[Turn, ...] = ()
    # The keys to change so that a known finding goes away.
    repair: dict[str, Any] = field(default_factory=dict)
