"""Every rank in this one process, with sockets, HTTP, collectives and transfers in memory."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from msgspec import msgpack

from pdsim.core.errors import InputError
from pdsim_backends.engines.sglang import wire
from pdsim_backends.engines.sglang.inside.gate import Gate, Strand
from pdsim_backends.engines.sglang.inside.libraries.writes import Writes
from pdsim_backends.engines.sglang.inside.process_state import ProcessState
from pdsim_backends.engines.sglang.inside.rank import new_rank
from pdsim_backends.engines.sglang.inside.snapshot import Snapshot
from pdsim_backends.engines.sglang.wire import SCHEDULER_THREAD, RankSpec, Report, Resume

_RANKS_KEPT = 160
_MOST_POOL_TOKENS_KEPT = 2048  # the request table grows as its square
_RUNS_BETWEEN_LOOKS = 50
# Of what a snapshot cannot see into, these are left free by a run, only name things, or are reset.
_HARMLESS = {"lock", "count", "RustUnifiedTreeCoreBinding"}


class RankInMemory:
    def __init__(self, gate: Gate, state: ProcessState) -> None:
        self.gate, self._state = gate, state
        self.start_up: list[wire.Deed] | None = []  # until the world has heard of it

    def step(self, resume: Resume) -> Report:
        if self.start_up is not None and resume.thread == SCHEDULER_THREAD:
            deeds, self.start_up = self.start_up, None
            return Report(deeds, wire.Started())
        self._state.switch_to(self.gate)
        return self.gate.step(resume)

    def kill(self) -> None:
        self._state.switch_to(self.gate)
        self.gate.part(Writes).close()
        self.gate.close()
        self._state.take(self.gate)


class _StartedReplica:
    """Its schedulers, as they are when they enter their loops. It can be put back to that."""

    def __init__(self, specs: Sequence[RankSpec], state: ProcessState, is_novel: bool) -> None:
        self._state, self._host = state, dict[Any, Any]()
        self.gates = [new_rank(spec, self._host) for spec in specs]
        self._deeds: list[list[wire.Deed]] = [[] for _ in specs]
        self._start_up(is_novel)
        self._states = [state.take(gate) for gate in self.gates]
        self._threads = [[(each.name, each.body) for each in gate.strands] for gate in self.gates]
        self._snapshot: Snapshot | None = None
        self._has_run = False
        is_small = specs[0].server_args["max_total_tokens"] <= _MOST_POOL_TOKENS_KEPT
        if is_small and hasattr(self.gates[0].scheduler, "run_event_loop"):
            unseen = {id(each) for gate in self.gates for each in (gate.hub, gate.strands)}
            state.known |= dict.fromkeys(unseen)
            self._snapshot = Snapshot([self.gates, self._states, self._threads], state.known)
            for each in unseen - {id(self.gates[0].hub)}:
                del state.known[each]

    @property
    def can_run_again(self) -> bool:
        snapshot = self._snapshot
        return snapshot is not None and {kind.__name__ for kind in snapshot.opaque} <= _HARMLESS

    def ranks(self, host: dict[Any, Any]) -> list[RankInMemory]:
        if self._has_run:
            assert self._snapshot
            self._snapshot.restore()
        host |= self._host
        ranks = []
        for gate, state, deeds, threads in zip(
            self.gates, self._states, self._deeds, self._threads, strict=True
        ):
            gate.host = host
            self._state.give(gate, state)
            if self._has_run:
                bodies = [(threads[0][0], partial(_loop_again, gate)), *threads[1:]]
                gate.strands[:] = [Strand(gate, i, *each) for i, each in enumerate(bodies)]
            ranks.append(RankInMemory(gate, self._state))
            ranks[-1].start_up = deeds
        self._has_run = True
        return ranks

    def _start_up(self, is_novel: bool) -> None:
        """It takes none of the scenario's time, and the ranks wait only for each other."""
        ready = [(rank, list[bytes]()) for rank in range(len(self.gates))]
        meetings: dict[Hashable, dict[int, bytes]] = defaultdict(dict)
        while ready:
            rank, payloads = ready.pop(0)
            self._state.switch_to(gate := self.gates[rank])
            report = gate.step(Resume(SCHEDULER_THREAD, 0, payloads=payloads))
            if is_novel:
                self._state.learn()
            self._deeds[rank] += report.deeds
            for deed in report.deeds:
                if isinstance(deed, wire.Unsupported):
                    raise InputError(f"pdsim cannot run SGLang's {gate.spec.role}: {deed.error}")
            if isinstance(call := report.wait, wire.Collective):
                (arrived := meetings[key := (call.group, call.members)])[rank] = call.payload
                if len(arrived) == len(call.members):
                    ready += [(each, [arrived[m] for m in call.members]) for each in call.members]
                    del meetings[key]
            elif not isinstance(call, wire.Started):
                ready.append((rank, []))
                if not isinstance(call, wire.Park) or call.timeout_ns is None:
                    raise InputError(f"SGLang's start-up waits for what pdsim cannot give: {call}")
        if meetings:
            raise InputError("SGLang's ranks did not all start: they wait in different collectives")


def _loop_again(gate: Gate) -> None:
    gate.scheduler.tree_cache.reset()  # its core is Rust's
    gate.scheduler.run_event_loop()


class SharedProcess:
    def __init__(self) -> None:
        self._state = ProcessState()
        self._idle: dict[bytes, _StartedReplica] = {}  # by their specs, the last used last
        self._in_use: dict[bytes, _StartedReplica] = {}
        self._settings: set[Hashable] = set()
        self._runs = 0
        self._owes_a_look = False

    def start(self, specs: Sequence[RankSpec], host: dict[Any, Any]) -> list[RankInMemory]:
        key = msgpack.encode(specs)
        replica = self._idle.pop(key, None) or _StartedReplica(
            specs, self._state, self._is_novel(specs[0])
        )
        if replica.can_run_again:
            self._in_use[key] = replica
        return replica.ranks(host)

    def end_run(self) -> None:
        """A look for state that ranks would share takes time, so not every run ends with one."""
        self._runs += 1
        if self._owes_a_look or not self._runs % _RUNS_BETWEEN_LOOKS:
            self._state.switch_to(self)
            self._state.learn()
            self._state.take(self)  # which puts back what has just been learnt
        self._owes_a_look = False
        self._idle |= self._in_use
        self._in_use.clear()
        while sum(len(replica.gates) for replica in self._idle.values()) > _RANKS_KEPT:
            del self._idle[next(iter(self._idle))]

    def _is_novel(self, spec: RankSpec) -> bool:
        """Whether it has a switch set as no rank before it had."""
        arguments = spec.server_args | spec.engine_args
        settings: set[Hashable] = {
            (spec.role, name, value if isinstance(value, bool | str) else None)
            for name, value in arguments.items()
        }
        settings |= {*spec.environment, (spec.role, spec.world_size, arguments["page_size"] > 1)}
        is_novel = not settings <= self._settings
        self._settings |= settings
        self._owes_a_look |= is_novel
        return is_novel
