"""The result of a validation."""

from typing import Literal

from msgspec import Struct

from pdsim.core.findings import Finding, Verdict
from pdsim.core.result import Result


class Comparison(Struct, frozen=True, kw_only=True):
    """Shares are fractions. What could not be worked out, or is not judged, is None."""

    name: str  # a key of a run's result, or a stage
    unit: str
    predicted: float | None
    measured: float | None  # the median of `runs`
    runs: list[float]
    error: float | None  # predicted / measured - 1
    spread: float | None  # of the runs: (highest - lowest) / median
    tolerance: float | None = None  # the spread takes its place, if that is larger
    passed: bool | None = None


class Validation(Struct, kw_only=True):
    schema: int = 1
    kind: Literal["validation"] = "validation"
    verdict: Verdict | Literal["mismatch"]
    finding: Finding | None  # of the first run, simulated or real, that had one
    backend: str  # cpu, gpu, bench_serving or vllm bench serve
    transport: str | None
    hardware: str
    metrics: list[Comparison]
    stages: list[Comparison]  # mean milliseconds
    predicted: Result
    measured: list[Result]  # empty for a served benchmark
    notes: list[str] = []
    benchmark: str = ""  # which of a file's runs this is, and its load
    # Of a file with several. The keys above are then those of the first that is not ok, if any.
    benchmarks: list["Validation"] = []
