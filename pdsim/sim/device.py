"""The GPUs of one TP group: one stream of forward passes, which every rank must launch."""

from collections import deque
from collections.abc import Awaitable

from msgspec import Struct

from pdsim.core.batch import Batch, Cadence, Horizon, MultiStepOutput, Output
from pdsim.core.request import batch_label
from pdsim.core.result import ForwardObserver
from pdsim.judge.judge import Judge
from pdsim.sim.card import Card, Turns
from pdsim.sim.compute import Compute
from pdsim.sim.cost import CostModel
from pdsim.sim.feature_costs import FeatureCosts
from pdsim.sim.kernel import FORWARD, Future, Kernel, Task
from pdsim.sim.kv import RankMemory

_NEVER = 1 << 40


class Forward(Struct, eq=False):
    batches: dict[int, Batch]  # by TP rank
    futures: dict[int, Future[Output]]
    lines: list[tuple[int, int]]  # each attention group's step time and its growth
    end_ns: int = -1
    duration_ns: int = 0
    launch_ns: int = 0  # on the host, before it can start
    offset: int = 0  # steps by which a multi-step has moved it on
    steps_to_an_end: int = _NEVER  # the offset at which a sequence first ends
    linear_steps: int = _NEVER  # after which a sliding window or the like bends a line
    is_prefill: bool = False
    is_plain_step: bool = True


