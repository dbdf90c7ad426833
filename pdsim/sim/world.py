"""Puts a deployment together in simulation, and takes replicas down and up."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pdsim.core.events import Crashed, Event
from pdsim.core.findings import Finding, Stuck, Wait
from pdsim.core.keys import ROLES, Role
from pdsim.core.messages import Address, ReplicaDown, ReplicaUp
from pdsim.core.ports import NodePorts, RankPorts
from pdsim.core.request import Workload
from pdsim.core.result import ForwardObserver
from pdsim.core.stacks import coroutine_stack, error_stack
from pdsim.engine.nodes import start_rank, start_router
from pdsim.engine.parts import Parts
from pdsim.engine.router import Router
from pdsim.engine.scheduler import Scheduler
from pdsim.faults import timing
from pdsim.faults.injector import Injector
from pdsim.judge.history import PAGE_EVENTS
from pdsim.judge.judge import URGENT, Judge
from pdsim.judge.view import WorldView
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import ROUTER, Place
from pdsim.sim.audit import leftovers
from pdsim.sim.card import Card
from pdsim.sim.colocated import MixedCompute, MixedFeatureCompute, SharedProvenance
from pdsim.sim.cost import CostModel
from pdsim.sim.device import Device
from pdsim.sim.executor import SimExecutor
from pdsim.sim.feature_compute import FeatureCompute
from pdsim.sim.feature_costs import FeatureCosts
from pdsim.sim.front_end import router_mailbox
from pdsim.sim.groups import Meeting, SimGroup
from pdsim.sim.host import SimHost
from pdsim.sim.kernel import Kernel, Task
from pdsim.sim.kv import Fabric, RankMemory, SimTransport
from pdsim.sim.lanes import Lanes
from pdsim.sim.links import Links
from pdsim.sim.network import Network, RouteTable, SimMailbox, SimRoutes
from pdsim.sim.pace import Pace
from pdsim.sim.provenance import Provenance


def simulated(has_tokens: bool, tells_all: bool = False) -> WorldView:
    return WorldView("sim", has_tokens, is_in_order=True, tells_all=tells_all)


class World:
    """`parks` skips idle polls, and `multi_steps` plain decode steps. Neither changes a result."""

    def __init__(
        self,
        deployment: Deployment,
        judge: Judge,
        parks: bool = True,
        multi_steps: bool = True,
        computes_tokens: bool = True,
        costs_of: Deployment | None = None,  # the whole, if this is a slice of it
    ) -> None:
        self.deployment = deployment
        self.judge = judge
        self.kernel = Kernel(self._on_error)
        judge.clock = lambda: self.kernel.now_ns
        judge.look = lambda since_ns: (self.waits(since_ns), self.stuck())
        self.network = Network(self.kernel, deployment, judge.hammered)
        links = Links(self.kernel, deployment.scenario.link, judge.busy)
        self.fabric = Fabric(self.kernel, deployment, links)
        self._whole = costs_of or deployment
        self.costs = {role: CostModel(self._whole, role) for role in ROLES}
        self.schedulers: dict[int, Scheduler[Any]] = {}
        self.router: Router | None = None
        self.paces: dict[tuple[Role, int], Pace] = {}
        self.defers_judging = False  # for a driver that calls `judge.catch_up` now and then
        self.on_forward: ForwardObserver | None = None
        self._parks = parks
        self._card = None
        if deployment.scenario.shared_card:
            self._card = Card(self.kernel, self.costs["decode"], judge.busy)
        links.shared_card = self._card
        # Such a fault, or another rank's turn on the card, may fall between any two steps.
        splits_steps = any(map(_splits_steps, deployment.scenario.faults))
        self._multi_steps = multi_steps and not splits_steps and not self._card
        self._is_toy = computes_tokens and deployment.model.is_toy
        self._epochs: dict[tuple[Role, int], int] = {}
        self._injector = Injector(deployment)
        self._parts = Parts()
        self._router_mailbox = router_mailbox(self.network, judge.busy)

    def start(self, parts: Parts, workload: Workload | None) -> Router:
        self._parts = parts
        for role in ROLES:
            for replica in range(self.deployment.layouts[role].replicas):
                self._start_replica(role, replica, 0)
        ports = self._injector.wrap_router(self.router_ports())
        router = self.router = start_router(self.deployment, ports, parts, workload)
        self._injector.start_timed_faults(router, self.kill, self.restart)
        return router

    def router_ports(self) -> NodePorts:
        host = SimHost(self.kernel, ROUTER, self.task_name, None)
        return NodePorts(host=host, mailbox=self._router_mailbox, emit=self._emitter(ROUTER))

    def replica_ports(self, role: Role, replica: int) -> list[RankPorts]:
        """A new life of the replica, with nothing running on it yet."""
        deployment, kernel = self.deployment, self.kernel
        places, cost = deployment.replica(role, replica), self.costs[role]
        epoch = self._epochs[role, replica] = self._epochs.get((role, replica), -1) + 1
        memories = [self._memory(place) for place in places]
        tp_size = places[0].layout.tp_size
        devices = [
            Device(
                kernel,
                self.judge,
                cost,
                memories[first : first + tp_size],
                self._card,
                self.on_forward,
            )
            for first in range(0, len(places), tp_size)
        ]
        for device in devices:
            self._equip(device, role)
        nodes = range(places[0].node, places[-1].node + 1)
        stepper = devices[0] if self._multi_steps else None
        pace = Pace(kernel, nodes, cost.tick_ns, self.judge.last_progress_ns, self._parks, stepper)
        self.paces[role, replica] = pace
        if role == "prefill":
            self.network.route_tables[replica] = RouteTable(epoch)
        meetings: dict[range, Meeting] = {}
        all_ports = []
        for place, memory in zip(places, memories, strict=True):
            address = Address(place.node, epoch)
            self.fabric.memories[address] = memory
            groups: dict[range, SimGroup] = {}
            for ranks in (place.group_ranks(name) for name in ("attn_tp", "tp", "pp")):
                if ranks not in meetings:
                    meetings[ranks] = Meeting(kernel, self.judge, [places[rank] for rank in ranks])
                groups[ranks] = SimGroup(meetings[ranks], ranks.index(place.rank))
            ports = RankPorts(
                host=SimHost(kernel, place.node, self.task_name, pace),
                mailbox=SimMailbox(self.network, address, partial(pace.poke, place.node)),
                emit=self._emitter(place.node),
                router=self._router_mailbox.address,
                attn_tp=groups[place.group_ranks("attn_tp")],
                tp=groups[place.group_ranks("tp")],
                pp=groups[place.group_ranks("pp")],
                executor=SimExecutor(devices[place.pp_rank], memory, deployment.scenario.page_size),
                transport=SimTransport(self.fabric, address, memory),
                routes=SimRoutes(self.network, place, address),
            )
            all_ports.append(ports)
        return all_ports

    def start_rank(self, place: Place, ports: RankPorts) -> None:
        self.schedulers[place.node] = start_rank(self.deployment, place, ports, self._parts)

    def kill(self, role: Role, replica: int) -> None:
        nodes = [place.node for place in self.deployment.replica(role, replica)]
        self.kernel.kill(nodes.__contains__)
        for node in nodes:
            del self.fabric.memories[Address(node, self._epochs[role, replica])]
            self.schedulers.pop(node, None)
        del self.paces[role, replica]
        if role == "prefill":
            del self.network.route_tables[replica]
        self._router_mailbox.accept(ReplicaDown(role, replica), nodes[0], self.network.latency_ns)

    def restart(self, role: Role, replica: int) -> None:
        self._start_replica(role, replica, self.network.latency_ns)

    def holds_unseen_work(self) -> bool:
        """Whether a rank has a request in hand that no event has told of yet."""
        return False

    def close(self) -> None:
        self.kernel.kill(lambda node: True)

    # For findings

    def audit(self) -> Iterator[Finding]:
        if self.router:
            yield from leftovers("router", "the router", self.router)
        for scheduler in self.schedulers.values():
            yield from leftovers(scheduler.place.role, scheduler.place.name, scheduler)

    def task_name(self, task: Task) -> str:
        node = self.deployment.name(task.node)
        return node if task.name in ("scheduler", "router") else f"{node} {task.name}"

    def waits(self, since_ns: int) -> list[Wait]:
        """The tasks that have been blocked since then, if a scheduler is among them."""
        blocked = [
            task for task in self.kernel.tasks if task.blocker and task.resumed_ns < since_ns
        ]
        if not any(task.name in ("scheduler", "router") for task in blocked):
            return []
        waits = []
        for task in blocked:
            if task.blocker and task.name != "fault":
                operation, others = task.blocker.describe_wait(task)
                stack = coroutine_stack(task.body)
                waits.append(Wait(self.task_name(task), others, operation, stack))
        return waits

    def stuck(self) -> list[Stuck]:
        return [each for scheduler in self.schedulers.values() for each in scheduler.stuck()]

    def _start_replica(self, role: Role, replica: int, notice_ns: int) -> None:
        places, all_ports = (
            self.deployment.replica(role, replica),
            self.replica_ports(role, replica),
        )
        for place, ports in zip(places, all_ports, strict=True):
            self.start_rank(place, self._injector.wrap_rank(place, ports))
        up = ReplicaUp(role, replica, tuple(ports.mailbox.address for ports in all_ports))
        self._router_mailbox.accept(up, places[0].node, notice_ns)

    def _shares_prompts(self, role: Role) -> bool:
        """Whether requests that decode may share their prompts' pages."""
        deployment = self.deployment
        return role == "decode" and (
            deployment.decode_prefills or "decode_cache" in deployment.features
        )

    def _equip(self, device: Device, role: Role) -> None:
        deployment, is_shared = self.deployment, self._shares_prompts(role)
        if deployment.capacities[role].beside_pages or deployment.scenario.lora:
            kind = MixedFeatureCompute if is_shared else FeatureCompute
            device.compute = kind(device.memories, deployment)
            device.feature_costs = FeatureCosts(self._whole, role)
        elif is_shared:
            device.compute = MixedCompute(device.memories)

    def _memory(self, place: Place) -> RankMemory:
        toy = None
        if self._is_toy:
            from pdsim.sim.toy_memory import ToyMemory

            toy = ToyMemory(self.deployment, place)
        kind = SharedProvenance if self._shares_prompts(place.role) else Provenance
        given = self.deployment, place, self.judge.clock, self.judge.misread
        has_lanes = self.deployment.capacities[place.role].beside_pages
        provenance = Lanes(kind, *given) if has_lanes else kind(*given)
        return RankMemory(
            place, provenance, toy, lambda: self.paces[place.role, place.replica].poke(place.node)
        )

    def _emitter(self, node: int) -> Any:
        env, judge = self.kernel.env, self.judge
        backlog = judge.backlog

        def emit(event: Event) -> None:
            judge.observe(env._now, node, event)

        def defer(event: Event) -> None:
            backlog.append((env._now, node, event))
            if type(event) in URGENT or len(backlog) > PAGE_EVENTS:
                judge.catch_up()

        return defer if self.defers_judging else emit

    def _on_error(self, task: Task, error: BaseException) -> None:
        crashed = Crashed(f"{type(error).__name__}: {error}", error_stack(error))
        self._emitter(task.node)(crashed)
        self.judge.catch_up()


def _splits_steps(fault: faults.BaseFault) -> bool:
    if fault.when and fault.when.point == "decode.token":
        return True
    return isinstance(fault, (*timing.KINDS, faults.Crash)) and fault.role == "decode"
