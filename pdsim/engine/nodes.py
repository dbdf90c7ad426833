"""Assembles a node from its parts and starts its tasks. This is all that a world calls."""

from typing import Any

from pdsim.core.ports import NodePorts, RankPorts
from pdsim.core.request import Workload
from pdsim.engine.client import Client
from pdsim.engine.colocated.mixed import MixedScheduler
from pdsim.engine.colocated.router import ColocatedRouter
from pdsim.engine.colocated.scheduler import ColocatedScheduler
from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.parts import Part, Parts
from pdsim.engine.pipeline import PipelineScheduler
from pdsim.engine.prefill import PrefillScheduler
from pdsim.engine.pull_router import PullRouter
from pdsim.engine.recompute import RecomputingScheduler
from pdsim.engine.router import Router
from pdsim.engine.scheduler import Scheduler
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place


def start_rank(
    deployment: Deployment, place: Place, ports: RankPorts, parts: Parts
) -> Scheduler[Any]:
    kind: type[Scheduler[Any]] = DecodeScheduler
    if place.role == "prefill":
        kind = PipelineScheduler if place.layout.pp_size > 1 else PrefillScheduler
    elif deployment.scenario.colocated:
        kind = MixedScheduler if deployment.mixes_batches else ColocatedScheduler
    elif deployment.scenario.transfer.recomputes:
        kind = RecomputingScheduler
    parts = parts.for_node(ports.emit)
    scheduler = parts.make(kind, parts.declared_in(deployment), place, ports, parts)

    async def run() -> None:
        if parts.mixins:
            _set_up(scheduler, scheduler.kv, *vars(scheduler).values())
        await scheduler.run()

    ports.host.spawn("scheduler", run())
    return scheduler


def start_router(
    deployment: Deployment, ports: NodePorts, parts: Parts, workload: Workload | None
) -> Router:
    """Without a workload, the caller submits requests itself."""
    kind: type[Router] = PullRouter if deployment.scenario.transfer.pulls else Router
    if deployment.scenario.colocated:
        kind = ColocatedRouter
    parts = parts.for_node(ports.emit)
    router = parts.make(kind, deployment, ports, parts)

    async def run() -> None:
        _set_up(router, router.courier, *router.policies.values())
        router.read_inbox()
        if workload is not None:
            ports.host.spawn("client", Client(router, workload).run())
        await router.run()

    ports.host.spawn("router", run())
    return router


def _set_up(*candidates: object) -> None:
    # Inside the node's first task, so that a patch that raises here is a finding like any other.
    for candidate in candidates:
        if isinstance(candidate, Part):
            candidate.setup()
