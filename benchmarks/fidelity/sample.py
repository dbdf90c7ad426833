"""Colocated InferenceX runs, from the silicon_sample.csv of NVIDIA's AIConfigurator (Apache-2.0).

The file gives no server flags. They are assumed as in the published rows from the same runs.
"""

import csv
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.fidelity.rows import Row
from pdsim.core.errors import InputError

SOURCES = ("ai-dynamo", "SemiAnalysisAI")
HARDWARE = {"h100_sxm": "h100-sxm", "h200_sxm": "h200-sxm", "b200_sxm": "b200"}
BUNDLED = {
    "DeepSeek-R1": "deepseek-v3",
    "DeepSeek-V3": "deepseek-v3",
    "Llama-3.1-70B": "llama-3.1-70b",
    "gpt-oss-120b": "gpt-oss-120b",
}
FOLDERS = {
    "MiniMax-M2.5": "MiniMaxAI--MiniMax-M2.5",
    "Kimi-K2.5": "moonshotai--Kimi-K2.5",
    "Qwen3.5-397B-A17B": "Qwen--Qwen3.5-397B-A17B",
    "GLM-5": "zai-org--GLM-5-FP8",
}
FITTED_EACH, TESTED_EACH = 10, 4  # for each model, precision, GPU and engine
MOST_CLIENTS, ROUNDS = 128, 10
# They are many, and their flags are guesses. A mean TTFT varies widely between repeats.
WEIGHTS = {"mean_tpot_ms": 0.4, "mean_ttft_ms": 0.2}
_MOST_SPREAD = 1.1  # repeats further apart than this mix runs with and without MTP


class Setup(NamedTuple):
    model: str
    precision: str
    hardware: str
    engine: str
    tp_size: int
    ep_size: int
    input_tokens: int
    clients: int


def sample_rows(file: Path, models: Path) -> tuple[list[list[Row]], list[list[Row]]]:
    """Runs to fit to, and others to test on. A run has a row for TPOT and one for TTFT."""
    repeats = defaultdict(list)
    for setup, figures in _runs(file):
        repeats[setup].append(figures)
    families = defaultdict(list)
    for setup in sorted(repeats, key=lambda setup: zlib.crc32(repr(setup).encode())):
        tpots, ttfts = zip(*repeats[setup], strict=True)
        family = families[setup[:4]]
        if len(family) == FITTED_EACH + TESTED_EACH or max(tpots) > _MOST_SPREAD * min(tpots):
            continue
        name, scenario = "-".join(map(str, setup)), _scenario(setup, models)
        rows = [
            Row(name, SOURCES, scenario, metric, statistics.median(values), weight)
            for (metric, weight), values in zip(WEIGHTS.items(), (tpots, ttfts), strict=True)
        ]
        if _has_room(rows[0], setup):
            family.append(rows)
    fitted = [run for family in families.values() for run in family[TESTED_EACH:]]
    return fitted, [run for family in families.values() for run in family[:TESTED_EACH]]


def _runs(file: Path) -> Iterator[tuple[Setup, tuple[float, float]]]:
    with file.open(newline="") as lines:
        for run in csv.DictReader(lines):
            name = run["model_path"].partition("/")[2]
            model = (BUNDLED | FOLDERS).get(name)
            if run["mode"] != "agg" or not model or run["system"] not in HARDWARE:
                continue
            sizes = "tp_size", "moe_ep_size", "isl", "batch_size", "osl", "attention_dp_size"
            *shape, output_tokens, groups = (max(1, int(float(run[key] or 1))) for key in sizes)
            setup = Setup(model, run["precision"], HARDWARE[run["system"]], run["backend"], *shape)
            is_plain = groups == 1 and setup.tp_size <= 8 and setup.clients <= MOST_CLIENTS
            is_inferencex = "/Users/" not in run["silicon_data_source"] and output_tokens == 1024
            may_have_mtp = (model, setup.engine) == ("deepseek-v3", "trtllm")
            if is_plain and is_inferencex and not may_have_mtp:
                yield setup, (float(run["silicon_tpot_ms"]), float(run["silicon_ttft_ms"]))


def _scenario(setup: Setup, models: Path) -> dict[str, Any]:
    is_dense, is_hopper = "llama" in setup.model, setup.hardware != "b200"
    has_fp8_kv = setup.precision in ("fp8", "fp4") and (
        is_dense or not is_hopper or setup.engine == "trtllm"
    )
    is_as_published = setup.model == "gpt-oss-120b" or setup.precision == "int4"

    def up_to(tokens: int) -> dict[str, Any]:
        return {"distribution": "uniform", "min": round(0.8 * tokens), "max": tokens}

    return {
        "model": str(models / setup.model) if setup.model in FOLDERS.values() else setup.model,
        "quantization": "auto" if is_as_published else setup.precision,
        "kv_cache_dtype": "fp8" if has_fp8_kv else "bf16",
        "hardware": setup.hardware,
        "engine": setup.engine,
        "page_size": 64,
        "colocated": True,
        "prefill": {"disable_radix_cache": True},
        "decode": {
            "tp_size": setup.tp_size,
            "ep_size": 1 if is_dense else setup.ep_size,
            "mem_fraction_static": 0.9,
        },
        "workload": {
            "requests": ROUNDS * setup.clients,
            "max_concurrency": setup.clients,
            "input_tokens": up_to(setup.input_tokens),
            "output_tokens": up_to(1024),
        },
    }


def _has_room(row: Row, setup: Setup) -> bool:
    """Where the pool is short, the result turns on a memory fraction that is not known."""
    try:
        pool_tokens = row.deployment.capacities["decode"].pages * row.scenario["page_size"]
    except InputError:
        return False
    return setup.clients * (setup.input_tokens + 1024) <= pool_tokens
