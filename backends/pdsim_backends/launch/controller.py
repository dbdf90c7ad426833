"""One run's ranks, as the launcher steers them: made ready, started, killed, inspected, stopped."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.events import Crashed
from pdsim.core.messages import Address
from pdsim.scenario.colocated import as_written
from pdsim.scenario.topology import ROUTER
from pdsim_backends import wire
from pdsim_backends.launch.fleet import Allocation, Fleet, Incarnation, Replica
from pdsim_backends.launch.process import Notification, RankLost, RankProcess, all_of
from pdsim_backends.node.host import LoopHost
from pdsim_backends.node.mailbox import ZmqMailbox
from pdsim_backends.node.records import Snapshot
from pdsim_backends.node.routes import RouteServer

_PATIENCE_S = 10  # with a rank that should answer at once, on a machine that may be loaded
_STOP_PATIENCE_S = 20
_LEAST_START_S, _START_S = 120, 1800  # weights may have to be loaded, and kernels compiled
_DOUBT_S = 3  # with one that may never answer


class RunController:
    """It also holds the router's host and mailbox, and the route servers."""

    def __init__(
        self, fleet: Fleet, allocation: Allocation, on_crash: Callable[[Crashed], None]
    ) -> None:
        self.deployment = deployment = allocation.deployment
        self.notes = list(allocation.notes)
        self.live: dict[Replica, Incarnation] = {}
        self.host = LoopHost(asyncio.get_running_loop(), on_crash)
        buffer_messages = deployment.scenario.link.socket_buffer_messages
        self.mailbox = ZmqMailbox(self.host, fleet.host, ROUTER, 0, buffer_messages)
        self._fleet = fleet
        self._waiting = {
            replica: list(incarnations) for replica, incarnations in allocation.incarnations.items()
        }
        self._addresses: dict[int, Address] = {}  # by process
        self._servers: dict[Replica, RouteServer] = {}

    @property
    def ranks(self) -> list[RankProcess]:
        return [rank for incarnation in self.live.values() for rank in incarnation]

    async def prepare(
        self, timeout_s: float | None, program: str | None = None, argument: Any = None
    ) -> None:
        """Returns when every rank is warm and connected, which is when the run's clock starts."""
        for replica, incarnations in self._waiting.items():
            if replica[0] == "prefill":
                nodes = [rank.node for rank in incarnations[0]]
                self._servers[replica] = RouteServer(self.host.loop, self._fleet.host, nodes)
        epochs = {
            rank: epoch
            for incarnations in self._waiting.values()
            for epoch, incarnation in enumerate(incarnations)
            for rank in incarnation
        }

        # A rank validates the scenario's keys as it decodes them.
        sent = replace(self.deployment, scenario=as_written(self.deployment.scenario))

        async def prepare(rank: RankProcess) -> wire.PeerInfo:
            assert rank.assignment
            command = wire.Prepare(rank.assignment, sent, epochs[rank], program, argument)
            return (await rank.ask(command, wire.Prepared)).peer_info

        limit_s = _START_S if timeout_s is None else max(timeout_s, _LEAST_START_S)
        try:
            async with asyncio.timeout(limit_s):
                peer_infos = await all_of(map(prepare, epochs))
                servers = [server.address for server in self._servers.values()]
                connect = wire.Connect(
                    peer_infos, self.mailbox.address, servers, self._fleet.alive()
                )
                await all_of(rank.ask(connect, wire.Ready) for rank in epochs)
        except TimeoutError:
            places = [
                f"{self.deployment.name(node)} stands at {' < '.join(snapshot.runaway[:-5:-1])}"
                for node, snapshot in await all_of(map(_inspect, epochs))
                if snapshot and snapshot.runaway
            ]
            cause = (
                f"the ranks were not ready in {limit_s:g} s; raise --timeout, or try `pdsim doctor`"
            )
            raise InputError("\n".join([cause, *places])) from None
        except RankLost as lost:
            name, lines = self.deployment.name(lost.rank.node), self.log_tail(lost.rank)
            cause = "\n".join([lost.traceback.rstrip() or await self.exit_cause(lost.rank), *lines])
            raise InputError(f"{name} could not start; try `pdsim doctor`.\n{cause}") from lost
        self._addresses = {peer_info.process: peer_info.address for peer_info in peer_infos}
        self.mailbox.connect([self.mailbox.address, *self._addresses.values()])
        self.host.origin_ns = time.monotonic_ns()

    def start(
        self, replica: Replica, on_notification: Callable[[RankProcess, Notification], None]
    ) -> tuple[Address, ...]:
        """The replica's next incarnation."""
        incarnation = self.live[replica] = self._waiting[replica].pop(0)
        addresses = tuple(self._addresses[rank.number] for rank in incarnation)
        if replica in self._servers:
            self._servers[replica].start(addresses[0].epoch)
        for rank in incarnation:
            rank.on_notification = on_notification
            rank.send(wire.Start(self.host.origin_ns))
        return addresses

    async def kill(self, replica: Replica) -> None:
        """With SIGKILL. Its route server goes last, because a refusal must prove it dead."""
        incarnation = self.live.pop(replica)
        for rank in incarnation:
            rank.send(wire.Die())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(all_of(rank.gone.wait() for rank in incarnation), _PATIENCE_S)
        self._fleet.terminate(incarnation)
        if replica in self._servers:
            self._servers[replica].stop()

    async def inspect(self) -> dict[int, Snapshot | None]:
        """By node. None for a rank that does not answer."""
        snapshots = dict(await all_of(map(_inspect, self.ranks)))
        return {ROUTER: Snapshot(tasks=self.host.task_states())} | snapshots

    async def exit_cause(self, rank: RankProcess) -> str:
        """Of a rank whose connection has closed."""
        for _ in range(100):
            if (status := self._fleet.forkserver.status(rank.number)) is not None:
                if status < 0:
                    return f"its process was killed by {signal.Signals(-status).name}"
                return f"its process ended with status {status}"
            await asyncio.sleep(0.01)
        return "its process has gone"

    def log_tail(self, rank: RankProcess) -> list[str]:
        return self._fleet.forkserver.log(rank.number)

    async def stop(self, in_doubt: bool = False) -> None:
        """Ranks that do not all wind up cannot serve another run, and are killed."""
        await self.host.stop()
        ranks = self.ranks + [
            r
            for incarnations in self._waiting.values()
            for incarnation in incarnations
            for r in incarnation
        ]
        try:
            stopping = all_of(rank.ask(wire.Stop(), wire.Stopped) for rank in ranks)
            stopped = await asyncio.wait_for(stopping, _DOUBT_S if in_doubt else _STOP_PATIENCE_S)
        except (TimeoutError, RankLost):
            self._fleet.terminate_all()
            return
        if all_reduces := sorted({name for each in stopped for name in each.all_reduces}):
            self.notes.append(f"all-reduce: {', '.join(all_reduces)}")
        self.notes += [note for each in stopped for note in each.notes]
        if refused := self.mailbox.refused + sum(each.refused_messages for each in stopped):
            self.notes.append(f"malformed control messages refused: {refused}")
        for rank in ranks:
            rank.on_notification = lambda rank, notification: None
        if not all(each.is_reusable for each in stopped):
            self._fleet.terminate_all()

    async def close(self) -> None:
        await self.host.stop()
        self.mailbox.close()
        for server in self._servers.values():
            server.close()


async def _inspect(rank: RankProcess) -> tuple[int, Snapshot | None]:
    try:
        answer = await asyncio.wait_for(rank.ask(wire.Inspect(), wire.Inspected), _DOUBT_S)
    except (TimeoutError, RankLost):
        return rank.node, None
    return rank.node, answer.snapshot
