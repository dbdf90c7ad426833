"""Measurements to compare with: real runs here, an earlier validation, or a served benchmark."""

from pathlib import Path
from typing import NamedTuple

from pdsim.core.errors import InputError
from pdsim.core.problems import BadKey, shorten
from pdsim.core.result import Result
from pdsim.importers.benchmarks.served import Served, read_records, served_runs
from pdsim.scenario.convert import convert
from pdsim.study.validate.compare import Figures, figures_of
from pdsim.study.validate.result import Validation

TOTALS_SLACK = 0.02  # a tokenizer adds or merges a few tokens
MAX_BENCHMARKS = 100  # in one file, since each takes a simulation


class Measured(NamedTuple):
    """Repeats of one benchmark."""

    backend: str
    transport: str | None
    figures: list[Figures]
    results: list[Result]
    totals: tuple[int, int, int]  # completed requests, input tokens and output tokens
    served: Served | None = None  # the first of the repeats

    @classmethod
    def of(cls, backend: str, results: list[Result]) -> "Measured":
        figures = list(map(figures_of, results))
        return cls(backend, results[0].transport, figures, results, totals_of(results[0]))


def totals_of(run: Result | Served) -> tuple[int, int, int]:
    return run.completed, run.total_input_tokens, run.total_output_tokens


def are_alike(ours: tuple[int, ...], theirs: tuple[int, ...]) -> bool:
    return all(abs(a - b) <= TOTALS_SLACK * b for a, b in zip(ours, theirs, strict=True))


def tells_its_workload(run: Served) -> bool:
    """Both clients write one of these. Totals that were copied out by hand do not."""
    return bool(run.dataset_name or run.num_prompts or run.input_lens or run.duration)


def read_benchmarks(path: Path, notes: list[str]) -> list[Measured]:
    """bench_serving appends to its file. Runs with the same settings are repeats."""
    records = read_records(path)
    if records and records[0][1].get("kind") == "validation":
        try:
            return [_of_validation(convert(records[0][1], Validation))]
        except BadKey as error:
            raise InputError(f"{path}: {error}") from None
    repeats: list[list[Served]] = []
    for run in served_runs(path, records, notes):
        if earlier := next((runs for runs in repeats if _is_repeat(run, runs[0])), None):
            earlier.append(run)
            continue
        repeats.append([run])
        if len(repeats) > 1 and not tells_its_workload(run):
            raise InputError(
                f"{path}:{run.line}: this run has other requests or another rate than the first, "
                "and does not say which; keep only repeats of the scenario's workload"
            )
        if len(repeats) > MAX_BENCHMARKS:
            raise InputError(f"{path}: past the limit of {MAX_BENCHMARKS} benchmarks; split it")
    return list(map(_of_repeats, repeats))


def label_of(run: Served) -> str:
    parts = (
        f"line {run.line}",
        run.model_id and shorten(run.model_id),
        f"{run.completed:,} requests of {run.total_input_tokens / run.completed:,.0f} + "
        f"{run.total_output_tokens / run.completed:,.0f} tokens",
        run.rate_per_s and f"{run.rate_per_s:g} a second",
        run.max_concurrency and f"{run.max_concurrency:,} at a time",
    )
    return ", ".join(part for part in parts if part)


def _of_repeats(runs: list[Served]) -> Measured:
    figures: list[Figures] = [run.figures | {"completed": run.completed} for run in runs]
    return Measured(runs[0].tool, None, figures, [], totals_of(runs[0]), runs[0])


def _of_validation(validation: Validation) -> Measured:
    if validation.schema != 1:
        raise BadKey(("schema",), "this pdsim reads validations of schema 1; upgrade pdsim")
    if not validation.measured:
        raise BadKey(("measured",), "this validation ran nothing real")
    return Measured.of(validation.backend, validation.measured)


def _is_repeat(run: Served, first: Served) -> bool:
    settings = ("completed", "request_rate", "max_concurrency", "burstiness", "model_id")
    is_same = all(getattr(run, name) == getattr(first, name) for name in settings)
    return is_same and are_alike(totals_of(run), totals_of(first))
