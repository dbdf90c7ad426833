"""One run on one rank: the real ports, and the engine on top of them."""

import asyncio
import inspect
import runpy
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from pdsim.core.ports import RankPorts
from pdsim.engine.nodes import start_rank
from pdsim.engine.scheduler import Scheduler
from pdsim.faults.injector import Injector
from pdsim.patches.load import load_parts
from pdsim_backends import wire
from pdsim_backends.executors import hidden_states
from pdsim_backends.executors.factory import open_executor
from pdsim_backends.executors.pool import KVPool, PoolShape
from pdsim_backends.groups.all_reduce import RanksMissing
from pdsim_backends.groups.coordinator import GroupCoordinator
from pdsim_backends.groups.host_group import Alone, GlooGroup
from pdsim_backends.groups.order import CollectiveOrder
from pdsim_backends.node.host import LoopHost
from pdsim_backends.node.mailbox import ZmqMailbox
from pdsim_backends.node.records import Mismatch, Snapshot
from pdsim_backends.node.routes import HttpRoutes
from pdsim_backends.node.serial_thread import in_thread
from pdsim_backends.worker.executor import GatedExecutor
from pdsim_backends.worker.resources import RankResources
from pdsim_backends.worker.transport import MoverTransport
from pdsim_backends.worker.uplink import Uplink


