"""Looks at the ranks from outside when nothing moves, and turns a hang into a finding."""

from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from pdsim.core.events import Crashed
from pdsim.core.findings import Finding, Stuck, Wait
from pdsim.core.request import batch_label, rids_label
from pdsim.judge.judge import Judge
from pdsim.scenario.deployment import Deployment
from pdsim_backends.node.records import Blocked, Call, Mismatch, Snapshot, TaskState

LOOK_INTERVAL_NS = 10**9
_RUNAWAY_CPU_NS = 2 * 10**9
_BUSY = 8  # iterations in a row; a heartbeat or a stray message accounts for fewer
_MAIN_TASKS = ("scheduler", "router")

Cycle = set[tuple[int, Blocked, int]]


class ClusterSnapshot:
    """Every node's snapshot, read together. A rank that gave no answer has None."""

    def __init__(self, deployment: Deployment, snapshots: dict[int, Snapshot | None]) -> None:
        self._name = deployment.name
        self.silent = [node for node, snapshot in snapshots.items() if snapshot is None]
        self.snapshots = {node: snapshot for node, snapshot in snapshots.items() if snapshot}
        self._tasks = [(n, task) for n, each in self.snapshots.items() for task in each.tasks]

    def waits(self, at_least_ns: int) -> list[Wait]:
        """The tasks that have been blocked for that long, if a scheduler is among them."""
        frozen = [(node, ()) for node in self.silent] + [
            (node, each.runaway) for node, each in self.snapshots.items() if each.runaway
        ]
        waits = [Wait(self._name(node), (), "a call that never returns", s) for node, s in frozen]
        blocked = [
            (n, task) for n, task in self._tasks if task.blocked and task.for_ns >= at_least_ns
        ]
        if not waits and not any(task.name in _MAIN_TASKS for _, task in blocked):
            return []
        return waits + [self._wait(node, task) for node, task in blocked if task.name != "fault"]

    def stuck(self) -> list[Stuck]:
        return [stuck for snapshot in self.snapshots.values() for stuck in snapshot.stuck]

    def cycle(self) -> Cycle:
        """Ranks in collectives or sends that each wait for the next."""
        edges = {
            (node, other): task.blocked
            for node, task in self._tasks
            if task.blocked and task.blocked.order
            for other in self._awaited(task.blocked)
        }
        graph: TopologicalSorter[int] = TopologicalSorter()
        for node, other in edges:
            graph.add(other, node)
        try:
            graph.prepare()
        except CycleError as error:
            return {(node, edges[node, other], other) for node, other in pairwise(error.args[1])}
        return set()

    def annotate(self, finding: Finding) -> None:
        """Add where the groups parted, and the stack of each rank that is not yet accounted for."""
        finding.stuck = finding.stuck or self.stuck()[:8]
        finding.details += self._partings()
        waiting = {wait.waiter for wait in finding.waits}
        stacks = {n: task.stack for n, task in self._tasks if task.name == "scheduler"}
        stacks |= {n: each.runaway for n, each in self.snapshots.items() if each.runaway}
        finding.details += [
            f"{self._name(node)} stands at {' < '.join(reversed(stack))}"
            for node, stack in sorted(stacks.items())
            if self._name(node) not in waiting
        ]

    def calls_before(self, mismatch: Mismatch) -> list[str]:
        node, call = next(iter(mismatch.calls.items()))
        earlier = [c for c in self._calls(node, mismatch.order) if c.sequence < call.sequence]
        after = f", after agreeing on {', '.join(map(describe, earlier[-3:]))}" if earlier else ""
        return [f"this was call {call.sequence} of {mismatch.order}{after}"]

    def _partings(self) -> list[str]:
        """Ranks that are merely a step apart have not parted."""
        lines: dict[str, str] = {}
        for node, task in self._tasks:
            blocked = task.blocked
            if not (blocked and blocked.collective and task.for_ns >= LOOK_INTERVAL_NS // 2):
                continue
            calls = [c for c in self._calls(node, blocked.order) if c.sequence == blocked.sequence]
            if calls and (absent := self._awaited(blocked)):
                lines[blocked.order] = (
                    f"the ranks of {blocked.order} part at call {blocked.sequence}: "
                    f"{self._name(node)} entered {describe(calls[0])}, and "
                    f"{', '.join(map(self._name, absent))} did not"
                )
        return list(lines.values())

    def _wait(self, node: int, task: TaskState) -> Wait:
        assert task.blocked
        others = [self._name(other) for other in self._awaited(task.blocked)]
        others += [self._task_name(node, task.holder)] if task.holder else []
        waiter = self._task_name(node, task.name)
        return Wait(waiter, tuple(others), task.blocked.operation, task.stack)

    def _task_name(self, node: int, task: str) -> str:
        return self._name(node) if task in _MAIN_TASKS else f"{self._name(node)} {task}"

    def _awaited(self, blocked: Blocked) -> list[int]:
        return [
            node
            for node in blocked.nodes
            if not blocked.collective
            or all(call.sequence < blocked.sequence for call in self._calls(node, blocked.order))
        ]

    def _calls(self, node: int, order: str) -> list[Call]:
        return self.snapshots[node].calls.get(order, []) if node in self.snapshots else []


class Watchdog:
    """A ring of blocked ranks or a runaway loop is a finding within seconds. Any other hang has to
    outlast the scenario's timeouts, since one of them might yet end it.
    """

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._cycle: Cycle = set()
        self._runaway_since_cpu_ns: dict[int, int] = {}

    def look(self, cluster: ClusterSnapshot, now_ns: int, is_overdue: bool) -> None:
        judge = self._judge
        # Snapshots are not taken at one instant, so a ring must be seen twice.
        last_cycle, self._cycle = self._cycle, cluster.cycle()
        since = self._runaway_since_cpu_ns = {
            node: self._runaway_since_cpu_ns.get(node, snapshot.cpu_ns)
            for node, snapshot in cluster.snapshots.items()
            if snapshot.runaway
        }
        for node, cpu_ns in since.items():
            if cluster.snapshots[node].cpu_ns - cpu_ns >= _RUNAWAY_CPU_NS:
                error = f"Stopped: a task ran for {_RUNAWAY_CPU_NS / 1e9:g} s without yielding"
                judge.observe(now_ns, node, Crashed(error, cluster.snapshots[node].runaway))
        if self._cycle and self._cycle == last_cycle:
            judge.hang(now_ns, cluster.waits(LOOK_INTERVAL_NS // 2), cluster.stuck())
        elif is_overdue:
            is_busy = any(each.busy_iterations > _BUSY for each in cluster.snapshots.values())
            judge.hang(now_ns, cluster.waits(judge.patience_ns // 2), cluster.stuck(), is_busy)

    def diverged(self, cluster: ClusterSnapshot, mismatch: Mismatch) -> None:
        judge, calls = self._judge, mismatch.calls.values()
        if judge.finding:
            return
        mechanism = f"{' against '.join(sorted({call.tag for call in calls}))} in a collective"
        if any(call.kind == "forward" for call in calls):
            mechanism = "different batches in a forward pass"
        described = {node: describe(call) for node, call in mismatch.calls.items()}
        judge.mismatch(mechanism, described, [rid for call in calls for rid in call.rids])
        assert judge.finding
        judge.finding.details += cluster.calls_before(mismatch)


def describe(call: Call) -> str:
    if call.kind == "forward":
        rows = [(rid, *span) for rid, span in zip(call.rids, call.spans, strict=True)]
        return batch_label(call.tag, rows)
    if call.rids:
        return f"{call.kind} {call.tag!r} about {rids_label(call.rids)}"
    return f"{call.kind} {call.tag!r}" + "".join(f" of {n} values" for n in call.shape if n)
