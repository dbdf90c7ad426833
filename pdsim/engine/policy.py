"""How the router chooses a replica."""

from collections import OrderedDict
from random import Random

from pdsim.core.keys import Role
from pdsim.core.request import Request
from pdsim.engine.parts import Part
from pdsim.scenario.schema import Scenario

# Cache-aware routing gives way to balance beyond both gaps, and ignores a match below the share.
_IMBALANCE_REQUESTS = 64
_IMBALANCE_RATIO = 1.5
_MATCH_SHARE = 0.3
_REMEMBERED_STREAMS = 100_000


class Policy(Part):
    """For one side. `loads` holds the open legs of each replica that is up."""

    def __init__(self, scenario: Scenario, role: Role) -> None:
        self.name = scenario.router.policy
        self.role = role
        self.__seed = f"{scenario.seed}/router/{role}"
        self.__random: Random | None = None
        self.__turn = -1
        self.__seen: OrderedDict[int, dict[int, int]] = OrderedDict()  # stream, replica: end

    @property
    def random(self) -> Random:
        self.__random = self.__random or Random(self.__seed)
        return self.__random

    def choose(self, request: Request, loads: dict[int, int]) -> int:
        replicas = list(loads)
        if len(replicas) == 1:
            return replicas[0]
        if self.name == "random":
            return self.random.choice(replicas)
        if self.name == "power_of_two":
            return min(self.random.sample(replicas, 2), key=loads.__getitem__)
        if self.name == "cache_aware":
            return self.choose_by_cache(request, loads)
        return self.in_turn(replicas)

    def in_turn(self, replicas: list[int]) -> int:
        self.__turn += 1
        return replicas[self.__turn % len(replicas)]

    def choose_by_cache(self, request: Request, loads: dict[int, int]) -> int:
        """By what the router has sent where; it does not know what has been evicted."""
        least, most = min(loads.values()), max(loads.values())
        choice = self.in_turn([replica for replica, load in loads.items() if load == least])
        if self.role == "decode":
            return choice
        matches = dict.fromkeys(loads, 0)
        for stream, end in request.spans:
            for replica, seen_end in self.__seen.get(stream, {}).items():
                if replica in matches:
                    matches[replica] = min(end, seen_end)
        best = max(matches, key=lambda replica: (matches[replica], -loads[replica]))
        is_balanced = most - least <= _IMBALANCE_REQUESTS or most <= least * _IMBALANCE_RATIO
        if is_balanced and matches[best] > _MATCH_SHARE * request.input_tokens:
            choice = best
        self.__remember(request, choice)
        return choice

    def __remember(self, request: Request, replica: int) -> None:
        for stream, end in request.spans:
            ends = self.__seen.setdefault(stream, {})
            ends[replica] = max(end, ends.get(replica, 0))
            self.__seen.move_to_end(stream)
        while len(self.__seen) > _REMEMBERED_STREAMS:
            self.__seen.popitem(last=False)
