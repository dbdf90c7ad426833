"""How to install and start SGLang."""

from collections.abc import Collection, Mapping
from pathlib import Path
from random import Random
from typing import Any, get_args

from pdsim.core.errors import InputError
from pdsim.core.life_cycle import LifeCycle
from pdsim.core.request import Workload
from pdsim.core.result import Run, RunOptions
from pdsim.scenario import faults, sglang
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.engine_profile import EngineProfile, KeyValues
from pdsim.scenario.schema import Scenario
from pdsim_backends.engines.adapter import Adapter, LoadedEngine
from pdsim_backends.engines.sglang import run
from pdsim_backends.engines.sglang.installation import find_python, open_installation

# SGLang turns away a prompt that leaves less of the pool. The reference's prefill wants 2.
_MARGIN_TOKENS = 7


class ProcessProfile(EngineProfile):
    """With a process for each rank."""

    title = "SGLang"
    fault_kinds = tuple(
        str(kind.__struct_config__.tag)
        for kind in get_args(faults.Fault)
        if kind not in sglang.FAULT_OBSTACLES
    )
    most_shrink_executions = 60  # of about a second each

    def life_cycle(self, scenario: Scenario) -> LifeCycle:
        return sglang.LIFE_CYCLE

    def obstacles(self, deployment: Deployment) -> list[str]:
        return sglang.obstacles(deployment)

    def modes(self, base: Scenario) -> Mapping[str, tuple[Any, ...]]:
        return {"page_size": (1,), "link.socket_buffer_messages": (1000,)}

    def fit(self, plan: Scenario, pinned: Collection[str], random: Random) -> KeyValues:
        """Pools that are as tight for SGLang as they were drawn for the reference scheduler."""
        longest = max(request.input_tokens for request in plan.workload.script or ())
        prefill, decode = plan.prefill.max_total_tokens or 0, plan.decode.max_total_tokens or 0
        pools = {
            "prefill.max_total_tokens": prefill + _MARGIN_TOKENS - 2,
            "decode.max_total_tokens": max(decode, min(decode, longest) + _MARGIN_TOKENS),
        }
        least = sglang.MIN_POOL_TOKENS
        return {key: max(size, least) for key, size in pools.items() if key not in pinned}

    def voids(self, points: Collection[str]) -> bool:
        return sglang.STARVED_POINT in points  # SGLang would not have come this far


class SglangAdapter(Adapter):
    name = "sglang"
    title = "SGLang"
    releases = tuple(reversed(sglang.RELEASES.values()))
    requirements = Path(__file__).with_name("requirements")
    system_libraries = {"libibverbs.so.1": "libibverbs1"}
    environment = {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_RUST_BUILD_MODE": "never"}
    transports = ("mooncake",)
    real_transport = "mooncake"
    trial = run._CONTROL

    def release_for(self, scenario: Scenario) -> str | None:
        return sglang.RELEASES.get(scenario.scheduler)

    def other_python(self, release: str | None) -> str | None:
        scheduler = {each: name for name, each in sglang.RELEASES.items()}.get(release or "", "")
        try:
            return find_python(None, scheduler)
        except InputError:
            return None

    def default_transport(self, version: str, is_search: bool) -> str:
        return "mooncake"

    def profile(self, version: str, transport: str) -> EngineProfile:
        return ProcessProfile()

    def simulated_profile(self) -> EngineProfile:
        return ProcessProfile()

    def load(self) -> LoadedEngine:
        from pdsim_backends.engines.sglang.inside.stand_ins import import_sglang

        return _Imported(import_sglang())

    def runs_in_worker(self, version: str, transport: str) -> bool:
        return False

    def run_outside_worker(
        self, deployment: Deployment, workload: Workload, options: RunOptions
    ) -> Run:
        assert options.engine_python
        if options.engine_path:
            raise InputError("--engine-path does not work yet with a process for each rank")
        return run._run(open_installation(options.engine_python), deployment, workload, options)


class _Imported:
    def __init__(self, version: str) -> None:
        self.version = version

    def run(self, deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
        raise InputError("SGLang runs with a process for each rank")


ADAPTER = SglangAdapter()
