"""A hardware profile: the keys of its file, and the bundled ones. GB is 10^9 bytes."""

from functools import lru_cache
from os.path import isfile
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field

from pdsim.core.keys import Count, Keys, NonNegative, Rate, Size
from pdsim.core.problems import BadKey, suggestion
from pdsim.scenario.calibration import Calibration, check_intact
from pdsim.scenario.convert import convert
from pdsim.scenario.document import read_document

Share = Annotated[float, Meta(ge=1e-6, le=2)]  # a fit may find a datasheet modest

_PROFILES = Path(__file__).with_name("profiles")


class AllReduceFit(Keys):
    """One call on one node takes the latency plus its bytes at this rate."""

    ranks: Size
    latency_us: NonNegative
    gb_per_s: Rate
    algorithm: Literal["nccl", "nccl-window", "multimem", "two-shot", "lamport"] = "nccl"


class Efficiency(Keys):
    """The share of each peak that kernels reach."""

    matmul: Share = 0.6
    attention: Share = 0.4
    memory: Share = 0.88
    kv_memory: Share | None = None  # reading KV; None: as for weights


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
    """Prefill kernels work in whole tiles, which do not always fill the GPU."""

    tokens: Size = 1  # a pass is padded to a multiple of this
    attention_queries: NonNegative = 0  # fewer new tokens attend no faster than this many
    # For passes of 1, 2, ... tiles at the calibrated TP size: their time over the smooth curve's.
    factors: tuple[Rate, ...] = ()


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
    compute_capability: tuple[Count, Count] = (9, 0)
    multicast: bool = False
    gpus_per_node: Size = 8
    host_copy_gb_per_s: Rate = 50
    efficiency: Efficiency = Efficiency()
    overhead: Overhead = Overhead()
    all_reduce: Annotated[tuple[AllReduceFit, ...], Meta(min_length=1)]
    tiles: Tiles = Tiles()
    throttle: Throttle | None = None
    transports: dict[str, TransportFit] = field(default_factory=dict)
    calibration: Calibration | None = None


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
