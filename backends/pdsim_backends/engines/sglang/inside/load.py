"""SGLang, imported and hooked, and one run of it."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pdsim.core.keys import ns_from_s
from pdsim.core.request import Workload
from pdsim.core.result import Run, RunOptions
from pdsim.judge.judge import Judge
from pdsim.judge.view import WorldView
from pdsim.patches.load import load_parts
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim.sim.run import Driver, collector_paused
from pdsim.workloads import open_workload
from pdsim_backends.engines.adapter import MEMORY
from pdsim_backends.engines.sglang.evidence import Evidence
from pdsim_backends.engines.sglang.inside.gate import watch_for_runaways
from pdsim_backends.engines.sglang.inside.own_process import RankProcess, free_ports
from pdsim_backends.engines.sglang.inside.rank import hook_schedulers
from pdsim_backends.engines.sglang.inside.shared_process import SharedProcess
from pdsim_backends.engines.sglang.inside.stand_ins import import_sglang
from pdsim_backends.engines.sglang.launch import Launch, model_folder
from pdsim_backends.engines.sglang.life_cycle import timers_s
from pdsim_backends.engines.sglang.profile import is_current, transfer_backend
from pdsim_backends.engines.sglang.recovery import look_past_a_stall
from pdsim_backends.engines.sglang.stray_writes import StrayWrites
from pdsim_backends.engines.sglang.world import Rank, SglangWorld, StartReplica

_SKIPPED_CHECKS = (
    "KV provenance (tokens are checked against the plain computation)",
    "leaks of table rows and cache locks, beyond what SGLang's own checks find",
)
_STEPS_WITHOUT_PROGRESS = 200_000
_FIRST_BOOTSTRAP_PORT = 8998


class LoadedSglang:
    def __init__(self) -> None:
        with collector_paused():
            self.version = import_sglang()
        hook_schedulers()
        logging.disable()  # but in a rank's own process
        self._scratch = Path(tempfile.mkdtemp())  # the worker's folder goes when it does
        self._process = SharedProcess()

    def run(self, deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
        if options.transport != MEMORY:
            outcome = self._run_in_processes(deployment, workload, options)
        else:
            if options.engine_logs:  # which ranks keep only in processes of their own
                unobserved = RunOptions(engine_logs=options.engine_logs)
                self._run_in_processes(deployment, open_workload(deployment.scenario), unobserved)
            with collector_paused():
                outcome = self._run_in_memory(deployment, workload, options)
        if deployment.scenario.patches:
            note = "the patches apply to the router alone: SGLang's schedulers ran as they are"
            outcome.result.notes.append(note)
        return outcome

    def _run_in_memory(
        self, deployment: Deployment, workload: Workload, options: RunOptions
    ) -> Run:
        watch_for_runaways()
        replicas = deployment.layouts["prefill"].replicas
        ports = [_FIRST_BOOTSTRAP_PORT + replica for replica in range(replicas)]
        launch, host = self._launch(deployment, options, ports), dict[Any, Any]()

        def start(places: Sequence[Place], life: int, now_ns: int) -> Sequence[Rank]:
            return self._process.start([launch.spec(each, life, "", 0) for each in places], host)

        try:
            return self._run(deployment, workload, options, start, None)
        finally:
            self._process.end_run()

    def _run_in_processes(
        self, deployment: Deployment, workload: Workload, options: RunOptions
    ) -> Run:
        ports = free_ports(deployment.layouts["prefill"].replicas)
        launch = self._launch(deployment, options, ports)
        with tempfile.TemporaryDirectory() as scratch:
            logs = Path(options.engine_logs or scratch)
            evidence = Evidence(deployment, logs)

            def start(places: Sequence[Place], life: int, now_ns: int) -> Sequence[Rank]:
                folder = tempfile.mkdtemp(dir=scratch)
                specs = [launch.spec(place, life, folder, now_ns) for place in places]
                return [RankProcess(spec, evidence.log(places[0])) for spec in specs]

            return self._run(
                deployment, workload, options, start, evidence if options.engine_logs else None
            )

    def _launch(self, deployment: Deployment, options: RunOptions, ports: list[int]) -> Launch:
        return Launch(
            deployment,
            self.version,
            model_folder(self._scratch, deployment.model),
            transfer_backend(deployment.scenario, options.transport),
            ports,
            is_real=options.transport != MEMORY,
            keeps_logs=options.transport != MEMORY and bool(options.engine_logs),
        )

    def _run(
        self,
        deployment: Deployment,
        workload: Workload,
        options: RunOptions,
        start: StartReplica,
        evidence: Evidence | None,
    ) -> Run:
        scenario = deployment.scenario
        if (scenario.stand_ins or {}).get("router_leaves_other_leg"):
            scenario = replace(scenario, patches=(*scenario.patches, "router-leaves-other-leg"))
            deployment = replace(deployment, scenario=scenario)
        parts = load_parts(scenario)  # for the router
        view = WorldView(
            "sglang",
            is_in_order=True,
            failed_write_hold_ns=ns_from_s(timers_s(scenario.timeouts)["deferred_release"]),
            skipped_checks=_SKIPPED_CHECKS,
        )
        strays = StrayWrites(deployment)
        judge = Judge(deployment, view, (*options.observers, strays.observe))
        world = SglangWorld(deployment, judge, start)
        try:
            world.start(parts, workload)
            if evidence:
                evidence.follow(world)
            driver = Driver(world, workload, options, _STEPS_WITHOUT_PROGRESS)
            driver.run()
            stall = judge.finding if judge.finding and judge.finding.verdict == "stall" else None
            if evidence and stall:  # while it lasts
                evidence.write(world)
            if is_current(self.version):
                look_past_a_stall(driver, judge)
            judge.close()
            judge.recheck_tokens()
            if is_current(self.version):  # the older ones are judged as their models are
                strays.report_to(judge)
            outcome = judge.conclude()
            if evidence and not (stall and judge.finding is stall):
                evidence.write(world)
        finally:
            world.close()
        return outcome


def load() -> LoadedSglang:
    return LoadedSglang()
