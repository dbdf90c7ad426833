"""Which device each rank gets, and how large a pool it has room for there."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.scenario.colocated import as_written
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.footprint import footprint_of
from pdsim.scenario.resolve import resolve
from pdsim.scenario.topology import Place
from pdsim_backends.requirements import NO_GPU
from pdsim_backends.transports.sizes import kv_bytes_per_token
from pdsim_backends.wire import Machine

_CPU_POOL_BYTES = 2**30  # unless the scenario asks for more; a pool is zeroed for every run
_CONTEXT_BYTES = 2**30  # what one more process costs a card


@dataclass(frozen=True)
class Placement:
    machines: Mapping[int, Machine]  # by node
    gpus: Mapping[int, int]  # by node; empty on a CPU

    @classmethod
    def of(
        cls, deployment: Deployment, machines: Mapping[int, Machine], use_gpu: bool
    ) -> "Placement":
        gpus: dict[int, int] = {}
        placed: Counter[str] = Counter()
        for node, machine in sorted(machines.items()) if use_gpu else ():
            if not machine.gpus:
                raise InputError(NO_GPU)
            cards = 1 if deployment.scenario.shared_card else len(machine.gpus)
            gpus[node] = placed[machine.name] % cards
            placed[machine.name] += 1
        return cls(machines, gpus)

    @property
    def shares_a_card(self) -> bool:
        return any(len(self.neighbours(node)) > 1 for node in self.gpus)

    @property
    def is_one_host(self) -> bool:
        return len({machine.name for machine in self.machines.values()}) == 1

    def neighbours(self, node: int) -> list[int]:
        """The nodes on its device, itself among them."""
        here = self.machines[node].name, self.gpus.get(node)
        return [
            n for n, machine in self.machines.items() if (machine.name, self.gpus.get(n)) == here
        ]

    def threads(self, node: int) -> int:
        if self.gpus:
            return 1
        if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(asked):
            return int(asked)
        return max(1, self.machines[node].cores // len(self.neighbours(node)))

    def environment(self, node: int, process: int) -> dict[str, str]:
        # A symmetric buffer must be a whole allocation, so that a peer's offsets are our own.
        settings = {"TORCH_SYMMMEM_IMPLICIT_POOL": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
        if self.shares_a_card:
            # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
            settings |= {"NCCL_HOSTID": f"pdsim-{process}", "NCCL_CUMEM_ENABLE": "1"}
            settings |= {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
        return settings

    def notes(self) -> list[str]:
        if not self.gpus:
            return []
        cards = {(self.machines[node].name, gpu) for node, gpu in self.gpus.items()}
        names = sorted({self.machines[node].gpus[gpu][0] for node, gpu in self.gpus.items()})
        where = f"{len(cards)} x {', '.join(names)}"
        if not self.shares_a_card:
            return [f"one rank a GPU, on {where}"]
        return [
            f"{len(self.gpus)} ranks share {where}: they take turns on the card and NCCL runs "
            "over sockets, so this shows correctness and not a cluster's speed"
        ]

    def fit_pools(
        self, deployment: Deployment, lives: Mapping[int, int], symmetric: bool = False
    ) -> tuple[Deployment, list[str]]:
        """Shrink pools that were sized for the hardware profile. `lives` counts spare ranks too.

        If `symmetric`, every rank allocates the largest pool, so each pool must fit on all.
        """
        scenario, notes = deployment.scenario, []
        for role, capacity in deployment.capacities.items():
            places = [place for place in deployment.places if place.role == role]
            if not places:  # it is colocated
                continue
            tokens, side = capacity.pages * scenario.page_size, scenario.side(role)
            is_sized = bool(side.max_total_tokens)
            room = min(
                int(self._room_bytes(deployment, holder, lives, is_sized, symmetric))
                // kv_bytes_per_token(deployment, place)
                for place in places
                for holder in (deployment.places if symmetric else [place])
            )
            if tokens <= room:
                continue
            if side.max_total_tokens or room < scenario.page_size:
                why = ", since this transport gives every rank the largest pool" * symmetric
                raise InputError(
                    f"each {role} rank has room here for its weights and {max(room, 0):,} tokens "
                    f"of KV, not {tokens:,}{why}; lower {role}.max_total_tokens, or use fewer "
                    "ranks or a smaller model"
                )
            scenario = replace(scenario, **{role: replace(side, max_total_tokens=room)})
            notes.append(f"{role}.max_total_tokens is {room:,} here, not the profile's {tokens:,}")
        return (resolve(as_written(scenario)) if notes else deployment), notes

    def _room_bytes(
        self,
        deployment: Deployment,
        place: Place,
        lives: Mapping[int, int],
        is_sized: bool,
        symmetric: bool,
    ) -> float:
        side, machine = deployment.scenario.side(place.role), self.machines[place.node]
        total_bytes = machine.gpus[self.gpus[place.node]][1] if self.gpus else machine.memory_bytes
        processes = sum(lives[node] for node in self.neighbours(place.node))
        # The fraction is a budget for a pool that nobody has sized, not a limit on one.
        free_bytes = total_bytes * (1 if is_sized else side.mem_fraction_static)
        if self.gpus:
            free_bytes -= (processes - 1) * _CONTEXT_BYTES
        for node in self.neighbours(place.node):
            layout = deployment.place(node).layout
            free_bytes -= lives[node] * footprint_of(deployment.model, layout).weight_bytes
        if symmetric or not is_sized:
            free_bytes /= processes
        return free_bytes if self.gpus or is_sized else min(free_bytes, _CPU_POOL_BYTES)
