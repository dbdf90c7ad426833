"""The keys of a serving scenario. Every key has a default, and an unknown key is an error."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from pdsim.core.keys import Count, Keys, NonNegative, Positive, Rate, Role, Size
from pdsim.scenario.engines import EngineName
from pdsim.scenario.faults import Fault
from pdsim.scenario.feature_keys import Lora, Priority, Speculative
from pdsim.scenario.fuzz_keys import FuzzKeys
from pdsim.scenario.workload_schema import WorkloadKeys

AllReduceChoice = Literal[
    "auto",
    "nccl",
    "nccl-window",
    "multimem",
    "two-shot",
    "lamport",
    "torch-symm-mem",
    "custom",
    "deterministic",
    "quick",
    "shm",
    "mooncake",
]
RouterPolicy = Literal["round_robin", "random", "power_of_two", "cache_aware"]


class Side(Keys):
    """What prefill and decode have in common."""

    replicas: Size = 1
    tp_size: Size = 1
    pp_size: Size = 1
    dp_size: Size = 1
    enable_dp_attention: bool = False
    ep_size: Size = 1  # how many ranks of a TP group divide the routed experts between them
    ep_num_redundant_experts: Count = 0
    max_total_tokens: Size | None = None
    max_running_requests: Size | None = None
    mem_fraction_static: Annotated[float, Meta(gt=0, le=1)] = 0.88
    disable_overlap_schedule: bool = False
    all_reduce: AllReduceChoice = "auto"
    enable_eplb: bool | None = None  # balance the experts' load; None: if ep_size is above 8
    enable_two_batch_overlap: bool = False
    enable_single_batch_overlap: bool = False
    engine_args: dict[str, Any] | None = None  # passed to a real engine as they are
    swa_full_tokens_ratio: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_window_tokens: Size | None = None
    max_mamba_cache_size: Size | None = None  # state slots


class Prefill(Side):
    chunked_prefill_size: Annotated[int, Meta(ge=-1)] = 8192  # -1: never cut a prompt
    max_prefill_tokens: Size = 16384
    disable_radix_cache: bool = False
    enable_mixed_chunk: bool | None = None  # colocated only; by default as `engine` does
    enable_hierarchical_cache: bool = False
    hicache_ratio: Annotated[float, Meta(gt=0, le=1000)] = 2  # the host tier's size, in pools


class Decode(Side):
    num_reserved_decode_tokens: Count = 512
    clip_max_new_tokens: Size = 4096
    enable_radix_cache: bool = False


class Router(Keys):
    policy: RouterPolicy = "round_robin"


class Link(Keys):
    bandwidth_gb_per_s: Rate = 50
    latency_us: NonNegative = 10
    piece_us: NonNegative = 0  # added for each contiguous piece of a write
    write_us: NonNegative = 0  # added to each write of KV, and not to messages
    # While another rank has a shared card: a write's wait, and what it takes from that rank.
    card_wait_us: NonNegative = 0
    card_us: NonNegative = 0
    card_us_per_gb: NonNegative = 0
    socket_buffer_messages: Size = 1000


class Timing(Keys):
    prefill_ms: Positive = 50
    decode_ms: Positive = 10


class CostScale(Keys):
    """Factors on the time of simulated forward passes."""

    prefill: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1
    decode: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1


class Timeouts(Keys):
    bootstrap_s: Positive = 300
    waiting_s: Positive = 300
    heartbeat_interval_s: Positive = 5
    heartbeat_max_failures: Size = 2
    late_write_s: Positive = 30  # how long a write that has timed out may still land
    http_s: Positive = 3  # for one route lookup or health probe


class Transfer(Keys):
    mode: Literal["push", "pull"] = "push"
    lease_s: Positive = 30  # how long prefill keeps pages that decode neither reads nor asks for
    kv_load_failure_policy: Literal["fail", "recompute"] = "fail"

    @property
    def pulls(self) -> bool:
        return self.mode == "pull"

    @property
    def recomputes(self) -> bool:
        return self.pulls and self.kv_load_failure_policy == "recompute"


class Scenario(Keys):
    version: Literal[1] = 1
    kind: Literal["serving"] = "serving"
    description: str = ""
    source: str = ""  # a link to the report that the scenario reproduces
    seed: Count = 0
    # A bundled or Hugging Face name, a path, or config.json keys over an optional `base`.
    model: str | dict[str, Any] = "llama-3.1-8b"
    quantization: Literal["auto", "bf16", "fp8", "fp4"] = "auto"
    kv_cache_dtype: Literal["auto", "bf16", "fp8"] = "auto"
    dtype: Literal["bf16", "fp16", "fp32"] = "bf16"
    context_length: Size | None = None
    hardware: str = "h100-sxm"
    engine: EngineName | None = None  # whose host overheads and batching; None: the profile's
    shared_card: bool = False  # every rank is on one GPU, and they take turns
    colocated: bool = False  # no prefill side: the replicas under `decode` do both phases
    scheduler: str = "reference"
    patches: tuple[str, ...] = ()
    page_size: Size = 1
    prefill: Prefill = Prefill()
    decode: Decode = Decode()
    router: Router = Router()
    link: Link = Link()
    timing: Timing | None = None
    cost_scale: CostScale = CostScale()
    timeouts: Timeouts = Timeouts()
    workload: WorkloadKeys = WorkloadKeys()
    faults: tuple[Fault, ...] = ()
    fuzz: FuzzKeys = FuzzKeys()
    stand_ins: dict[str, Any] | None = None  # how the router and others around a real engine behave
    transfer: Transfer = Transfer()
    speculative: Speculative | None = None
    lora: Lora | None = None
    priority: Priority | None = None

    @property
    def prefill_timeout_s(self) -> float:
        """How long prefill waits for decode."""
        return self.transfer.lease_s if self.transfer.pulls else self.timeouts.bootstrap_s

    def side(self, role: Role) -> Prefill | Decode:
        return self.prefill if role == "prefill" else self.decode
