"""A hardware profile: the keys of its file, and the bundled ones. GB is 10^9 bytes."""

from functools import lru_cache
from os.path import isfile
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from pdsim.core.keys import Count, Keys, NonNegative, Rate, Size
from pdsim.core.problems import BadKey, suggestion
from pdsim.scenario.calibration import Calibration, check_intact
from pdsim.scenario.convert import convert
from pdsim.scenario.document import read_document
from pdsim.scenario.engines import ENGINES, Engine, EngineName
from pdsim.scenario.model import Model
from pdsim.scenario.schema import Scenario

Share = Annotated[float, Meta(ge=1e-6, le=2)]  # a fit may find a datasheet modest

Algorithm = Literal[
    "nccl",
    "nccl-window",
    "multimem",
    "two-shot",
    "lamport",
    "custom",
    "deterministic",
    "quick",
    "mooncake",
    "shm",
    "gloo",
]

_PROFILES = Path(__file__).with_name("profiles")


class AllReduceFit(Keys):
    """One call on one node takes the latency plus its bytes at this rate."""

    ranks: Size
    latency_us: NonNegative
    gb_per_s: Rate
    algorithm: Algorithm = "nccl"


class AllToAll(Keys):
    """Sending tokens to their experts and back, as DeepEP does."""

    latency_us: NonNegative  # within an NVLink domain
    gb_per_s: Rate  # one way, from one GPU, for large batches
    network_latency_us: NonNegative = 25  # between domains
    network_share: Share = 0.9  # of the link's rate


class Efficiency(Keys):
    """The share of each peak that kernels reach."""

    matmul: Share = 0.6
    attention: Share = 0.4
    memory: Share = 0.88
    kv_memory: Share | None = None  # reading KV; None: as for weights


class Kernels(Keys):
    """How a production engine's kernels differ. A factor multiplies the `efficiency` named."""

    latency_us: NonNegative = 3  # of each one, in a CUDA graph
    fp8: Rate = 1  # matmul, against that format's own peak
    fp4: Rate = 1
    experts: Rate = 0.6  # matmul, where one fused kernel picks each token's experts
    widening: Rate = 0.6  # memory, for weights that are widened before they are multiplied
    fp8_kv: Rate = 1  # kv_memory
    decode_attention: Rate = 1  # attention; only a latent's decode is bound by arithmetic
    fp8_decode_attention: Rate = 1


class Overhead(Keys):
    layer_us: NonNegative = 17  # on the device: the small kernels of one layer
    tick_us: NonNegative = 200  # on the host: one scheduler iteration
    control_us: NonNegative = 100  # its broadcast and votes, for each doubling of the ranks
    request_us: NonNegative = 0  # on the device: sampling and the like, for each request
    # On the host, between a launch and its result. Work that is already queued hides these.
    launch_us: NonNegative = 0
    launch_request_us: NonNegative = 0
    launch_token_us: NonNegative = 0  # for each new token of a prefill
    turn_us: NonNegative = 0  # on a shared card: handing it to the next pass


class Tiles(Keys):
    """Kernels work in whole tiles, which do not always fill the GPU."""

    tokens: Size = 1  # a pass is padded to a multiple of this
    attention_queries: NonNegative = 0  # fewer new tokens attend no faster than this many
    # For passes of 1, 2, ... tiles at the calibrated TP size: their time over the smooth curve's.
    factors: tuple[Rate, ...] = ()
    decode_requests: NonNegative = 0  # decode batches well below this attend no faster than it


class Throttle(Keys):
    """Prefill's work slows with the share of the last `window_ms` or so that it has filled."""

    slowdown: NonNegative  # at full load: 0.1 is a tenth longer than on a rested GPU
    window_ms: Rate


class TransportFit(Keys):
    """Takes the place of these keys of a scenario's `link`."""

    latency_us: NonNegative
    write_us: NonNegative
    piece_us: NonNegative
    bandwidth_gb_per_s: Rate
    card_wait_us: NonNegative = 0
    card_us: NonNegative = 0
    card_us_per_gb: NonNegative = 0


class Hardware(Keys, kw_only=True):
    version: Literal[1] = 1
    name: str
    checksum: str | None = None
    origin: Literal["datasheet", "measured"]
    description: str = ""
    memory_gb: Rate
    memory_gb_per_s: Rate
    bf16_tflops: Rate
    fp8_tflops: Rate | None = None  # None: FP8 weights are widened, and run at the bf16 rate
    fp4_tflops: Rate | None = None  # likewise
    compute_capability: tuple[Count, Count] = (9, 0)
    multicast: bool = False
    gpus_per_node: Size = 8
    gpus_per_domain: Size | None = None  # that NVLink joins, if they are more than a node
    network_gb_per_s: Rate | None = None  # for each GPU, if the node's NICs limit the `link`
    host_copy_gb_per_s: Rate = 50
    efficiency: Efficiency = Efficiency()
    kernels: Kernels | None = None  # None: `efficiency` and `overhead.layer_us` stand for it all
    overhead: Overhead = Overhead()
    engine: EngineName | None = None  # assumed where a scenario names none
    engines: dict[EngineName, Engine] = field(default_factory=dict)  # as measured here
    all_reduce: Annotated[tuple[AllReduceFit, ...], Meta(min_length=1)]
    all_to_all: AllToAll | None = None  # None: 16-bit copies, at the rate that all_reduce implies
    tiles: Tiles = Tiles()
    throttle: Throttle | None = None
    transports: dict[str, TransportFit] = field(default_factory=dict)
    calibration: Calibration | None = None

    @property
    def domain_size(self) -> int:
        return self.gpus_per_domain or self.gpus_per_node


def engine_name(scenario: Scenario, hardware: Hardware, model: Model) -> EngineName | None:
    """None stands for pdsim's own executor, which is also what runs a toy model."""
    if scenario.engine or model.is_toy or scenario.timing:
        return scenario.engine
    return hardware.engine


def engine_of(scenario: Scenario, hardware: Hardware, model: Model) -> Engine | None:
    name = engine_name(scenario, hardware, model)
    return hardware.engines.get(name, ENGINES[name]) if name else None


def for_own_executor(hardware: Hardware) -> Hardware:
    """The same peaks, without what is known of a production engine's kernels."""
    if not hardware.engine:
        return hardware
    nccl = tuple(fit for fit in hardware.all_reduce if fit.algorithm == "nccl")
    return replace(
        hardware,
        efficiency=Efficiency(),
        kernels=None,
        overhead=Overhead(),
        engine=None,
        engines={},
        all_reduce=nccl or hardware.all_reduce,
        all_to_all=None,
    )


@lru_cache
def bundled_hardware() -> tuple[str, ...]:
    return tuple(sorted(file.stem for file in _PROFILES.glob("*.yaml")))


def load_hardware(name: str) -> Hardware:
    if name in bundled_hardware():
        return _bundled(name)
    if not isfile(name):
        raise BadKey(
            ("hardware",),
            f"{name!r} is no bundled profile or file; "
            + suggestion(Path(name).name, bundled_hardware()),
        )
    return _read(Path(name))


@lru_cache
def _bundled(name: str) -> Hardware:
    return _read(_PROFILES / f"{name}.yaml")


def _read(file: Path) -> Hardware:
    document = read_document(file)
    with document.locating():
        check_intact(document.data)
        return convert(document.data, Hardware)
