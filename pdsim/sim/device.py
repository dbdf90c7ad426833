"""The GPUs of one TP group: one stream of forward passes, which every rank must launch."""

from collections import deque
from collections.abc import Awaitable

from pdsim.batch import Batch, Cadence, Coast, Horizon, Output
from pdsim.judge.judge import Judge
from pdsim.judge.tokens import Writer
from pdsim.pages import Pages, page_count
from pdsim.result import ForwardObserver
from pdsim.sim.card import Card, Turns
from pdsim.sim.compute import Compute
from pdsim.sim.cost import CostModel
from pdsim.sim.kernel import FORWARD, Future, Kernel, Task
from pdsim.sim.kv import Copy, RankMemory

_NEVER = 1 << 40


class Forward:
    __slots__ = (
        "batches",
        "duration_ns",
        "end_ns",
        "futures",
        "launch_ns",
        "lines",
        "offset",
        "steps_to_an_end",
    )

    def __init__(self) -> None:
        self.batches: dict[int, Batch] = {}  # by TP rank
        self.futures: dict[int, Future[Output]] = {}
        self.end_ns = self.duration_ns = -1
        self.launch_ns = 0  # on the host, before it can start
        self.offset = 0  # steps by which a glide has moved it on
        self.lines: list[tuple[int, int]] = []  # each attention group's step time and its growth
        self.steps_to_an_end = _NEVER  # the offset at which a sequence first ends


