"""One vLLM engine among the ports: its API server, its core's loop and its queues."""

import traceback
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from vllm import envs
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state

from pdsim.core import events
from pdsim.core.findings import Stuck, Wait
from pdsim.core.messages import Abort, Note
from pdsim.scenario.deployment import Deployment
from pdsim_backends.engines.vllm.arguments import engine_arguments, lease_s
from pdsim_backends.engines.vllm.inside.api_server import ApiServer
from pdsim_backends.engines.vllm.inside.core import Core
from pdsim_backends.engines.vllm.inside.errors import described
from pdsim_backends.engines.vllm.inside.executor import Ranks
from pdsim_backends.engines.vllm.inside.network import Network, News, request_id, rids_in
from pdsim_backends.engines.vllm.inside.process import Process
from pdsim_backends.engines.vllm.inside.toy_worker import ToyWorker
from pdsim_backends.engines.vllm.life_cycle import ABORT_POINT, LIFE_CYCLE, PREFILL_LEASED
from pdsim_backends.engines.vllm.profile import OVERWRITES_BLOCKS

_FIRST_PORT = 5600
_STEPS_TO_ABORT = 4
_QUEUES = {
    "WAITING": "waiting",
    "WAITING_FOR_REMOTE_KVS": "loading",
    "RUNNING": "running",
    "PREEMPTED": "preempted",
}
_NEEDS = {
    "waiting": "blocks, or a place in a batch",
    "preempted": "blocks, or a place in a batch",
    "loading": "the end of its read",
    "draining": "the end of its read",
    "running": "a step",
    "leased": "a notification, or the end of its lease",
}
# With work but nothing to run, vLLM steps every millisecond. After this many steps without news
# it oversleeps, by a share of the lease that is well within vLLM's own margins.
_QUICK_STEPS, _OVERSLEEP_SHARE = 3, 1 / 30


