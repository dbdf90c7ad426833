"""The time between a replica's iterations.

An iteration costs one tick. When every rank has promised that the next ones would change nothing,
they are skipped, and the ranks wake at the very tick at which polling would have seen the news.
"""

from collections.abc import Callable

from msgspec import Struct

from pdsim.core.batch import Horizon
from pdsim.sim.device import Device, MultiStep
from pdsim.sim.kernel import SCHEDULER, Kernel, Task

# After this many iterations without progress, each rest grows, so that a livelock reaches the
# judge's deadline in bounded work. Any input still wakes the ranks on time.
_SPINS_BEFORE_BACKOFF = 200


class Cohort(Struct, eq=False):
    """The ranks that ended an iteration in the same nanosecond."""

    since_ns: int
    tasks: list[Task]
    quiet: bool
    deadline_ns: int | None
    horizon: Horizon | None
    multi_step: MultiStep | None = None
    wake_ns: int | None = None

    def add(
        self, task: Task, quiet: bool, deadline_ns: int | None, horizon: Horizon | None
    ) -> None:
        self.tasks.append(task)
        if not quiet:
            self.quiet = False
        if deadline_ns is not None and (self.deadline_ns is None or deadline_ns < self.deadline_ns):
            self.deadline_ns = deadline_ns
        if horizon and (self.horizon is None or horizon.steps < self.horizon.steps):
            self.horizon = horizon


class Pace:
    def __init__(
        self,
        kernel: Kernel,
        nodes: range,
        tick_ns: int,
        progress_ns: Callable[[], int],
        parks: bool,
        device: Device | None,  # None: run every decode step singly
    ) -> None:
        self._kernel = kernel
        self._env = kernel.env
        self._first_node, self._size = nodes[0], len(nodes)
        self._priority = SCHEDULER + nodes[0]
        self._tick_ns = tick_ns
        self._progress_ns = progress_ns
        self._parks = parks
        self._device = device
        self._gathering: Cohort | None = None
        self._parked: Cohort | None = None
        self._alarm_ns: int | None = None
        self._poked: set[int] = set()  # nodes with news since their iteration began
        self._spins = 0
        self._spinning_since_ns = 0

    @property
    def is_spinning(self) -> bool:
        return self._spins > _SPINS_BEFORE_BACKOFF

    def rest(self, quiet: bool, deadline_ns: int | None, horizon: Horizon | None) -> None:
        now_ns, task, cohort = self._env._now, self._kernel.current, self._gathering
        if cohort is None or cohort.since_ns != now_ns:
            cohort = self._gathering = Cohort(now_ns, [task], quiet, deadline_ns, horizon)
        else:
            cohort.add(task, quiet, deadline_ns, horizon)
        count = len(cohort.tasks)
        if count == self._size and self._parks and self._park(cohort):
            return
        if count == 1:
            self._wake_at(cohort, now_ns + self._tick_ns + self._backoff_ns())

    def poke(self, node: int) -> None:
        """Something has arrived for this rank."""
        if self._parked:
            self._rouse(self._parked)
        else:
            self._poked.add(node)

    def _park(self, cohort: Cohort) -> bool:
        if self._poked:
            return False
        if not cohort.quiet:
            if self._spins < _SPINS_BEFORE_BACKOFF or not (backoff_ns := self._backoff_ns()):
                return False
            cohort.deadline_ns = min(cohort.since_ns + backoff_ns, cohort.deadline_ns or 1 << 62)
        elif cohort.horizon:
            if self._device:
                cohort.multi_step = self._device.multi_step(cohort.horizon, self._tick_ns)
            if not cohort.multi_step:
                return False
        else:
            self._spins = 0
        self._parked, cohort.wake_ns = cohort, None
        if cohort.multi_step:
            self._wake_at(cohort, cohort.multi_step.end_ns + self._tick_ns)
        if cohort.deadline_ns is not None:
            self._set_alarm(cohort.deadline_ns)
        return True

    def _backoff_ns(self) -> int:
        self._spins += 1
        if self._spins <= _SPINS_BEFORE_BACKOFF or not self._parks:
            return 0
        progress_ns = self._progress_ns()
        if progress_ns > self._spinning_since_ns:
            self._spins, self._spinning_since_ns = 0, progress_ns
            return 0
        return (self._kernel.now_ns - progress_ns) // 8

    def _set_alarm(self, deadline_ns: int) -> None:
        # One alarm stands for all later deadlines, most of which never come to pass.
        if self._alarm_ns is None or deadline_ns < self._alarm_ns:
            self._alarm_ns = deadline_ns
            delay_ns = max(0, deadline_ns - self._kernel.now_ns)
            self._kernel.call(delay_ns, self._priority - 1, self._ring, deadline_ns)

    def _ring(self, alarm_ns: int) -> None:
        if alarm_ns != self._alarm_ns:
            return
        self._alarm_ns = None
        if self._parked and self._parked.deadline_ns is not None:
            if self._parked.deadline_ns <= self._kernel.now_ns:
                self._rouse(self._parked)
            else:
                self._set_alarm(self._parked.deadline_ns)

    def _rouse(self, cohort: Cohort) -> None:
        self._parked = None
        now_ns, tick_ns = self._env._now, self._tick_ns
        if multi_step := cohort.multi_step:
            multi_step.stop_at(now_ns - tick_ns)
            wake_ns = multi_step.end_ns + tick_ns
        else:
            wake_ns = cohort.since_ns + (-((cohort.since_ns - now_ns) // tick_ns) or 1) * tick_ns
        if wake_ns != cohort.wake_ns:
            self._wake_at(cohort, wake_ns)

    def _wake_at(self, cohort: Cohort, wake_ns: int) -> None:
        cohort.wake_ns = wake_ns
        self._kernel.call(wake_ns - self._env._now, self._priority, self._resume, cohort)

    def _resume(self, cohort: Cohort) -> None:
        if cohort.wake_ns != self._env._now:
            return
        cohort.wake_ns = None
        if self._parked is cohort:
            self._parked = None
        outputs = cohort.multi_step and cohort.multi_step.land()
        for task in cohort.tasks:
            if self._poked:
                self._poked.discard(task.node)
            task.value = outputs[task.node - self._first_node] if outputs else None
            task.resume()