class Device:
    def __init__(
        self,
        kernel: Kernel,
        judge: Judge,
        cost: CostModel,
        memories: list[RankMemory],
        shared_card: Card | None = None,
        on_forward: ForwardObserver | None = None,  # for a world that runs every step singly
    ) -> None:
        self.kernel = kernel
        self.judge = judge
        self.cost = cost
        self.memories = memories
        self.compute = Compute(memories)
        self.feature_costs: FeatureCosts | None = None
        self.free_ns = 0
        self._on_forward = on_forward
        self._priority = FORWARD + memories[0].place.node
        nodes = range(memories[0].place.node, memories[-1].place.node + 1)
        self.turns = shared_card and Turns(kernel, shared_card, nodes)
        self._governor = cost.new_governor()
        self._group_size = memories[0].place.layout.attn_tp_size
        self._leaders = tuple(range(0, len(memories), self._group_size))
        self._is_alone = len(memories) == 1
        self._gathering: deque[Forward] = deque()  # launched by some ranks, not yet by all
        self._last: Forward | None = None

    def launch(self, tp_rank: int, batch: Batch) -> Awaitable[Output]:
        future: Future[Output] = Future(self.kernel, self)
        if self._is_alone:
            self._start(Forward({0: batch}, {0: future}, []))
            return future
        for forward in self._gathering:
            if tp_rank not in forward.batches:
                break
        else:
            forward = Forward({}, {}, [])
            self._gathering.append(forward)
        forward.batches[tp_rank], forward.futures[tp_rank] = batch, future
        if len(forward.batches) == len(self.memories):
            self._gathering.popleft()
            if self._agrees(forward):
                self._start(forward)
        return future

    def describe_wait(self, task: Task) -> tuple[str, tuple[str, ...]]:
        launched = self._gathering[0].batches if self._gathering else range(len(self.memories))
        absent = [each.place.name for each in self.memories if each.place.tp_rank not in launched]
        return "forward pass", tuple(absent)

    def multi_step(self, horizon: Horizon, tick_ns: int) -> "MultiStep | None":
        """Take up the offer to repeat the last decode step, if it can be done in closed form."""
        forward, now_ns = self._last, self.kernel.env._now
        if forward is None or not forward.lines or not forward.is_plain_step or self._gathering:
            return None
        step_ns, growth_ns = forward.lines[0]
        tick_ns += forward.launch_ns
        steps = forward.steps_to_an_end - (not horizon.overlapped)
        if horizon.steps < steps:
            steps = horizon.steps
        if forward.linear_steps < steps:
            steps = forward.linear_steps
        if len(forward.lines) > 1:
            # The slowest group sets the pace, until another overtakes it.
            step_ns, growth_ns = max(forward.lines)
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
        self.judge.busy(now_ns, cadence.token_ns(steps), is_one_step=False)
        end_ns = cadence.token_ns(steps - 1)
        return MultiStep(self, forward, cadence, horizon.overlapped, now_ns, steps, end_ns)

    def finish_at(self, forward: Forward, end_ns: int) -> None:
        forward.end_ns = self.free_ns = end_ns
        self.kernel.call(end_ns - self.kernel.env._now, self._priority, self._finish, forward)

    def _agrees(self, forward: Forward) -> bool:
        batches = list(forward.batches.values())
        if batches.count(batches[0]) == len(batches):
            return True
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
                self.memories[each].place.node: batch_label(*shapes[each]) for each in (first, rank)
            }
            rids = [row[0] for each in (first, rank) for row in shapes[each][1]]
            self.judge.mismatch("different batches in a forward pass", calls, rids)
            return False
        return not forward.batches[0].dp_tokens or self._fits_dp_counts(forward)

    def _fits_dp_counts(self, forward: Forward) -> bool:
        """Every group sizes the experts' buffer by the counts that were exchanged."""
        for group, announced in enumerate(forward.batches[0].dp_tokens):
            rank = group * self._group_size
            rows = forward.batches[rank].rows
            if (tokens := sum([row.count for row in rows])) > announced:
                call = f"a batch of {tokens} tokens, having announced {announced}"
                calls, rids = {self.memories[rank].place.node: call}, [row.rid for row in rows]
                self.judge.mismatch("more tokens than announced in a forward pass", calls, rids)
                return False
        return True

    def _start(self, forward: Forward) -> None:
        self._last = forward
        for rank in self._leaders:
            self._time(forward, forward.batches[rank])
        if not forward.duration_ns:
            forward.duration_ns = self.cost.decode_ns(0, 0, sum(forward.batches[0].dp_tokens))[0]
        if self.turns:
            self.turns.queue(
                forward.launch_ns,
                forward.duration_ns,
                lambda: self.finish_at(forward, self.kernel.now_ns),
                forward.is_prefill,
            )
            return
        now_ns = self.kernel.env._now
        start_ns = now_ns + forward.launch_ns
        if start_ns < self.free_ns:
            start_ns = self.free_ns
        if self._governor and forward.is_prefill:
            forward.duration_ns = self._governor.run(start_ns, forward.duration_ns)
        self.judge.busy(now_ns, start_ns + forward.duration_ns)
        self.finish_at(forward, start_ns + forward.duration_ns)

    def _time(self, forward: Forward, batch: Batch) -> None:
        """Lengthen the pass to what this attention group's batch needs."""
        cost, features, size = self.cost, self.feature_costs, len(batch.rows)
        duration_ns = prompt_tokens = 0
        group_tokens = sum(batch.dp_tokens) if batch.dp_tokens else 0
        if batch.kind == "prefill":
            forward.is_prefill, chunks = True, []
            for row in batch.rows:
                chunks.append((row.start, row.count))
                prompt_tokens += row.count
            duration_ns = cost.prefill_ns(chunks, group_tokens or prompt_tokens)
        elif batch.kind == "mixed":
            forward.is_prefill, forward.is_plain_step, forward.steps_to_an_end = True, False, 0
            step, prompts = batch.unmixed()
            chunks = [(row.start, row.count) for row in prompts.rows]
            prompt_tokens, steps = sum([count for _, count in chunks]), len(step.rows)
            context = sum([row.start + 1 for row in step.rows])
            stepped = sum([row.count for row in step.rows])
            duration_ns = cost.mixed_ns(
                chunks, steps, context, group_tokens or prompt_tokens + stepped
            )
        elif size and features and (drafts := features.draft_tokens) > 1:
            context = sum([row.start + 1 for row in batch.rows])
            requests = max(size, group_tokens // drafts)
            duration_ns = cost.decode_ns(size, context, requests, drafts)[0]
            forward.is_plain_step, forward.steps_to_an_end = False, 0
        elif size:
            context, steps, tokens = size, forward.steps_to_an_end + 2, 0
            for row in batch.rows:
                start, request = row.start, row.request
                context += start
                tokens += row.count
                if (left := request.input_tokens + request.output_tokens - start) < steps:
                    steps = left
            forward.steps_to_an_end = steps - 2
            line = cost.decode_ns(size, context, group_tokens or size)
            forward.lines.append(
                (line[0] + features.adapters_ns(batch), line[1]) if features else line
            )
            if cost.has_bends:
                forward.linear_steps = min(forward.linear_steps, cost.linear_steps(size, context))
            duration_ns = line[0]
            if tokens > size:  # several tokens in a row are as much work as a chunk
                chunks = [(row.start, row.count) for row in batch.rows]
                duration_ns = max(duration_ns, cost.prefill_ns(chunks, group_tokens or tokens))
                forward.is_plain_step = False
        if features and size:
            duration_ns += features.adapters_ns(batch) + features.once_ns(batch, duration_ns)
            if any(row.extras and row.extras.loads_adapter for row in batch.rows):
                forward.is_plain_step = False
        if duration_ns > forward.duration_ns:
            forward.duration_ns = duration_ns
        if cost.has_launch_cost:
            forward.launch_ns = max(forward.launch_ns, cost.launch_ns(size, prompt_tokens))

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


class MultiStep(Struct, eq=False):
    """Decode steps that run back to back while the schedulers are parked."""

    device: Device
    forward: Forward
    cadence: Cadence
    overlapped: bool
    since_ns: int
    steps: int
    end_ns: int  # of the iteration that takes in the last step's result

    def stop_at(self, at_ns: int) -> None:
        """Cut it to the first iteration that ends at or after that time."""
        if at_ns <= self.since_ns:
            self.steps, self.end_ns = 0, self.since_ns
            return
        cadence = self.cadence
        # Gaps only grow, so this is never too few.
        steps = 1 - (cadence.first_ns - at_ns) // cadence.gap_ns if at_ns > cadence.first_ns else 1
        if steps > self.steps:
            steps = self.steps
        while steps > 1 and cadence.token_ns(steps - 2) >= at_ns:
            steps -= 1
        self.steps, self.end_ns = steps, cadence.token_ns(steps - 1)

    def land(self) -> list[MultiStepOutput]:
        """Do the steps' work, and say so to each rank."""
        device, forward, steps, cadence = self.device, self.forward, self.steps, self.cadence
        if self.overlapped:
            # The pass that the schedulers hold now stands for the last step that was launched.
            forward.offset = steps
            device.finish_at(forward, cadence.token_ns(steps))
        outputs = []
        if steps:
            for tokens in device.compute.decode(forward.batches, 1 - self.overlapped, steps):
                outputs.append(MultiStepOutput(steps, tokens, cadence))
        return outputs