class Replica:
    def __init__(
        self,
        deployment: Deployment,
        ranks: list[Process],
        on_lease_end: Callable[["Replica", int, int], None],
    ) -> None:
        self.ranks, self.leader = ranks, ranks[0]
        self.role, self.index = self.leader.place.role, self.leader.place.replica
        self.name = f"{self.role}{self.index}"
        self.arguments = engine_arguments(deployment, self.role)
        self.server = ApiServer(deployment, self.leader)
        self.core: Any = None
        self.on_stats: Callable[[Any], None] | None = None
        self._deployment, self._on_lease_end = deployment, on_lease_end
        self._network, self._news = self.leader.part(Network), News()
        self._queues: dict[str, tuple[str, int]] = {}  # by request id, with the time of entry
        self._aborted: dict[int, int] = {}  # the steps since then
        self._freed: list[Any] = []
        self._idle_steps, self._oversleep_s = 0, lease_s(deployment) * _OVERSLEEP_SHARE
        self._woken = self.leader.host.signal("news")
        self._news.listeners.append(self._wake)
        for process in ranks:
            self._furnish(process)
            process.host.spawn("mail", self._sort_mail(process))
        self._thread = self.leader.spawn("EngineCore", self._run_core)

    @property
    def has_work(self) -> bool:
        return not self.core or self.core.has_work() or not self.core.input_queue.empty()

    def stuck(self) -> list[Stuck]:
        manager, found = self.core.scheduler.kv_cache_manager, []
        for name, (queue, _) in self._queues.items():
            holds = f"{len(manager.get_block_ids(name)[0])} blocks"
            needs = _NEEDS[queue.partition(".")[2]]
            found.append(Stuck(rids_in(name)[0], self.leader.place.name, queue, holds, needs))
        return found

    def waits(self, since_ns: int) -> list[Wait]:
        frame = self._thread.gr_frame
        if not (frame and self.has_work and self._thread.blocked_ns < since_ns):
            return []
        stack = described(traceback.walk_stack(frame))[::-1]
        return [Wait(self.leader.place.name, (), "a call that does not return", stack)]

    async def take_a_visitor(self) -> None:
        with self.leader.entered():
            self.server.visit()

    def _furnish(self, process: Process) -> None:
        def group(rank: int, size: int) -> SimpleNamespace:
            return SimpleNamespace(
                rank_in_group=rank, world_size=size, broadcast_object=lambda value, src: value
            )

        process.parts |= {News: self._news, Ranks: Ranks(self.ranks)}
        process.globals = {
            (parallel_state, "_TP"): group(process.place.tp_rank, len(self.ranks)),
            (parallel_state, "_PP"): group(0, 1),
            (kv_transfer_state, "_KV_CONNECTOR_AGENT"): None,
            (envs, "VLLM_NIXL_SIDE_CHANNEL_PORT"): _FIRST_PORT + self.leader.place.node,
        }

    def _run_core(self) -> None:
        engine_id = f"{self.name}-life{self.leader.ports.mailbox.address.epoch}"
        model = self._deployment.model
        core = Core(model, self.arguments, engine_id, self._on_outputs, self._after_step)
        self.core = self.server.core = core
        if (self._deployment.scenario.stand_ins or {}).get(OVERWRITES_BLOCKS):
            self._note_frees(core.scheduler.kv_cache_manager.block_pool)
        self._thread.sleep, self._thread.before_blocking = self._idle, self._look
        for process in self.ranks:
            for thread in process.threads:
                thread.is_pausable = thread.name.startswith(("EngineCore", "Worker_"))
        core.run_busy_loop()

    async def _sort_mail(self, process: Process) -> None:
        if self.role == "prefill":  # a handshake gets through when a lookup of routes would
            await process.ports.routes.register()
        while True:
            await process.ports.mailbox.wait()
            for message in process.ports.mailbox.drain():
                if isinstance(message, Note):
                    self._network.deliver(message)
                    continue
                if isinstance(message, Abort):
                    self._mark_abort(message.rid)
                with process.entered():
                    self.server.handle(message)

    def _mark_abort(self, rid: int) -> None:
        queue, _ = self._queues.get(request_id(rid, self.role), ("", 0))
        if queue:
            self._aborted[rid] = 0
        if ABORT_POINT + queue in LIFE_CYCLE.rare_points:
            self.leader.ports.emit(events.Reached(ABORT_POINT + queue, rid))

    def _on_outputs(self, outputs: Any) -> None:
        self._look()
        self.server.on_outputs(outputs)
        if self.on_stats:
            self.on_stats(outputs)

    def _wake(self) -> None:
        self._idle_steps = 0
        self._woken.set()

    def _idle(self, seconds: float) -> None:
        self._look()
        self._idle_steps += 1
        if self._idle_steps <= _QUICK_STEPS:
            self.leader.block(self.leader.host.sleep(round(seconds * 1e9)))
        else:
            self.leader.wait(self._woken, self._oversleep_s)

    def _after_step(self, ran_model: bool) -> None:
        if self._aborted:
            self._check_aborts()
        if self._freed and not self.core.batch_queue:
            self._overwrite_freed()
        if ran_model:  # the world slows a loop that spins without progress, and names it so
            self._idle_steps = 0
            self.leader.block(self.leader.host.rest(False, None, None))

    def _check_aborts(self) -> None:
        for rid in list(self._aborted):
            request = self.core.scheduler.requests.get(request_id(rid, self.role))
            self._aborted[rid] += 1
            if request is None or request.is_finished():
                del self._aborted[rid]
            elif self._aborted[rid] > _STEPS_TO_ABORT:
                still = f"request {rid} is still {request.status.name}"
                self.leader.ports.emit(events.Violated("leak", "an abort ends a request", still))

    def _look(self) -> None:
        """Tells the judge of every request whose status has changed."""
        requests, known = self.core.scheduler.requests, self._queues
        for name in [name for name in known if name not in requests]:
            queue, since_ns = known.pop(name)
            if queue == PREFILL_LEASED:
                self._on_lease_end(self, rids_in(name)[0], since_ns)
            self._move(name, f"{self.role}.done")
        for name, request in requests.items():
            queue = f"{self.role}.{self._queue_of(request)}"
            if name not in known and not queue.endswith("waiting"):
                self._move(name, f"{self.role}.waiting")
            if name not in known or known[name][0] != queue:
                known[name] = queue, self.leader.host.now_ns()
                self._move(name, queue)

    def _queue_of(self, request: Any) -> str:
        if request.is_finished():
            return "leased" if self.role == "prefill" else "draining"
        if request.status.name not in _QUEUES:
            raise self._network.refuse(f"a request has the status {request.status.name}")
        return _QUEUES[request.status.name]

    def _move(self, name: str, queue: str) -> None:
        self._idle_steps = 0
        self.leader.ports.emit(events.Moved(rids_in(name)[0], queue))

    def _note_frees(self, pool: Any) -> None:
        free_blocks = pool.free_blocks

        def noting(blocks: Iterable[Any], *arguments: Any, **options: Any) -> None:
            self._freed += (blocks := list(blocks))
            free_blocks(blocks, *arguments, **options)

        pool.free_blocks = noting

    def _overwrite_freed(self) -> None:
        """With no step under way, the next request to come could do just this."""
        freed, self._freed = self._freed, []
        blocks = [each.block_id for each in freed if not each.ref_cnt and each.block_hash is None]
        for process in self.ranks:
            process.part(ToyWorker).overwrite(blocks)
