"""The keys of an all-reduce scenario. docs/protocols.md explains each."""

from typing import Annotated, Literal

from msgspec import Meta

from pdsim.core.keys import Keys
from pdsim.scenario.protocol_keys import ProtocolScenario, Ranks

Algorithm = Literal[
    "lamport-one-shot",
    "lamport-two-shot",
    "phase-two-shot",
    "counter-one-shot",
    "counter-two-shot",
    "signal-pad-one-shot",
    "signal-pad-two-shot",
    "flag-one-shot",
]
Dtype = Literal["bf16", "fp16", "fp32"]
Inputs = Literal["distinct", "signed-zeros", "positive-zeros", "subnormals", "mixed"]
InitStep = Literal["fill", "zero_flags", "reset_control", "device_sync", "blocking_copy", "barrier"]
Packets = Annotated[int, Meta(ge=1, le=4096)]
Blocks = Annotated[int, Meta(ge=1, le=8)]
Grid = Blocks | tuple[Blocks, ...]  # for all ranks, or rank by rank
Stream = Annotated[int, Meta(ge=0, le=7)]


class CallKeys(Keys):
    """A call that differs from the scenario's defaults in more than its size."""

    packets: Packets | None = None  # default: 1
    bytes: Annotated[int, Meta(ge=1, le=65536)] | None = None  # instead of `packets`
    algorithm: Algorithm | None = None
    blocks: Grid | None = None
    stream: Stream = 0
    graph: str | None = None  # the first call of a graph captures it, and every one replays it


Calls = tuple[Packets | CallKeys | Literal["checkpoint", "restore"], ...]


class AllReduceScenario(ProtocolScenario, tag="allreduce", frozen=True):
    algorithm: Algorithm = "lamport-one-shot"
    ranks: Ranks = 2
    dtype: Dtype = "bf16"
    calls: Annotated[Calls, Meta(min_length=1, max_length=10_000)] = (1, 1, 1, 1)
    inputs: Inputs = "distinct"
    blocks: Grid = 1
    arrival_counter: bool = True
    round_state: Literal["device", "host"] = "device"

    # Lamport kernels.
    buffers: Annotated[int, Meta(ge=1, le=16)] = 3
    clear: Literal["next-call", "same-call"] = "next-call"
    clear_extent: Literal["previous", "current"] = "previous"
    fill: Literal["word", "element", "half", "none"] = "word"
    poll: Literal["word", "element", "first-word"] = "word"
    compare: Literal["bits", "float", "signbit"] = "bits"
    sentinel: Literal["negative-zero", "positive-zero"] = "negative-zero"
    sanitize: bool = True
    fast_math: bool = False

    # Barrier kernels.
    flag_tables: Literal[1, 2] = 2
    release: bool = True

    # The workspace.
    init: tuple[InitStep, ...] = ("fill", "device_sync", "barrier")
    restore: tuple[InitStep, ...] = (
        "fill",
        "zero_flags",
        "reset_control",
        "device_sync",
        "barrier",
    )
    fill_stream: Stream = 0
    allocator: Literal["zeroed", "flags-zeroed", "dirty"] = "zeroed"
    dirty_word: Annotated[int, Meta(ge=0, lt=2**32)] = 0x3F803F80
    workspace_packets: Packets | None = None  # null: the largest call
    validate_size: bool = True
    workspace_per_stream: bool = False
    world_size: Ranks | None = None  # null: `ranks`
    rendezvous: Literal["group", "world"] = "group"
    multicast: bool | Literal["auto"] = False
    multicast_support: bool | tuple[bool, ...] = True  # for all ranks, or rank by rank
    multicast_query: Literal["when-enabled", "always"] = "when-enabled"

    probes: bool = True  # a search also tries other inputs, sizes and grids

    # Programmatic dependent launch: a kernel may start while the one before it runs.
    pdl: bool = False
    pdl_wait: Literal["first", "after-control-words", "never"] = "first"
    trigger_completion_at_end: bool = True

    # FlashInfer's own kernels, in place of the model's.
    kernels: str = ""  # an include tree
    kernel_family: Literal["fusion", "mnnvl"] = "fusion"
    token_packets: Annotated[int, Meta(ge=1, le=8192)] | None = None  # null: the fewest that do
    cluster_size: Literal[1, 2, 4, 8] = 1
    multiprocessors: Annotated[int, Meta(ge=1, le=256)] = 132
    fp32_acc: bool = False
