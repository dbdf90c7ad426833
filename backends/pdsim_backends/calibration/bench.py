"""A rank's executor with a stopwatch on it, and the means for two ranks to measure in step."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager

from pdsim.core.batch import Batch
from pdsim.core.messages import Address, Note
from pdsim.core.ports import RankPorts
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim_backends.calibration.batches import decode_batch, fill_with_noise
from pdsim_backends.executors.factory import open_executor
from pdsim_backends.executors.pool import KVPool, PoolShape
from pdsim_backends.executors.turns import Turns
from pdsim_backends.worker.resources import RankResources

Span = tuple[float, float]  # seconds, on a clock that the processes of one machine share

_BACKGROUND_BATCH_SIZE, _BACKGROUND_CONTEXT = 8, 512


class Stopwatch:
    """Stands between an executor and the card, and times each turn."""

    def __init__(self, turns: Turns | None) -> None:
        self.turns = turns
        self.asked_s = self.began_s = self.ended_s = 0.0
        self.spans: list[Span] = []

    def acquire(self) -> None:
        self.asked_s = time.perf_counter()
        if self.turns:
            self.turns.acquire()
        self.began_s = time.perf_counter()

    def release(self) -> None:
        self.ended_s = time.perf_counter()
        self.spans.append((self.began_s, self.ended_s))
        if self.turns:
            self.turns.release()


class Bench:
    """One rank's. Its peer has the same TP rank on the other side, and its group keeps in step."""

    def __init__(
        self,
        ports: RankPorts,
        place: Place,
        addresses: Mapping[int, Address],
        resources: RankResources,
        deployment: Deployment,
    ) -> None:
        self.ports, self.deployment, self.turns = ports, deployment, resources.turns
        self.page_size = deployment.scenario.page_size
        self.pool = KVPool(PoolShape.of(deployment, place), resources.mover.memory["kv"])
        self.watch = Stopwatch(resources.turns)
        all_reduce = resources.groups.tp.all_reduce
        self.executor = open_executor(
            deployment, place, self.pool, all_reduce, capturable=True, turns=self.watch
        )
        fill_with_noise(self.pool)
        other = deployment.replica("decode" if place.role == "prefill" else "prefill", 0)
        self.peer = addresses[other[place.rank].node]
        self._unheard = 0

    async def time_one(self, batch: Batch) -> tuple[float, float]:
        """Milliseconds with the card, and on the host before and after. Waiting is in neither."""
        launched_s = time.perf_counter()
        await asyncio.wrap_future(self.executor.launch(batch))
        watch, returned_s = self.watch, time.perf_counter()
        host_s = watch.asked_s - launched_s + returned_s - watch.ended_s
        return (watch.ended_s - watch.began_s) * 1e3, host_s * 1e3

    async def agree(self, wish: bool) -> bool:
        """Whether the whole TP group wishes it, since a pass needs them all."""
        return bool((await self.ports.tp.all_reduce_min("agree", [int(wish)], ()))[0])

    def tell(self) -> None:
        self.ports.mailbox.try_send(self.peer, Note("calibrate"))

    async def hear(self) -> None:
        while not self._has_news():
            await self.ports.mailbox.wait()
        self._unheard -= 1

    async def meet(self) -> None:
        self.tell()
        await self.hear()

    @asynccontextmanager
    async def beside_decode(self) -> AsyncIterator[None]:
        """Prefill's half of `keep_decoding`."""
        await self.meet()
        yield
        await self.meet()

    async def keep_decoding(self) -> list[Span]:
        """On a shared card prefill's work meets decode's, so it is measured that way."""
        await self.meet()
        self.watch.spans.clear()
        if self.turns:
            size, slots = _BACKGROUND_BATCH_SIZE, self.pool.shape.slots
            context = min(_BACKGROUND_CONTEXT, slots // size - self.page_size)
            batch = decode_batch(size, context, self.page_size) if context > 0 else None
            batch = batch or decode_batch(1, 1, self.page_size)
            running: Awaitable[object] = asyncio.wrap_future(self.executor.launch(batch))
            while not self._has_news():
                queued = asyncio.wrap_future(self.executor.launch(batch))
                await running
                running = queued
            await running
        await self.meet()
        return list(self.watch.spans)

    def _has_news(self) -> bool:
        self._unheard += len(self.ports.mailbox.drain())
        return self._unheard > 0
