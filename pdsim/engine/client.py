"""The clients: they submit a workload's requests to the router, each at its time."""

from pdsim.core.events import WorkloadEnded
from pdsim.core.request import Arrival, Workload
from pdsim.engine.router import Router


class Client:
    def __init__(self, router: Router, workload: Workload) -> None:
        self._router = router
        self._workload = workload
        self._host = router.ports.host
        self._unfinished = 1  # requests that are due or open, and the arrivals themselves
        router.on_request_end = self._on_request_end

    async def run(self) -> None:
        for arrival in self._workload.arrivals():
            self._unfinished += 1
            await self._submit(arrival)
        self._count_off()

    async def _submit(self, arrival: Arrival) -> None:
        wait_ns = arrival.at_ns - self._host.now_ns()
        if wait_ns > 0:
            await self._host.sleep(wait_ns)
        self._router.submit(arrival.request)

    def _on_request_end(self, request_id: int) -> None:
        for arrival in self._workload.follow_ups(request_id, self._host.now_ns()):
            self._unfinished += 1
            self._host.spawn("client", self._submit(arrival))
        self._count_off()

    def _count_off(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self._router.ports.emit(WorkloadEnded())
