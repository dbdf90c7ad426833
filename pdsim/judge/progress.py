"""When the deployment last did something useful, and how long it may go without."""

from collections.abc import Container

from pdsim.core.events import Launched
from pdsim.core.keys import ns_from_s
from pdsim.core.request import Request
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment


class Progress:
    def __init__(self, deployment: Deployment) -> None:
        self.last_ns = 0
        # The queues that each request has been in, on each rank that knows it.
        self.live: dict[tuple[int, int], list[str]] = {}
        self.busy_until_ns = 0
        self.longest_work_ns = 0  # several decode steps may count as one here
        self.longest_step_ns = 0  # of a single pass, write or copy
        self.latency_ns = round(deployment.scenario.link.latency_us * 1000) + 1
        self._prefilling_ranks = deployment.layouts["prefill"].world_size
        if deployment.scenario.transfer.recomputes:
            self._prefilling_ranks += deployment.layouts["decode"].world_size
        timeouts = deployment.scenario.timeouts
        heartbeat_s = timeouts.heartbeat_interval_s + timeouts.http_s
        timers_s = (
            deployment.scenario.prefill_timeout_s
            + 2 * timeouts.waiting_s
            + heartbeat_s * (timeouts.heartbeat_max_failures + 1)
        )
        for fault in deployment.scenario.faults:
            if isinstance(fault, faults.ClockDrift) and fault.percent < 0:
                timers_s /= 1 + fault.percent / 100
        self._timers_ns = 8 * self.latency_ns + ns_from_s(timers_s)
        self._prefill_credit = 0  # tokens that may yet be computed for the first time

    @property
    def patience_ns(self) -> int:
        """Longer than any chain of timeouts, so that all that can finish has."""
        return self._timers_ns + 2 * self.longest_work_ns

    def on_submitted(self, at_ns: int, request: Request) -> None:
        self.last_ns = at_ns
        self._prefill_credit += request.input_tokens * request.samples * self._prefilling_ranks

    def on_launched(self, at_ns: int, event: Launched) -> None:
        if event.kind == "prefill":  # a mixed batch shows its progress by its steps' tokens
            self._prefill_credit -= event.tokens
            if self._prefill_credit >= 0:
                self.last_ns = at_ns

    def forget(self, nodes: Container[int]) -> None:
        self.live = {key: queues for key, queues in self.live.items() if key[0] not in nodes}
