"""The executor port of a simulated rank: its group's stream, and its own copies to the host."""

from collections.abc import Awaitable

from pdsim.core.batch import Batch, Output
from pdsim.core.pages import Pages, page_count
from pdsim.judge.tokens import Writer
from pdsim.sim.device import Device
from pdsim.sim.kernel import LANDING, Future
from pdsim.sim.kv import Copy, RankMemory


class SimExecutor:
    def __init__(self, device: Device, memory: RankMemory, page_size: int) -> None:
        self._device = device
        self._memory = memory
        self._tp_rank = memory.place.tp_rank
        self._page_size = page_size
        self._copies_end_ns = 0

    def launch(self, batch: Batch) -> Awaitable[Output]:
        return self._device.launch(self._tp_rank, batch)

    async def offload(self, pages: Pages, tokens: int) -> object:
        await self._copy(pages, tokens)
        return self._memory.read(pages).for_host(tokens)

    async def restore(self, copy: object, pages: Pages) -> None:
        assert isinstance(copy, Copy), "restore needs what offload returned"
        await self._copy(pages, page_count(pages) * self._page_size)
        writer = Writer("restore", -1, self._memory.place.node, self._device.kernel.now_ns)
        self._memory.write(copy, pages, 0, writer)

    def copy(self, rid: int, source: Pages, target: Pages, delay_ns: int = 0) -> Awaitable[None]:
        """It reads its source as late as it can, when it ends."""
        device, memory, kernel = self._device, self._memory, self._device.kernel
        assert device.feature_costs
        copied: Future[None] = Future(kernel)

        def land(_: None) -> None:
            writer = Writer("copy", rid, memory.place.node, kernel.now_ns)
            memory.write(memory.read(source), target, 0, writer)
            copied.resolve(None)

        start_ns = max(kernel.now_ns, self._copies_end_ns)
        self._copies_end_ns = start_ns + device.feature_costs.host_copy_ns(source)
        device.judge.busy(kernel.now_ns, self._copies_end_ns)
        takes_ns = self._copies_end_ns + delay_ns - kernel.now_ns
        kernel.call(takes_ns, LANDING + memory.place.node, land, None)
        return copied

    def _copy(self, pages: Pages, tokens: int) -> Awaitable[None]:
        # Each rank copies its own shard, so the group's copies run side by side.
        device, features = self._device, self._device.feature_costs
        copy_ns = features.host_copy_ns(pages) if features else device.cost.copy_ns(tokens)
        if device.turns:
            copied: Future[None] = Future(device.kernel)
            device.turns.queue(0, copy_ns, lambda: copied.resolve(None))
            return copied
        now_ns = device.kernel.now_ns
        end_ns = max(now_ns, device.free_ns) + copy_ns
        device.judge.busy(now_ns, end_ns)
        return device.kernel.sleep(end_ns - now_ns)
