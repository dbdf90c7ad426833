"""What decode's end needs however KV moves: prefill's routes, its ranks, and whether it lives."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from pdsim.core.events import Acquired, Released
from pdsim.core.keys import ns_from_s
from pdsim.core.messages import Address, HeadSlice
from pdsim.core.ports import REFUSED, SILENT
from pdsim.engine.req import DecodeReq
from pdsim.engine.scheduler import Scheduler
from pdsim.engine.transfer.ends import DecodeEnd
from pdsim.scenario.topology import kv_heads_of

_FIRST_BACKOFF_NS = 1_000_000


@dataclass(frozen=True, slots=True)
class Source:
    """A prefill rank that this rank must contact."""

    rank: int
    heads: HeadSlice | None  # None for a dummy, whose heads another source sends
    writes_metadata: bool


class RoutedTransfer:
    def __init__(self, req: DecodeReq, opened_ns: int) -> None:
        self.req = req
        self.replica = req.leg.prefill_replica
        self.epoch = req.leg.prefill_epoch
        self.opened_ns = opened_ns
        self.timer_started_ns = opened_ns
        self.routes: tuple[Address, ...] | None = None
        self.is_cancelled = False
        self.is_peer_dead = False
        self.failure: str | None = None


T = TypeVar("T", bound=RoutedTransfer)


class RoutedEnd(DecodeEnd, Generic[T]):
    kind: type[T]
    request_tables: ClassVar[tuple[str, ...]] = ("transfers", "unrouted")

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        super().__init__(scheduler)
        self.timeouts = scheduler.deployment.scenario.timeouts
        self.waiting_timeout_ns = ns_from_s(self.timeouts.waiting_s)
        self.http_timeout_ns = ns_from_s(self.timeouts.http_s)
        self.prefill = scheduler.deployment.layouts["prefill"]
        self.transfers: dict[int, T] = {}  # by room
        self.routes: dict[int, tuple[Address, ...]] = {}  # by replica
        self.unrouted: dict[int, dict[int, T]] = {}  # by replica being looked up, and room
        self.misses: dict[int, int] = {}  # by replica with a heartbeat
        self.__last_beat_ns: dict[int, int] = {}  # by replica whose heartbeat is resting
        self.__sources: dict[int, list[Source]] = {}

    # Routes

    def open(self, req: DecodeReq) -> None:
        transfer = self.transfers[req.room] = self.kind(req, self.ports.host.now_ns())
        self.ports.emit(Acquired("rooms", req.rid))
        replica = transfer.replica
        if replica not in self.misses:
            self.misses[replica] = 0
            self.ports.host.spawn("heartbeat", self.heartbeat(replica))
        elif (last_ns := self.__last_beat_ns.pop(replica, None)) is not None:
            self.ports.host.spawn("heartbeat", self.__beat(replica, last_ns))
        if not self.route(transfer):
            if replica not in self.unrouted:
                self.unrouted[replica] = {}
                self.start_lookup(replica)
            self.unrouted[replica][req.room] = transfer

    def start_lookup(self, replica: int) -> None:
        self.ports.host.spawn("route lookup", self.look_up(replica))

    def close(self, req: DecodeReq) -> None:
        if transfer := self.transfers.pop(req.room, None):
            self.unrouted.get(transfer.replica, {}).pop(req.room, None)
            self.ports.emit(Released("rooms", transfer.req.rid))

    def route(self, transfer: T) -> bool:
        """Use the cached routes, unless they are from before the request's prefill restarted."""
        routes = self.routes.get(transfer.replica)
        if routes is None or routes[0].epoch < transfer.epoch:
            return False
        transfer.routes = routes
        if routes[0].epoch > transfer.epoch:
            self.on_peer_dead(transfer)
        return True

    async def look_up(self, replica: int) -> None:
        """In a task of its own, so that a slow bootstrap server cannot block the scheduler."""
        waiting, backoff_ns = self.unrouted[replica], _FIRST_BACKOFF_NS
        while waiting:
            if routes := await self.ports.routes.lookup(replica, self.http_timeout_ns):
                self.routes[replica] = routes
                for room in [room for room, each in waiting.items() if self.route(each)]:
                    del waiting[room]
                self.scheduler.wake()
            else:
                self.scheduler.reach("lookup_failed")
                await self.ports.host.sleep(backoff_ns)
                backoff_ns = min(2 * backoff_ns, self.http_timeout_ns)
        del self.unrouted[replica]

    def sources_of(self, req: DecodeReq) -> list[Source]:
        dp_rank = req.room % self.prefill.dp_size
        if dp_rank not in self.__sources:
            self.__sources[dp_rank] = self.map_ranks(dp_rank)
        return self.__sources[dp_rank]

    def map_ranks(self, dp_rank: int) -> list[Source]:
        """The prefill ranks whose heads overlap this rank's, on every pipeline stage."""
        place, theirs = self.scheduler.place, self.prefill.attn_tp_size
        first = place.attn_tp_rank * theirs // place.layout.attn_tp_size
        peers = range(first, first + max(1, theirs // place.layout.attn_tp_size))
        slices = [self.head_slice(peer) for peer in peers]
        targets = [heads.target for heads in slices]
        return [
            Source(
                rank=self.prefill.rank_at(stage, dp_rank, peer),
                heads=heads if targets.index(heads.target) == index else None,
                writes_metadata=stage == self.prefill.pp_size - 1 and index == 0,
            )
            for stage in range(self.prefill.pp_size)
            for index, (peer, heads) in enumerate(zip(peers, slices, strict=True))
        ]

    def head_slice(self, prefill_attn_tp_rank: int) -> HeadSlice:
        model, mine = self.scheduler.deployment.model, self.scheduler.place.shard.kv_heads
        theirs = kv_heads_of(model, self.prefill.attn_tp_size, prefill_attn_tp_rank)
        first = max(mine.start, theirs.start)
        return HeadSlice(first - theirs.start, first - mine.start, min(len(mine), len(theirs)))

    def failure_of(self, req: DecodeReq) -> str | None:
        return self.transfers[req.room].failure

    def fail(self, transfer: T, reason: str) -> None:
        transfer.failure = transfer.failure or reason

    # The heartbeat

    async def heartbeat(self, replica: int) -> None:
        await self.__beat(replica, self.ports.host.now_ns())

    async def __beat(self, replica: int, last_ns: int) -> None:
        """It rests while it has nothing to watch, so an idle year costs nothing, and keeps time."""
        host, interval_ns = self.ports.host, ns_from_s(self.timeouts.heartbeat_interval_s)
        since_beat_ns = (host.now_ns() - last_ns) % interval_ns
        while True:
            await host.sleep(interval_ns - since_beat_ns)
            since_beat_ns = 0
            # A probe says nothing about a transfer that was opened after it.
            watched = [each for each in self.transfers.values() if each.replica == replica]
            if not watched:
                self.__last_beat_ns[replica] = host.now_ns()
                return
            self.on_probe(replica, await self.probe(replica), watched)

    async def probe(self, replica: int) -> int:
        return await self.ports.routes.probe(replica, self.http_timeout_ns)

    def on_probe(self, replica: int, answer: int, watched: list[T]) -> None:
        self.misses[replica] = self.misses[replica] + 1 if answer == SILENT else 0
        is_silent = self.misses[replica] >= self.timeouts.heartbeat_max_failures
        for transfer in watched:
            if answer == REFUSED or answer > transfer.epoch:
                self.on_peer_dead(transfer)
            elif is_silent:
                # Silence fails the request but frees nothing: the writer may only be cut off.
                self.scheduler.reach("heartbeat_lost", transfer.req.rid)
                self.fail(transfer, "prefill stopped answering heartbeats")
                self.scheduler.wake()
            elif answer != SILENT:
                self.on_peer_alive(transfer)

    def on_peer_alive(self, transfer: T) -> None:
        """A probe has been answered, by the prefill that has the request."""

    def on_peer_dead(self, transfer: T) -> None:
        self.scheduler.reach("prefill_found_dead", transfer.req.rid)
        transfer.is_peer_dead = True
        self.fail(transfer, "prefill died")
        self.scheduler.wake()