class Device:
    def __init__(
        self,
        kernel: Kernel,
        judge: Judge,
        cost: CostModel,
        memories: list[RankMemory],
        shared_card: Card | None = None,
        on_forward: ForwardObserver | None = None,  # for a world that does not glide
    ) -> None:
        self.kernel = kernel
        self.judge = judge
        self.cost = cost
        self.memories = memories
        self.compute = Compute(memories)
        self.free_ns = 0
        self._on_forward = on_forward
        self._priority = FORWARD + memories[0].place.node
        nodes = range(memories[0].place.node, memories[-1].place.node + 1)
        self.turns = shared_card and Turns(kernel, shared_card, nodes)
        self._governor = cost.new_governor()
        self._group_size = memories[0].place.layout.attn_tp_size
        self._gathering: deque[Forward] = deque()  # launched by some ranks, not yet by all
        self._last: Forward | None = None

    def launch(self, tp_rank: int, batch: Batch) -> Awaitable[Output]:
        for forward in self._gathering:
            if tp_rank not in forward.batches:
                break
        else:
            forward = Forward()
            self._gathering.append(forward)
        forward.batches[tp_rank] = batch
        future = forward.futures[tp_rank] = Future(self.kernel, self)
        if len(forward.batches) == len(self.memories):
            self._gathering.popleft()
            if len(self.memories) == 1 or self._agrees(forward):
                self._start(forward)
        return future

    def describe_wait(self, task: Task) -> tuple[str, tuple[str, ...]]:
        launched = self._gathering[0].batches if self._gathering else range(len(self.memories))
        absent = [each.place.name for each in self.memories if each.place.tp_rank not in launched]
        return "forward pass", tuple(absent)

    def glide(self, horizon: Horizon, tick_ns: int) -> "Glide | None":
        """Take up the offer to repeat the last decode step, if it can be done in closed form."""
        forward, now_ns = self._last, self.kernel.now_ns
        if forward is None or not forward.lines or self._gathering:
            return None
        step_ns, growth_ns = max(forward.lines)
        tick_ns += forward.launch_ns
        steps = min(horizon.steps, forward.steps_to_an_end - (not horizon.overlapped))
        for other_ns, other_growth_ns in forward.lines:
            if other_growth_ns > growth_ns:
                steps = min(steps, (step_ns - other_ns) // (other_growth_ns - growth_ns))
        step_ns += growth_ns
        if steps < 1:
            return None
        if not horizon.overlapped:
            cadence = Cadence(now_ns + tick_ns + step_ns, tick_ns + step_ns + growth_ns, growth_ns)
        elif step_ns >= tick_ns and forward.end_ns > now_ns + tick_ns:
            cadence = Cadence(forward.end_ns, step_ns, growth_ns)
            forward.end_ns = -1
        else:
            return None
        glide = Glide(self, forward, cadence, steps, horizon.overlapped)
        self.judge.busy(now_ns, glide.boundary_ns(steps + 1))
        return glide

    def finish_at(self, forward: Forward, end_ns: int) -> None:
        forward.end_ns = self.free_ns = end_ns
        self.kernel.call(end_ns - self.kernel.env._now, self._priority, self._finish, forward)

    def _agrees(self, forward: Forward) -> bool:
        shapes = {
            rank: (batch.kind, [(row.rid, row.start, row.count) for row in batch.rows])
            for rank, batch in forward.batches.items()
        }
        for rank, batch in forward.batches.items():
            first = rank - rank % self._group_size
            if batch.dp_tokens != forward.batches[0].dp_tokens:
                first = 0
            elif shapes[rank] == shapes[first]:
                continue
            calls = {
                self.memories[each].place.node: f"a {shapes[each][0]} batch of "
                f"(request, start, tokens) {shapes[each][1]}"
                for each in (first, rank)
            }
            rids = [row[0] for each in (first, rank) for row in shapes[each][1]]
            self.judge.mismatch("different batches in a forward pass", calls, rids)
            return False
        return True

    def _start(self, forward: Forward) -> None:
        duration_ns, has_rows, is_prefill = 1, False, False
        for rank in range(0, len(self.memories), self._group_size):
            batch = forward.batches[rank]
            rows = batch.rows
            has_rows = has_rows or bool(rows)
            own_tokens = 0
            if batch.kind == "prefill":
                is_prefill = True
                chunks = [(row.start, row.count) for row in rows]
                own_tokens = sum([count for _, count in chunks])
                tokens = sum(batch.dp_tokens) or own_tokens
                duration_ns = max(duration_ns, self.cost.prefill_ns(chunks, tokens))
            elif rows:
                context, steps = len(rows), forward.steps_to_an_end
                for row in rows:
                    context += row.start
                    left = row.request.input_tokens + row.request.output_tokens - 2 - row.start
                    if left < steps:
                        steps = left
                forward.steps_to_an_end = steps
                line = self.cost.decode_ns(len(rows), context, sum(batch.dp_tokens) or len(rows))
                forward.lines.append(line)
                duration_ns = max(duration_ns, line[0])
            forward.launch_ns = max(forward.launch_ns, self.cost.launch_ns(len(rows), own_tokens))
        if not has_rows:
            duration_ns = self.cost.decode_ns(0, 0, sum(forward.batches[0].dp_tokens))[0]
        self._last, forward.duration_ns = forward, duration_ns
        if self.turns:
            self.turns.queue(
                forward.launch_ns,
                duration_ns,
                lambda: self.finish_at(forward, self.kernel.now_ns),
                is_prefill,
            )
            return
        now_ns = self.kernel.env._now
        start_ns = max(now_ns + forward.launch_ns, self.free_ns)
        if is_prefill and self._governor:
            forward.duration_ns = self._governor.run(start_ns, duration_ns)
        self.judge.busy(now_ns, start_ns + forward.duration_ns)
        self.finish_at(forward, start_ns + forward.duration_ns)

    def _finish(self, forward: Forward) -> None:
        if forward.end_ns != self.kernel.env._now:
            return
        if self._on_forward:
            start_ns = forward.end_ns - forward.duration_ns
            for rank, batch in forward.batches.items():
                self._on_forward(self.memories[rank].place.node, start_ns, forward.end_ns, batch)
        forward.end_ns = -1
        may_end = forward.offset >= forward.steps_to_an_end
        for rank, output in enumerate(self.compute.run(forward.batches, forward.offset, may_end)):
            forward.futures[rank].resolve(output)


class Glide:
    """Decode steps that run back to back while the schedulers are parked."""

    def __init__(
        self, device: Device, forward: Forward, cadence: Cadence, steps: int, overlapped: bool
    ) -> None:
        self.steps = steps
        self._device = device
        self._forward = forward
        self._cadence = cadence
        self._overlapped = overlapped
        self._since_ns = device.kernel.now_ns

    def boundary_ns(self, steps: int) -> int:
        """When the iteration that takes in the result of that many steps would end."""
        return self._cadence.token_ns(steps - 1) if steps else self._since_ns

    def stop_at(self, at_ns: int) -> None:
        """Cut it to the first boundary at or after that time."""
        cadence, steps = self._cadence, 0
        if at_ns > self._since_ns:
            # Gaps only grow, so this is never too few.
            steps = min(self.steps, max(1, (at_ns - cadence.first_ns) // cadence.gap_ns + 2))
            while steps > 1 and cadence.token_ns(steps - 2) >= at_ns:
                steps -= 1
        self.steps = steps

    def land(self) -> dict[int, Coast]:
        """Do the steps' work, and tell each node of it."""
        device, forward, steps = self._device, self._forward, self.steps
        if self._overlapped:
            # The pass that the schedulers hold now stands for the last step that was launched.
            forward.offset = steps
            device.finish_at(forward, self.boundary_ns(steps + 1))
        if not steps:
            return {}
        tokens = device.compute.decode(forward.batches, int(not self._overlapped), steps)
        return {
            memory.place.node: Coast(steps, own, self._cadence)
            for memory, own in zip(device.memories, tokens, strict=True)
        }


class SimExecutor:
    def __init__(self, device: Device, memory: RankMemory, page_size: int) -> None:
        self._device = device
        self._memory = memory
        self._page_size = page_size

    def launch(self, batch: Batch) -> Awaitable[Output]:
        return self._device.launch(self._memory.place.tp_rank, batch)

    async def offload(self, pages: Pages, tokens: int) -> object:
        await self._copy(tokens)
        return self._memory.read(pages)

    async def restore(self, copy: object, pages: Pages) -> None:
        assert isinstance(copy, Copy), "restore needs what offload returned"
        await self._copy(page_count(pages) * self._page_size)
        writer = Writer("restore", -1, self._memory.place.node, self._device.kernel.now_ns)
        self._memory.write(copy, pages, 0, writer)

    def _copy(self, tokens: int) -> Awaitable[None]:
        # Each rank copies its own shard, so the group's copies run side by side.
        device = self._device
        if device.turns:
            copied: Future[None] = Future(device.kernel)
            device.turns.queue(0, device.cost.copy_ns(tokens), lambda: copied.resolve(None))
            return copied
        now_ns = device.kernel.now_ns
        end_ns = max(now_ns, device.free_ns) + device.cost.copy_ns(tokens)
        device.judge.busy(now_ns, end_ns)
        return device.kernel.sleep(end_ns - now_ns)
