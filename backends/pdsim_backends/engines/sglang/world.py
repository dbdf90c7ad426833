"""The simulated world's clock, links and faults, with SGLang's processes as its ranks."""

import time
from functools import partial

from msgspec.structs import replace

from pdsim.core.batch import Row
from pdsim.core.errors import InputError
from pdsim.core.events import Crashed
from pdsim.core.findings import Stuck, Wait
from pdsim.core.keys import ROLES, Role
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
from pdsim_backends.engines.sglang.installation import log_tail
from pdsim_backends.engines.sglang.launch import Launcher, RankProcess
from pdsim_backends.engines.sglang.proxy import Directory, RankProxy
from pdsim_backends.engines.sglang.wire import Exited, Report, Resume, Unsupported

_STEP_TIMEOUT_S = 120


class _NoProvenance(Provenance):
    """The KV is in SGLang's processes. Nothing simulated may vouch for it or against it."""

    def prefill(self, rows: list[Row]) -> None:
        pass

    def decode(self, rows: list[Row], offset: int, steps: int) -> None:
        pass

    def read(self, pages: Pages, heads: HeadSlice | None = None) -> Snapshot:
        return []

    def write(self, snapshot: Snapshot, pages: Pages, writer: Writer) -> None:
        pass


class SglangWorld(World):
    def __init__(
        self, deployment: Deployment, judge: Judge, launcher: Launcher, timeout_s: float | None
    ) -> None:
        super().__init__(deployment, judge, multi_steps=False, computes_tokens=False)
        self._launcher = launcher
        self._timeout_s = timeout_s
        self._started_s = time.monotonic()
        self._directory = Directory()
        self._processes: dict[int, RankProcess] = {}
        self._proxies: dict[int, RankProxy] = {}
        for role in ROLES:  # all at once, so that they start side by side
            for replica in range(deployment.layouts[role].replicas):
                self._launch(role, replica)

    def start_rank(self, place: Place, ports: RankPorts) -> None:
        process = self._processes[place.node]
        step = partial(self._step, place, process)
        proxy = RankProxy(self.deployment, place, ports, self._directory, step)
        self._proxies[place.node] = proxy
        proxy.start(self._vet(process, process.first_report()))

    def holds_unseen_work(self) -> bool:
        return any(proxy.is_looking_up for proxy in self._proxies.values())

    def kill(self, role: Role, replica: int) -> None:
        super().kill(role, replica)
        for place in self.deployment.replica(role, replica):
            self._processes.pop(place.node).kill()
            del self._proxies[place.node]
            alive = self._directory.alive
            alive -= {address for address in alive if address.node == place.node}

    def restart(self, role: Role, replica: int) -> None:
        self._launch(role, replica)
        super().restart(role, replica)

    def waits(self, since_ns: int) -> list[Wait]:
        """Those of the schedulers, in SGLang's own lines. Its other threads wait for work."""
        stacks = {self.deployment.name(node): each.stack for node, each in self._proxies.items()}
        waits = super().waits(since_ns)
        return [replace(each, stack=stacks[each.waiter]) for each in waits if each.waiter in stacks]

    def stuck(self) -> list[Stuck]:
        return [each for proxy in self._proxies.values() for each in proxy.stuck()]

    def _launch(self, role: Role, replica: int) -> None:
        nodes = [place.node for place in self.deployment.replica(role, replica)]
        self._processes.update(zip(nodes, self._launcher.start(role, replica), strict=True))

    def _step(self, place: Place, process: RankProcess, resume: Resume) -> Report:
        timeout_s: float = _STEP_TIMEOUT_S
        if self._timeout_s is not None:
            timeout_s = self._started_s + self._timeout_s - time.monotonic()
        try:
            if timeout_s > 0:
                return self._vet(process, process.step(resume, timeout_s))
            self.judge.give_up(f"the run took more than its {self._timeout_s:g} s of wall time")
        except TimeoutError:
            self.judge.give_up(
                f"{place.name} did not come back in time from a call that pdsim does not gate, "
                f"after {(self._proxies[place.node].stack or ('its start',))[-1]}"
            )
        except (EOFError, ConnectionError):
            died = f"ProcessDied: with status {process.kill()}: {log_tail(process.log, 3)}"
            self.judge.observe(self.kernel.now_ns, place.node, Crashed(died, ()))
        return Report([], Exited(), ())

    def _vet(self, process: RankProcess, report: Report) -> Report:
        for deed in report.deeds:
            if isinstance(deed, Unsupported):
                raise InputError(
                    f"this SGLang needs more than pdsim's stand-ins give it: {deed.error}\n"
                    + log_tail(process.log)
                )
        return report

    def _memory(self, place: Place) -> RankMemory:
        nothing = _NoProvenance(self.deployment, place, self.judge.clock, self.judge.misread)
        wake = super()._memory(place).on_metadata  # a model and a release must look equally often
        return RankMemory(place, nothing, None, wake)

    def _on_error(self, task: Task, error: BaseException) -> None:
        """No task here is SGLang's, so an error in one must not pass for a finding about it."""
        raise error
