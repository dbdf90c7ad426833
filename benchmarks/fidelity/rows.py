"""Published measurements, each with the scenario that should reproduce it."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import yaml
from msgspec.structs import replace

from benchmarks.fidelity.estimate import estimate
from pdsim.core.result import Result, RunOptions
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.engines import Engine, EngineName
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.sim.run import run
from pdsim.workloads import open_workload

COMPLETIONS = Path(__file__).with_name("completions.yaml")
# DeepSeek's own engine is not one of the three; SGLang's wide EP follows its design.
ENGINES = {"TensorRT-LLM": "trtllm", "vLLM": "vllm", "SGLang": "sglang", "DeepSeek's": "sglang"}


@dataclass
class Row:
    name: str
    sources: tuple[str, ...]  # it is left out of a fit with any of these
    scenario: dict[str, Any]
    metric: str
    published: float
    weight: float = 1
    level: float = 1  # its simulated figure over its estimate

    @cached_property
    def deployment(self) -> Deployment:
        return resolve(load_scenario(self.scenario))

    def under(self, engines: dict[EngineName, Engine]) -> Deployment:
        return replace(self.deployment, hardware=replace(self.deployment.hardware, engines=engines))

    def estimate(self, engines: dict[EngineName, Engine]) -> float:
        return estimate(self.under(engines), self.metric)

    def simulate(self, engines: dict[EngineName, Engine]) -> Result:
        deployment = self.under(engines)
        result = run(deployment, open_workload(deployment.scenario), RunOptions()).result
        if result.verdict != "ok" or result.completed < result.submitted:
            raise RuntimeError(f"{self.name}: {result.verdict}, {result.completed} completed")
        return result


def published_rows(file: Path) -> list[Row]:
    completions, rows = yaml.safe_load(COMPLETIONS.read_text()), []
    for row in json.loads(file.read_text()):
        scenario = _laid_over(row["scenario"] or {}, completions.get(row["id"], {}))
        scenario["engine"] = ENGINES[row["engine"].split()[0].rstrip(",")]
        source = urlparse(row["source"]).path.split("/")[1]  # who published it
        # A speculative step gives several tokens at once, and these rows count each of them.
        metric = "mean_tpot_ms" if "speculative" in scenario else row["metric"]
        rows.append(Row(row["id"], (source,), scenario, metric, row["published"]))
    return rows


def _laid_over(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = [key for key in over if isinstance(under.get(key), dict)]
    return under | over | {key: _laid_over(under[key], over[key]) for key in both}
