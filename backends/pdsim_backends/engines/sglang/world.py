"""The simulated world's clock, links and faults, with SGLang's schedulers as its ranks."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from pdsim.core.batch import Row
from pdsim.core.errors import InputError
from pdsim.core.events import Crashed
from pdsim.core.findings import Stuck, Wait
from pdsim.core.keys import Role
from pdsim.core.messages import HeadSlice
from pdsim.core.pages import Pages
from pdsim.core.ports import RankPorts
from pdsim.judge.judge import Judge
from pdsim.judge.tokens import Writer
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim.sim.kernel import Task
from pdsim.sim.kv import RankMemory
from pdsim.sim.provenance import Provenance, Snapshot
from pdsim.sim.world import World
from pdsim_backends.engines.sglang.proxy import Directory, RankProxy
from pdsim_backends.engines.sglang.rendezvous import Rendezvous
from pdsim_backends.engines.sglang.wire import (
    INSPECTOR,
    Exited,
    Inspection,
    RankDiedError,
    Report,
    Resume,
    Unsupported,
    describe,
)


class Rank(Protocol):
    def step(self, resume: Resume) -> Report: ...

    def kill(self) -> None: ...


# Given its ranks' places, which of its lives this is, and the time.
StartReplica = Callable[[Sequence[Place], int, int], Sequence[Rank]]


class _NoProvenance(Provenance):
    """The KV is in SGLang's pools. Nothing simulated may vouch for it or against it."""

    def prefill(self, rows: list[Row]) -> None:
        pass

    def decode(self, rows: list[Row], offset: int, steps: int) -> None:
        pass

    def read(self, pages: Pages, heads: HeadSlice | None = None) -> Snapshot:
        return []

    def write(self, snapshot: Snapshot, pages: Pages, writer: Writer) -> None:
        pass


class SglangWorld(World):
    def __init__(self, deployment: Deployment, judge: Judge, start: StartReplica) -> None:
        super().__init__(deployment, judge, multi_steps=False, computes_tokens=False)
        self._start = start
        self._directory = Directory()
        self._ranks: dict[int, Rank] = {}
        self._proxies: dict[int, RankProxy] = {}
        self._lives: Counter[int] = Counter()
        self._lost: set[int] = set()  # nodes that no longer answer
        self._rendezvous: dict[tuple[Role, int], Rendezvous] = {}

    def start_rank(self, place: Place, ports: RankPorts) -> None:
        replica, node = (place.role, place.replica), place.node
        if place.rank == 0:
            places = self.deployment.replica(*replica)
            self._rendezvous[replica] = Rendezvous(self.kernel, self.judge, places)
            self._lives[node] += 1
            ranks = self._start(places, self._lives[node], self.kernel.now_ns)
            self._ranks.update(zip([each.node for each in places], ranks, strict=True))
        step = partial(self._step, place, self._ranks[node])
        self._proxies[node] = RankProxy(
            self.deployment, place, ports, self._directory, self._rendezvous[replica], step
        )
        self._proxies[node].start()

    def holds_unseen_work(self) -> bool:
        return any(proxy.is_looking_up for proxy in self._proxies.values())

    def kill(self, role: Role, replica: int) -> None:
        super().kill(role, replica)
        for place in self.deployment.replica(role, replica):
            self._ranks.pop(place.node).kill()
            self._directory.dead.add(self._proxies.pop(place.node).address)

    def close(self) -> None:
        super().close()
        while self._ranks:
            self._ranks.popitem()[1].kill()

    def inspect(self) -> dict[int, Inspection]:
        resume = Resume(INSPECTOR, self.kernel.now_ns)
        return {
            node: deed
            for node, rank in self._ranks.items()
            if node not in self._lost
            for deed in self._step(self.deployment.place(node), rank, resume).deeds
            if isinstance(deed, Inspection)
        }

    def waits(self, since_ns: int) -> list[Wait]:
        """Those of the schedulers, in SGLang's own lines. Its other threads wait for work."""
        if not (waits := super().waits(since_ns)):
            return []
        stacks = {
            self.deployment.name(node): describe(inspection.stacks[0][1])
            for node, inspection in self.inspect().items()
        }
        return [replace(each, stack=stacks[each.waiter]) for each in waits if each.waiter in stacks]

    def stuck(self) -> list[Stuck]:
        return [
            replace(each, rank=self.deployment.name(node))
            for node, inspection in self.inspect().items()
            for each in inspection.stuck
        ]

    def _step(self, place: Place, rank: Rank, resume: Resume) -> Report:
        try:
            report = rank.step(resume)
        except TimeoutError:
            self._lost.add(place.node)
            self.judge.give_up(f"{place.name} blocked in a call that pdsim does not gate")
            return Report([], Exited())
        except RankDiedError as died:
            self._lost.add(place.node)
            if self._proxies[place.node].address not in self._directory.buffers:
                raise InputError(f"SGLang's {place.name} did not start: it died {died}") from None
            return Report([Crashed(f"ProcessDied: {died}", ())], Exited())
        for deed in report.deeds:
            if type(deed) is Unsupported:
                raise InputError(f"pdsim cannot run this SGLang ({place.name}): {deed.error}")
        return report

    def _memory(self, place: Place) -> RankMemory:
        nothing = _NoProvenance(self.deployment, place, self.judge.clock, self.judge.misread)
        wake = super()._memory(place).on_metadata  # a model and a release must look equally often
        return RankMemory(place, nothing, None, wake)

    def _on_error(self, task: Task, error: BaseException) -> None:
        """No task here is SGLang's, so an error in one must not pass for a finding about it."""
        raise error
