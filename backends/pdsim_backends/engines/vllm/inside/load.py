"""Imports and hooks vLLM, and runs executions on it."""

from pathlib import Path

from msgspec.structs import replace

from pdsim.core.events import Event
from pdsim.core.request import Workload
from pdsim.core.result import Run, RunOptions
from pdsim.engine.parts import Parts
from pdsim.judge.judge import Judge
from pdsim.judge.view import WorldView
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Decode, Prefill, Scenario, Timeouts
from pdsim.scenario.workload_schema import WorkloadKeys
from pdsim.sim.run import Driver, collector_paused
from pdsim.sim.runaway import stop_runaways
from pdsim.workloads import open_workload
from pdsim_backends.engines.adapter import MEMORY
from pdsim_backends.engines.vllm.arguments import lease_s
from pdsim_backends.engines.vllm.inside.stand_ins import import_vllm
from pdsim_backends.engines.vllm.life_cycle import LIFE_CYCLE

_VIEW = WorldView(
    "vllm",
    is_in_order=True,
    skipped_checks=("KV provenance (tokens are checked against the plain computation)",),
)
_STEPS_WITHOUT_PROGRESS = 200_000
_REAL_NOTE = (
    "NIXL carried each read and notification over UCX on loopback, between agents in one process; "
    "failed reads and dead peers were simulated"
)


class LoadedVllm:
    def __init__(self) -> None:
        self.version = import_vllm()

    def run(self, deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
        # These import vLLM, which must be hooked first.
        from pdsim_backends.engines.vllm.inside.evidence import Evidence
        from pdsim_backends.engines.vllm.inside.world import PrefillFirstRouter, VllmWorld

        def on_event(at_ns: int, node: int, event: Event) -> None:
            world.on_event(at_ns, node, event)

        deployment, is_real = _with_own_timers(deployment), options.transport != MEMORY
        judge = Judge(deployment, _VIEW, (*options.observers, on_event))
        evidence = Evidence(Path(options.engine_logs)) if options.engine_logs else None
        world = VllmWorld(deployment, judge, is_real, evidence)
        try:
            with collector_paused(), stop_runaways(world.kernel, world.work_seen):
                world.start(Parts([PrefillFirstRouter]), workload)
                Driver(world, workload, options, _STEPS_WITHOUT_PROGRESS).run()
                if not judge.finding:
                    world.check_at_rest()
            world.conclude()
            judge.close()
            judge.recheck_tokens()
        finally:
            if evidence:
                evidence.save(list(world.replicas.values()))
            world.close()
        judge.notes += [_REAL_NOTE] * is_real
        return judge.conclude()


def load() -> LoadedVllm:
    """The first engines take a second to build, and later ones a hundredth of that."""
    engine = LoadedVllm()
    empty = Scenario(
        model="toy",
        prefill=Prefill(max_total_tokens=8),
        decode=Decode(max_total_tokens=8),
        workload=WorkloadKeys(script=()),
    )
    deployment = replace(resolve(empty), life_cycle=LIFE_CYCLE)
    engine.run(deployment, open_workload(empty), RunOptions(transport=MEMORY))
    return engine


def _with_own_timers(deployment: Deployment) -> Deployment:
    """The judge and the router wait for as long as these could take."""
    lease = lease_s(deployment)
    timeouts = Timeouts(bootstrap_s=lease, waiting_s=lease, heartbeat_interval_s=1, http_s=3)
    return replace(deployment, scenario=replace(deployment.scenario, timeouts=timeouts))