class RankRun:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        uplink: Uplink,
        resources: RankResources,
        job: wire.Prepare,
    ) -> None:
        self._uplink = uplink
        self._resources = resources
        self._job = job
        self._deployment = deployment = job.deployment
        self._place = place = deployment.place(resources.assignment.node)
        self._program = _load_program(job.program) if job.program else None
        self._parts = load_parts(deployment.scenario)
        self._injector = Injector(deployment, self._announce)
        self._host = LoopHost(loop, uplink.emit, follows=not place.is_leader)
        buffer_messages = deployment.scenario.link.socket_buffer_messages
        self._mailbox = ZmqMailbox(self._host, uplink.host, place.node, job.epoch, buffer_messages)
        self._groups: list[GlooGroup] = []
        self._orders: list[CollectiveOrder] = []
        self._scheduler: Scheduler[Any] | None = None
        self._stop = asyncio.Event()
        self._executor = self._open_executor()
        resources.groups.tp.raise_if_timed_out()  # in warming up
        self.peer_info = wire.PeerInfo(
            resources.assignment.process, self._mailbox.address, resources.mover.peer_info
        )

    def connect(self, directory: wire.Connect) -> None:
        deployment, place, groups = self._deployment, self._place, self._resources.groups
        peers = [
            c for c in directory.peer_infos if deployment.place(c.address.node).role != place.role
        ]
        self._resources.link(peers, directory.alive)
        self._addresses = {
            peer_info.address.node: peer_info.address for peer_info in directory.peer_infos
        }
        self._mailbox.connect(
            [directory.router, *(peer_info.address for peer_info in directory.peer_infos)]
        )
        processes = {
            (peer_info.address.node, peer_info.address.epoch): peer_info.process
            for peer_info in peers
        }
        self._transport = MoverTransport(
            self._host, self._uplink.work, self._resources.mover, deployment, place, processes
        )
        tp = self._open_group("tp", groups.tp)
        self._ports = RankPorts(
            host=self._host,
            mailbox=self._mailbox,
            emit=self._uplink.emit,
            router=directory.router,
            attn_tp=self._open_group("attn_tp", groups.attn_tp) if place.layout.dp_size > 1 else tp,
            tp=tp,
            pp=self._open_group("pp", groups.pp),
            executor=self._executor,
            transport=self._transport,
            routes=HttpRoutes(
                self._host, directory.route_servers, place.replica, self._mailbox.address
            ),
        )

    def obey(self, command: wire.Start | wire.Trigger | wire.Stop) -> None:
        if isinstance(command, wire.Stop):
            self._stop.set()
        elif isinstance(command, wire.Trigger):
            self._injector.trigger(command.index, command.at_ns)
        else:
            self._host.origin_ns = self._uplink.begin_run(command.origin_ns)
            self._host.spawn("start", self._start())

    def snapshot(self) -> Snapshot:
        return Snapshot(
            tasks=self._host.task_states(),
            busy_iterations=self._host.busy_iterations,
            stuck=self._scheduler.stuck() if self._scheduler else [],
            calls={order.name: list(order.calls) for order in self._orders},
        )

    async def until_stopped(self) -> wire.Stopped:
        await self._stop.wait()
        self._uplink.end_run()
        await self._host.stop()
        self._mailbox.close()
        closing = [in_thread("closing", self._executor.close), *self._transport.close()]
        closing += [future for group in self._groups for future in group.close()]
        await asyncio.gather(*map(asyncio.wrap_future, closing))
        hidden_states.drop_all()
        tp = self._resources.groups.tp
        # A late write would land in the next run, and a timed-out group has lost count of barriers.
        is_reusable = not (self._transport.has_timed_out or self._has_given_up())
        return wire.Stopped(self._mailbox.refused, list(tp.all_reduces), tp.notes(), is_reusable)

    async def _start(self) -> None:
        if self._program is None:
            ports = self._injector.wrap_rank(self._place, self._ports)
            self._scheduler = start_rank(self._deployment, self._place, ports, self._parts)
            return
        arguments = () if self._job.argument is None else (self._job.argument,)
        try:
            offered = {"resources": self._resources, "deployment": self._deployment}
            wanted = inspect.signature(self._program).parameters
            keywords = {name: each for name, each in offered.items() if name in wanted}
            value = await self._program(
                self._ports, self._place, self._addresses, *arguments, **keywords
            )
            self._resources.groups.tp.raise_if_timed_out()
            self._uplink.send(wire.Returned(value))
        except Exception:
            self._uplink.send(wire.Failed(traceback.format_exc(), bad_input=False))

    def _open_executor(self) -> GatedExecutor:
        resources, order = self._resources, None
        if resources.forward_channel:
            name = f"{self._group_name('tp')} stream"
            order = CollectiveOrder(
                name, resources.forward_channel, self._nodes("tp"), self._diverged
            )
            self._orders.append(order)
        resources.groups.tp.prefer(self._deployment.scenario.side(self._place.role).all_reduce)
        pool = KVPool(PoolShape.of(self._deployment, self._place), resources.mover.memory["kv"])
        opener = partial(
            open_executor,
            self._deployment,
            self._place,
            pool,
            resources.groups.tp.all_reduce,
            # Inside a model's graph, Mooncake's all-reduce has never been seen to finish.
            capturable=self._deployment.scenario.side(self._place.role).all_reduce != "mooncake",
            turns=resources.turns,
            symmetric_pool=resources.groups.tp.symmetric_pool,
            nccl_lock=resources.forward_lock,
        )
        attn_tp_size = self._place.layout.attn_tp_size
        return GatedExecutor(
            self._host,
            self._uplink.work,
            order,
            attn_tp_size,
            lambda gate: opener(gate=gate),
            self._has_given_up,
        )

    def _has_given_up(self) -> bool:
        try:
            self._resources.groups.tp.raise_if_timed_out()
        except RanksMissing as error:
            nodes = self._nodes("tp")
            self._uplink.send(wire.GaveUp(error.algorithm, [nodes[rank] for rank in error.ranks]))
            return True
        return False

    def _open_group(self, kind: str, coordinator: GroupCoordinator) -> Alone | GlooGroup:
        if coordinator.size == 1:
            return Alone()
        link = self._resources.stage_link if kind == "pp" else None
        name, nodes = self._group_name(kind), self._nodes(kind)
        group = GlooGroup(name, self._host, coordinator.channel, nodes, self._diverged, link)
        self._groups.append(group)
        self._orders.append(group.order)
        return group

    def _nodes(self, kind: str) -> list[int]:
        return [self._place.node - self._place.rank + r for r in self._place.group_ranks(kind)]

    def _group_name(self, kind: str) -> str:
        place = self._place
        return f"{place.role}{place.replica}/{kind}{place.group_ranks(kind)[0]}"

    def _announce(self, index: int, at_ns: int) -> None:
        self._uplink.send(wire.Trigger(index, at_ns))

    def _diverged(self, mismatch: Mismatch) -> None:
        self._uplink.send(wire.Diverged(mismatch))


def _load_program(name: str) -> Callable[..., Any]:
    source, _, function = name.rpartition(":")
    names = runpy.run_path(source) if source.endswith(".py") else vars(import_module(source))
    program: Callable[..., Any] = names[function]
    return program
