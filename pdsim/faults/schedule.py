"""When each fault starts, and which are in force."""

from collections.abc import Callable
from typing import Any, TypeVar

from pdsim.core.keys import ns_from_ms, ns_from_s
from pdsim.core.request import request_of
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place

F = TypeVar("F", bound=faults.BaseFault)


class Schedule:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.faults = deployment.scenario.faults
        self.starts_ns = {
            index: ns_from_s(fault.at_s) + ns_from_ms(fault.after_ms)
            for index, fault in enumerate(self.faults)
            if fault.when is None
        }
        self.on_trigger: dict[int, list[Callable[[], None]]] = {}
        self._by_kind: dict[type, list[tuple[int, Any]]] = {}

    def trigger(self, index: int, at_ns: int) -> bool:
        """False if it had been triggered already."""
        if index in self.starts_ns:
            return False
        self.starts_ns[index] = at_ns + ns_from_ms(self.faults[index].after_ms)
        for notify in self.on_trigger.pop(index, ()):
            notify()
        return True

    def has(self, *kinds: type[faults.BaseFault]) -> bool:
        return any(isinstance(fault, kinds) for fault in self.faults)

    def started(self, kind: type[F], now_ns: int) -> list[tuple[int, F]]:
        if kind not in self._by_kind:
            self._by_kind[kind] = [
                each for each in enumerate(self.faults) if isinstance(each[1], kind)
            ]
        alike, starts_ns = self._by_kind[kind], self.starts_ns
        return alike and [each for each in alike if starts_ns.get(each[0], now_ns + 1) <= now_ns]

    def time_left_ns(
        self,
        kind: type[faults.Pause | faults.Slow | faults.FullSocket | faults.Partition],
        place: Place,
        now_ns: int,
    ) -> int:
        """How much longer faults of this kind hold this rank; 0 if they do not."""
        left_ns = 0
        for index, fault in self.started(kind, now_ns):
            if hits(fault, place):
                left_ns = max(left_ns, self.starts_ns[index] + ns_from_ms(fault.for_ms) - now_ns)
        return left_ns

    def cut_off_ns(self, one: Place, other: Place, now_ns: int) -> int:
        """How much longer a partition lies between these two."""
        if one.role == other.role:
            return 0
        return max(self.time_left_ns(faults.Partition, end, now_ns) for end in (one, other))


def hits(fault: faults.ReplicaFault, place: Place) -> bool:
    is_replica = (fault.role, fault.replica) == (place.role, place.replica)
    return is_replica and matches(getattr(fault, "rank", None), place.rank)


def matches(wanted: int | None, actual: int) -> bool:
    return wanted is None or wanted == actual


def is_about(request: int | None, rid: int) -> bool:
    return request is None or (rid >= 0 and request_of(rid) == request)
