"""The rank processes that are alive, kept from run to run for as long as they suit."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass

from pdsim.core.errors import InputError
from pdsim.core.keys import ROLES, Role
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.faults import Crash
from pdsim.scenario.topology import Place
from pdsim_backends import wire
from pdsim_backends.launch.forkserver import Forkserver
from pdsim_backends.launch.placement import Placement
from pdsim_backends.launch.process import RankProcess, Rendezvous
from pdsim_backends.launch.torchrun import Torchrun
from pdsim_backends.transports.catalog import TransportKind
from pdsim_backends.transports.sizes import Space, sizes_bytes

Replica = tuple[Role, int]
Incarnation = list[RankProcess]  # a replica's processes, from one start to its death

MOST_LOCAL_RANKS = 64
LOOPBACK = "127.0.0.1"

# Room to spare, so that the next run's pools are likely to fit without new processes.
_LEAST_BYTES: dict[Space, int] = {"kv": 128 * 2**20, "slots": 16 * 2**20}
_JOIN_POLL_S = 0.01


@dataclass(frozen=True)
class Allocation:
    """Processes for one run. Each restart that it may need has spare ones, already warm."""

    deployment: Deployment  # with pools that fit
    incarnations: dict[Replica, list[Incarnation]]
    notes: list[str]


class Fleet:
    def __init__(self, use_gpu: bool, torchrun: Torchrun | None) -> None:
        self.host = torchrun.host if torchrun else LOOPBACK
        self.forkserver = Forkserver()
        self._use_gpu = use_gpu
        self._torchrun = torchrun
        self._rendezvous = Rendezvous()
        self._numbers = itertools.count()
        self._incarnations: dict[Replica, list[Incarnation]] = {}
        self._started: set[int] = set()
        self._fixed_settings: object = None

    async def allocation(self, deployment: Deployment, kind: TransportKind) -> Allocation:
        lives = _lives(deployment)
        self._check(deployment, kind, lives)
        if (settings := _fixed_settings(deployment, kind)) != self._fixed_settings:
            self.terminate_all()
            self._fixed_settings = settings
        for incarnations in list(self._incarnations.values()):
            for incarnation in [
                incarnation
                for incarnation in incarnations
                if any(rank.gone.is_set() for rank in incarnation)
            ]:
                self.terminate(incarnation)
                if kind.crash_refusal:
                    self.terminate_all()
        await self._start_missing(deployment, lives)
        needed = {replica: self._incarnations[replica][:count] for replica, count in lives.items()}
        ranks = [
            rank
            for incarnations in needed.values()
            for incarnation in incarnations
            for rank in incarnation
        ]
        placement = Placement.of(deployment, {r.node: r.machine for r in ranks}, self._use_gpu)
        if kind.maps_peers and not placement.is_one_host:
            raise InputError(f"{kind.name} works within one host; use `--transport mooncake`")
        fitted, notes = placement.fit_pools(
            deployment, Counter(rank.node for rank in ranks), kind.symmetric
        )
        if not all(_has_room(rank, fitted) for rank in ranks):
            self.terminate_all()
            return await self.allocation(deployment, kind)
        for incarnations in needed.values():
            for incarnation in incarnations:
                for rank in incarnation:
                    rank.assignment = rank.assignment or self._assignment(
                        rank, incarnation, fitted, kind, placement
                    )
        return Allocation(fitted, needed, placement.notes() + notes)

    def alive(self) -> set[int]:
        return {rank.number for rank in self._ranks()}

    def terminate(self, incarnation: Incarnation) -> None:
        """Returns once its processes are gone."""
        for incarnations in self._incarnations.values():
            if incarnation in incarnations:
                incarnations.remove(incarnation)
        for rank in incarnation:
            rank.hang_up()
        self.forkserver.kill([rank.number for rank in incarnation])
        self._started -= {rank.number for rank in incarnation}

    def terminate_all(self) -> None:
        for rank in self._ranks():
            rank.hang_up()
        self._incarnations.clear()
        if self._started:
            self.forkserver.kill(list(self._started))
            self._started.clear()

    def close(self) -> None:
        try:
            self.terminate_all()
        finally:
            self._rendezvous.close()

    def _ranks(self) -> list[RankProcess]:
        return [
            rank
            for incarnations in self._incarnations.values()
            for incarnation in incarnations
            for rank in incarnation
        ]

    def _check(self, deployment: Deployment, kind: TransportKind, lives: Counter[Replica]) -> None:
        if deployment.scenario.transfer.pulls and not kind.reads:
            raise InputError(
                f"transfer.mode: pull needs reads, which `--transport {kind.name}` lacks; "
                "use `--transport nixl` or `--transport mooncake`"
            )
        sides = map(deployment.scenario.side, deployment.layouts)
        if kind.name == "mooncake-intra" and any(
            side.all_reduce == "mooncake" and side.tp_size > 1 for side in sides
        ):
            raise InputError(
                "all_reduce: mooncake cannot run beside `--transport mooncake-intra`, because "
                "Mooncake's process group would take that transport too, which refuses its host "
                "memory; use `--transport mooncake` or another all_reduce"
            )
        refusal = "torchrun owns the processes" if self._torchrun else kind.crash_refusal
        if refusal and any(isinstance(fault, Crash) for fault in deployment.scenario.faults):
            where = "under torchrun" if self._torchrun else f"on the {kind.name} transport"
            raise InputError(
                f"the `crash` fault cannot run {where}, because {refusal}; "
                "run it on one host with `--transport mooncake` or `--transport gloo`"
            )
        count = sum(deployment.layouts[role].world_size * n for (role, _), n in lives.items())
        if self._torchrun:
            self._torchrun.check(count)
        elif count > MOST_LOCAL_RANKS:
            raise InputError(
                f"this needs {count} processes, and one machine starts at most "
                f"{MOST_LOCAL_RANKS}; use fewer ranks, torchrun, or `--backend sim`"
            )

    async def _start_missing(self, deployment: Deployment, lives: Counter[Replica]) -> None:
        await self.forkserver.started()
        if not self._rendezvous.address[1]:
            await self._rendezvous.open(self.host)
            if self._torchrun:
                self._torchrun.invite(self._rendezvous.address, self._rendezvous.token)
        joining = [
            (replica, {self._start(): place for place in deployment.replica(*replica)})
            for replica, count in lives.items()
            for _ in range(count - len(self._incarnations.setdefault(replica, [])))
        ]
        for replica, places in joining:
            incarnation = [await self._joined(number, place) for number, place in places.items()]
            self._incarnations[replica].append(incarnation)

    def _start(self) -> int:
        """Under torchrun, a process's number is its RANK, and only the first is ours to start."""
        number = next(self._numbers)
        if not self._torchrun or number == 0:
            rendezvous = self._rendezvous
            self.forkserver.fork(
                number,
                {
                    "launcher": rendezvous.address,
                    "token": rendezvous.token,
                    "use_gpu": self._use_gpu,
                },
            )
            self._started.add(number)
        return number

    async def _joined(self, number: int, place: Place) -> RankProcess:
        while number not in self._rendezvous.arrived:
            if (status := self.forkserver.status(number)) is not None:
                log = "\n".join(self.forkserver.log(number))
                raise InputError(f"{place.name} ended with status {status} as it started:\n{log}")
            await asyncio.sleep(_JOIN_POLL_S)
        rank = self._rendezvous.arrived.pop(number)
        rank.node = place.node
        return rank

    def _assignment(
        self,
        rank: RankProcess,
        incarnation: Incarnation,
        deployment: Deployment,
        kind: TransportKind,
        placement: Placement,
    ) -> wire.RankAssignment:
        place = deployment.place(rank.node)
        world = (
            deployment.places if kind.symmetric else deployment.replica(place.role, place.replica)
        )
        first = self._incarnations["prefill", 0][0][0] if kind.symmetric else incarnation[0]
        needs = [sizes_bytes(deployment, other) for other in world] + [_LEAST_BYTES]
        folder = self.forkserver.folder
        # A turn cannot span a collective with a rank that is waiting for the same card.
        takes_turns = deployment.scenario.shared_card and all(
            layout.tp_size == 1 for layout in deployment.layouts.values()
        )
        return wire.RankAssignment(
            process=rank.number,
            node=rank.node,
            gpu=placement.gpus.get(rank.node),
            threads=placement.threads(rank.node),
            environment=placement.environment(rank.node, rank.number),
            transport=kind.name,
            sizes_bytes={space: max(need[space] for need in needs) for space in _LEAST_BYTES},
            store=self._torchrun.store_address if self._torchrun else str(folder / "store"),
            turns=str(folder / "card") if takes_turns and placement.is_one_host else None,
            world=f"world/{first.number}",
            world_size=len(world),
            world_rank=world.index(place),
        )


def _lives(deployment: Deployment) -> Counter[Replica]:
    lives: Counter[Replica] = Counter(
        (role, replica) for role in ROLES for replica in range(deployment.layouts[role].replicas)
    )
    for fault in deployment.scenario.faults:
        if isinstance(fault, Crash) and fault.restart_after_ms is not None:
            lives[fault.role, fault.replica] += 1
    return lives


def _fixed_settings(deployment: Deployment, kind: TransportKind) -> object:
    """All that a process cannot change once it has started."""
    return kind, deployment.model, deployment.layouts, deployment.scenario.shared_card


def _has_room(rank: RankProcess, deployment: Deployment) -> bool:
    needs = sizes_bytes(deployment, deployment.place(rank.node))
    return rank.assignment is None or all(
        needs[space] <= rank.assignment.sizes_bytes[space] for space in needs
    )
