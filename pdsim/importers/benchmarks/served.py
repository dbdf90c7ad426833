"""Reads the results of SGLang's bench_serving and of `vllm bench serve`, saved or as printed."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from pdsim.core.errors import InputError
from pdsim.core.keys import Count, NonNegative, Size
from pdsim.core.problems import BadKey
from pdsim.core.text import open_text
from pdsim.importers.benchmarks.records import json_records
from pdsim.importers.benchmarks.served_table import HEADING, table_records
from pdsim.scenario.convert import convert
from pdsim.scenario.document import plain_scalar

MAX_FILE_BYTES = 256 * 2**20  # with details, it holds a number for every token
MAX_REQUESTS = 1_000_000
HOW_TO_GET_ONE = "the --output-file of bench_serving, or the --save-result of `vllm bench serve`"

_FIGURE = re.compile(r"(mean|median|std|p99)_(ttft|tpot|itl|e2e_latency)_ms|output_throughput")
_NOT_JSON = re.compile(r"^(?![\s\]{},\"]|\[\s*[{\]]|\[$|-?[\d.]+,?$).*", re.MULTILINE)
_TEXTS = ("model_id", "dataset_name", "ramp_up_strategy")
_SPELLINGS = {
    "total_input": "total_input_tokens",
    "total_output": "total_output_tokens",
    "successful_requests": "completed",
    "benchmark_duration": "duration",
    "output_token_throughput": "output_throughput",
}


class Served(Struct, kw_only=True):
    """One run. `figures` goes by SGLang's names, and lacks whatever was not measured."""

    completed: Annotated[int, Meta(ge=1, le=MAX_REQUESTS)]
    total_input_tokens: Count
    total_output_tokens: Count
    duration: NonNegative | None = None
    request_rate: float | str | None = None
    max_concurrency: Count | None = None
    burstiness: float | None = None
    ramp_up_strategy: str | None = None
    num_prompts: Count | None = None  # only vLLM writes it
    model_id: str | None = None
    dataset_name: str | None = None  # only SGLang writes it, and the keys below
    random_input_len: Count | None = None
    random_output_len: Count | None = None
    random_range_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None
    gsp_num_groups: Size | None = None
    gsp_system_prompt_len: Count | None = None
    accept_length: float | None = None
    server_info: dict[str, Any] | None = None
    # With --output-details or --save-detailed. A request that failed has no output.
    input_lens: list[Count] | None = None
    output_lens: list[Count] | None = None
    start_times: list[NonNegative] | None = None
    ttfts: list[NonNegative] | None = None  # in seconds
    is_recent: bool = False  # SGLang 0.5.3 and older write no `tag`
    line: int = 0
    figures: dict[str, float] = {}

    def __post_init__(self) -> None:
        if isinstance(self.request_rate, str) and self.request_rate != "trace":
            self.request_rate = float(self.request_rate)
        if isinstance(self.request_rate, float) and not self.request_rate >= 1e-6:
            raise ValueError(f"request_rate {self.request_rate} is not a rate")
        if not (self.input_lens and self.output_lens):
            self.start_times = None
        lists = (self.input_lens, self.output_lens, self.start_times)
        if len({len(each) for each in lists if each}) > 1:
            raise ValueError("input_lens, output_lens and start_times differ in length")

    @property
    def tool(self) -> str:
        return "vllm bench serve" if self.num_prompts and not self.dataset_name else "bench_serving"

    @property
    def rate_per_s(self) -> float | None:
        """None where requests were sent at once, or at a trace's times."""
        rate = self.request_rate
        return rate if isinstance(rate, float) and rate != float("inf") else None


def read_records(path: Path) -> list[tuple[int, dict[str, Any]]]:
    """Each run's keys and first line. Other text between them, such as a title, is passed over."""
    with open_text(path) as file:
        text = file.read(MAX_FILE_BYTES + 1)
    if len(text) > MAX_FILE_BYTES:
        raise InputError(
            f"{path}: larger than the limit of {MAX_FILE_BYTES // 2**20} MiB; "
            "remove `itls` and `generated_texts` from it, which are not needed"
        )
    if HEADING.search(text) and '"completed"' not in text:
        return table_records(text)
    return list(json_records(path, _NOT_JSON.sub("", text)))


def read_served(path: Path) -> list[Served]:
    return list(served_runs(path, read_records(path), []))


def served_runs(
    path: Path, records: list[tuple[int, dict[str, Any]]], notes: list[str]
) -> Iterator[Served]:
    """A run in which nothing completed is left out, unless no other is there."""
    if not records:
        raise InputError(f"{path}: it holds no run; give {HOW_TO_GET_ONE}")
    has_any = any(record.get("completed") != 0 for _, record in records)
    for line, record in records:
        if has_any and record.get("completed") == 0:
            notes.append(f"the run on line {line} completed no request, and is left out")
            continue
        try:
            yield _served(record, line)
        except BadKey as error:
            raise InputError(f"{path}:{line}: {error}. Give {HOW_TO_GET_ONE}") from None


def _served(record: dict[str, Any], line: int) -> Served:
    if "batch_size" in record and "completed" not in record:
        raise BadKey((), "these are timings of one batch, which `pdsim calibrate --from` takes")
    keys = {_name_of(key): value for key, value in record.items()} | record
    keys |= {name: _number(value) for name, value in keys.items() if name not in _TEXTS}
    figures = {
        name: convert(value, NonNegative, (name,))
        for name, value in keys.items()
        if _FIGURE.fullmatch(name) and value is not None
    }
    if figures.get("median_ttft_ms") == 0:  # nothing was streamed, so TPOT includes the prefill
        figures = {name: value for name, value in figures.items() if "_tpot_" not in name}
    measured = {name: value for name, value in figures.items() if value}
    return convert(keys | {"line": line, "figures": measured, "is_recent": "tag" in record}, Served)


def _number(value: Any) -> Any:
    """vLLM's --metadata writes numbers as text, and a data frame writes 32 as 32.0."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return plain_scalar(value) if isinstance(value, str) else value


def _name_of(key: str) -> str:
    return _SPELLINGS.get(key) or key.replace("_e2el_", "_e2e_latency_").replace("p50_", "median_")
