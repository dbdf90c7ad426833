"""One simulated run, from the first arrival to a verdict."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from math import inf

from pdsim.core.request import Workload
from pdsim.core.result import Run, RunOptions
from pdsim.judge.judge import Judge
from pdsim.patches.load import load_parts
from pdsim.scenario.deployment import Deployment
from pdsim.shortcuts.roomy_pools import with_room
from pdsim.shortcuts.slices import in_whole, slice_of
from pdsim.sim.audit import early_arrivals
from pdsim.sim.calibrated import over_transport
from pdsim.sim.kernel import LAST
from pdsim.sim.runaway import stop_runaways
from pdsim.sim.trust import trust_in
from pdsim.sim.world import World, simulated

_STEPS_BETWEEN_LOOKS = 20_000
# Only literal polling, or a patch's task that spins on tiny sleeps, can take this many.
_STEPS_WITHOUT_PROGRESS = 3_000_000


def run(deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
    if options.transport:
        deployment = over_transport(deployment, options.transport)
    with collector_paused():
        outcome = simulate(deployment, workload, options).conclude()
    outcome.result.trust = trust_in(deployment)
    return outcome


def simulate(
    deployment: Deployment,
    workload: Workload,
    options: RunOptions,
    computes_tokens: bool = True,
    steps_without_progress: int = _STEPS_WITHOUT_PROGRESS,
    is_searching: bool = False,
) -> Judge:
    computes_tokens = computes_tokens and deployment.model.is_toy
    if not (is_searching or options.literal):
        deployment = with_room(deployment)
    parts = load_parts(deployment.scenario, options.literal, deployment.has_room)
    parks = not options.literal
    skips = parks and not options.on_forward  # a trace shows every step of every rank
    deployment = parts.declared_in(deployment)
    # A script may be a counterexample to the very promise that the patches make.
    is_trusted = parts.treats_ranks_alike and not (
        parts.mixins and deployment.scenario.workload.script
    )
    part = slice_of(deployment) if skips and is_trusted and not is_searching else deployment
    observers = in_whole(options.observers, part, deployment)
    judge = Judge(part, simulated(computes_tokens, tells_all=True), observers)
    world = World(part, judge, parks, skips, computes_tokens, costs_of=deployment)
    world.on_forward, world.defers_judging = options.on_forward, not options.on_forward
    try:
        with stop_runaways(world.kernel, judge.work_seen) if parts.mixins else nullcontext():
            world.start(parts, workload)
            Driver(world, workload, options, steps_without_progress).run()
        if not judge.finding:
            _audit(world)
        judge.close()
        judge.notes += parts.notes
        judge.notes += dict.fromkeys(note for cost in world.costs.values() for note in cost.notes())
    finally:
        world.close()
    return judge


def _audit(world: World) -> None:
    scenario, judge = world.deployment.scenario, world.judge
    found = list(early_arrivals(scenario.workload.script or (), judge.ledger.records.values()))
    # The tables of a release's model are ours, and say nothing of that release.
    if scenario.scheduler == "reference":
        found += world.audit()
    for finding in found[:1]:
        judge.suspect(finding)


class Driver:
    def __init__(
        self,
        world: World,
        workload: Workload | None,
        options: RunOptions,
        budget: int = _STEPS_WITHOUT_PROGRESS,
    ) -> None:
        self._world = world
        self._judge = world.judge
        self._kernel = world.kernel
        self._workload = workload
        self._on_progress = options.on_progress
        self._budget = budget
        self._is_over = False
        ticks_ns = [cost.tick_ns for cost in world.costs.values()]
        self._grace_ns = 4 * (max(ticks_ns) + world.network.latency_ns)

    def run(self) -> None:
        judge, step = self._judge, self._kernel.env.step
        self.watch()
        judge.on_workload_end = lambda: self._try_to_end(False)
        progress_ns, progress_look = -1, 0
        for look in count():
            for _ in range(_STEPS_BETWEEN_LOOKS):
                if judge.finding or self._is_over:
                    self._show_progress()
                    return
                step()
            judge.catch_up()
            self._show_progress()
            if judge.last_progress_ns() != progress_ns:
                progress_ns, progress_look = judge.last_progress_ns(), look
            elif (look - progress_look) * _STEPS_BETWEEN_LOOKS >= self._budget:
                judge.give_up(f"{self._budget:,} simulation steps brought no progress")

    def _show_progress(self) -> None:
        if self._on_progress and self._workload:
            self._on_progress(self._judge.resolved, self._workload.total)

    def watch(self, _: None = None) -> None:
        judge, world, now_ns = self._judge, self._world, self._kernel.now_ns
        if judge.overdue(now_ns):
            waits = world.waits(since_ns=now_ns - judge.patience_ns // 2)
            is_spinning = any(pace.is_spinning for pace in world.paces.values())
            judge.hang(now_ns, waits, world.stuck(), is_spinning)
        elif self._workload and self._kernel.env.peek() == inf and not judge.settled():
            judge.run_dry()
        # Across a long silence between arrivals, look seldom.
        next_ns = max(now_ns + judge.patience_ns // 4, min(self._kernel.env.peek(), 1 << 62))
        self._kernel.call(next_ns - now_ns, LAST, self.watch, None)

    def _try_to_end(self, was_settled: bool) -> None:
        """End once the ranks are empty, and still are after what was on its way has arrived."""
        judge, now_ns = self._judge, self._kernel.now_ns
        is_settled = judge.settled() and not self._world.holds_unseen_work()
        if is_settled and was_settled:
            self._is_over = True
            return
        quiet_ns = now_ns - judge.last_progress_ns()
        wait_ns = judge.faults_end_ns - now_ns if is_settled else quiet_ns // 2
        self._kernel.call(max(0, wait_ns) + self._grace_ns, LAST, self._try_to_end, is_settled)


@contextmanager
def collector_paused() -> Iterator[None]:
    # A run makes few cycles, and collecting would walk every request record again and again.
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, 50, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
