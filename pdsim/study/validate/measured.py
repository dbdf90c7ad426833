"""Reads measurements made elsewhere: by SGLang's bench_serving, or by an earlier validation."""

from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from pdsim.core.errors import InputError
from pdsim.core.keys import Count, NonNegative, Size
from pdsim.core.problems import BadKey
from pdsim.core.result import Result
from pdsim.core.text import read_text
from pdsim.importers.benchmarks.records import json_records
from pdsim.scenario.convert import convert
from pdsim.study.validate.compare import METRICS, Figures, figures_of
from pdsim.study.validate.result import Validation


class Measured(NamedTuple):
    backend: str
    transport: str | None
    figures: list[Figures]
    results: list[Result]
    totals: tuple[int, int, int]  # completed requests, input tokens and output tokens

    @classmethod
    def of(cls, backend: str, results: list[Result]) -> "Measured":
        figures = list(map(figures_of, results))
        return cls(backend, results[0].transport, figures, results, totals_of(results[0]))


class _BenchServing(Struct):
    completed: Size
    total_input_tokens: Count
    total_output_tokens: Count
    output_throughput: NonNegative
    median_ttft_ms: NonNegative
    p99_ttft_ms: NonNegative
    median_tpot_ms: NonNegative
    mean_ttft_ms: NonNegative | None = None
    p99_tpot_ms: NonNegative | None = None
    median_itl_ms: NonNegative | None = None
    p99_itl_ms: NonNegative | None = None
    median_e2e_latency_ms: NonNegative | None = None
    request_rate: float | str | None = None
    max_concurrency: int | None = None


def totals_of(run: Result | _BenchServing) -> tuple[int, int, int]:
    return run.completed, run.total_input_tokens, run.total_output_tokens


def read_measured(path: Path) -> Measured:
    """Several lines of bench_serving's are repeats of one benchmark, and give the spread."""
    runs: list[_BenchServing] = []
    for line, record in json_records(path, read_text(path)):
        try:
            if record.get("kind") == "validation":
                return _of_validation(convert(record, Validation))
            run = convert(record, _BenchServing)
        except BadKey as error:
            raise InputError(
                f"{path}:{line}: {error}. Give the --output-file of sglang.bench_serving, or the "
                "result.json of a validation"
            ) from None
        if runs and _setting(run) != _setting(runs[0]):
            raise InputError(
                f"{path}:{line}: this run has other requests or another rate than the first, and "
                "bench_serving appends to its file; keep only repeats of one benchmark"
            )
        runs.append(run)
    if not runs:
        raise InputError(f"{path}: it holds no run; give the --output-file of sglang.bench_serving")
    figures: list[Figures] = [{name: asdict(run).get(name) for name in METRICS} for run in runs]
    return Measured("bench_serving", None, figures, [], totals_of(runs[0]))


def _of_validation(validation: Validation) -> Measured:
    if validation.schema != 1:
        raise BadKey(("schema",), "this pdsim reads validations of schema 1; upgrade pdsim")
    if not validation.measured:
        raise BadKey(("measured",), "this validation ran nothing real")
    return Measured.of(validation.backend, validation.measured)


def _setting(run: _BenchServing) -> object:
    return run.completed, run.total_input_tokens, run.request_rate, run.max_concurrency
