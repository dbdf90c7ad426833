"""One rank: SGLang's own `run_scheduler_process`, with the gate and the observers in place."""

import socket
import time
from importlib import import_module
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch

from pdsim.core.events import TimedOut
from pdsim.core.keys import ns_from_s
from pdsim.core.messages import Generate
from pdsim.scenario.sglang import deferred_release_s, lookup_retry_s
from pdsim_backends.engines.sglang.inside import blocking
from pdsim_backends.engines.sglang.inside.forward import ToyForward, shape_of
from pdsim_backends.engines.sglang.inside.front import Front
from pdsim_backends.engines.sglang.inside.gate import Gate
from pdsim_backends.engines.sglang.inside.hooks import after, around, before
from pdsim_backends.engines.sglang.inside.names import rid_of, rid_of_room
from pdsim_backends.engines.sglang.inside.queues import Queues
from pdsim_backends.engines.sglang.inside.sockets import gate_sockets
from pdsim_backends.engines.sglang.wire import (
    AwaitForward,
    Forward,
    HostCopy,
    Iterate,
    RankSpec,
    Ready,
)


def run_rank(spec: RankSpec) -> None:
    gate = Gate(spec.address)
    under_way = gate_sockets(gate)
    blocking.gate_threads_and_clock(gate)
    blocking.gate_collectives(gate)
    blocking.gate_http(gate, spec)
    blocking.gate_writes(gate)
    # SGLang's rendezvous is a TCP store, which listens on every interface and asks DNS for names.
    store = {"init_method": f"file://{spec.folder}/store"}
    around(torch.distributed, "init_process_group", lambda f, *a, **k: f(*a, **k | store))

    _set_clip(spec)
    arguments = import_module("sglang.srt.server_args")
    server_args = _call(arguments.ServerArgs, spec.server_args)
    ports = arguments.PortArgs.init_new(server_args)
    front = Front(gate, spec, ports, under_way) if spec.rank == 0 else None

    def start(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        if spec.role == "prefill" and spec.rank == 0:
            _start_bootstrap_server(spec.server_args["disaggregation_bootstrap_port"])
        # The scheduler files its handlers away as it starts, so this hook has to be there first.
        before(scheduler, "abort_request", lambda abort: observer.note_abort(abort))
        original(scheduler, *args, **kwargs)
        observer = _Observer(gate, spec, scheduler, front)

    module = import_module("sglang.srt.managers.scheduler")
    around(module.Scheduler, "__init__", start)
    place = {"gpu_id": 0, "tp_rank": spec.rank, "moe_ep_rank": 0, "pp_rank": 0, "dp_rank": None}
    pipe = SimpleNamespace(send=lambda info: None)
    plumbing = {"server_args": server_args, "port_args": ports, "pipe_writer": pipe}
    _call(module.run_scheduler_process, place | plumbing)


def _set_clip(spec: RankSpec) -> None:
    """SGLang read this from the environment on import, before the scenario was known."""
    decode = import_module("sglang.srt.disaggregation.decode")
    _overwrite(decode, CLIP_MAX_NEW_TOKEN=spec.clip_max_new_tokens)


def _set_timeouts(manager: Any, spec: RankSpec) -> None:
    """SGLang's own variables take whole seconds only."""
    timeouts = spec.timeouts
    if spec.role == "prefill":
        _overwrite(manager, bootstrap_timeout=timeouts.bootstrap_s)
    else:
        _overwrite(
            manager,
            waiting_timeout=timeouts.waiting_s,
            heartbeat_interval=timeouts.heartbeat_interval_s,
            max_failures=timeouts.heartbeat_max_failures,
        )


def _overwrite(owner: Any, **values: object) -> None:
    for name, value in values.items():
        getattr(owner, name)  # a release that has renamed it must fail, not ignore it
        setattr(owner, name, value)


def _call(function: Any, arguments: dict[str, Any]) -> Any:
    """With those of the arguments that this release takes."""
    known = signature(function).parameters
    return function(**{name: value for name, value in arguments.items() if name in known})


def _start_bootstrap_server(port: int) -> None:
    mooncake = import_module("sglang.srt.disaggregation.mooncake")
    server = mooncake.MooncakeKVBootstrapServer(host="127.0.0.1", port=port)
    while server.thread.is_alive():
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.002)
    raise RuntimeError(f"the bootstrap server could not listen on port {port}")


class _Observer:
    """Hooks the steps of one scheduler's loop. It changes no argument and no result."""

    def __init__(self, gate: Gate, spec: RankSpec, scheduler: Any, front: Front | None) -> None:
        self._gate, self._spec, self._scheduler, self._front = gate, spec, scheduler, front
        self._queues = Queues(gate, spec.role, scheduler)
        self._forward = ToyForward(spec, scheduler)
        blocking.gate_stream_events(gate, scheduler, lambda: self._forward.passes)
        self._busy = False
        self._shape = Forward("decode", [], [], [])  # of the batch being launched

        for loop in ("normal", "overlap"):
            around(scheduler, f"event_loop_{loop}_disagg_{spec.role}", self._run_loop)
        intake = "ingest_requests" if hasattr(scheduler, "ingest_requests") else "recv_requests"
        before(scheduler, intake, self._start_iteration)
        around(scheduler, "process_input_requests", self._take_in)
        before(scheduler, "run_batch", self._launch)
        around(scheduler.tp_worker, "forward_batch_generation", self._compute)
        manager = self._hook_prefill() if spec.role == "prefill" else self._hook_decode()
        self._manager = manager
        _set_timeouts(manager, spec)
        before(manager, "record_failure", self._note_timeout)
        endpoint = f"tcp://127.0.0.1:{manager.rank_port}"
        gate.tell(Ready(endpoint, manager.get_session_id()))

    def _hook_prefill(self) -> Any:
        scheduler = self._scheduler
        before(scheduler, "process_batch_result_disagg_prefill", self._await_forward)
        for step in (
            "resolve_waiting_queue_bootstrap",
            "process_prefill_chunk",
            "process_disagg_prefill_inflight_queue",
        ):
            if hasattr(scheduler, step):
                before(scheduler, step, self._observe)
        return scheduler.disagg_prefill_bootstrap_queue.kv_manager

    def _hook_decode(self) -> Any:
        scheduler = self._scheduler
        prealloc = scheduler.disagg_decode_prealloc_queue
        before(scheduler, "process_batch_result", self._await_forward)
        around(prealloc, "_pre_alloc", self._preallocate)
        before(prealloc, "pop_preallocated", self._observe)
        before(scheduler.disagg_decode_transfer_queue, "pop_transferred", self._observe)
        after(scheduler, "process_decode_queue", self._observe)
        around(scheduler, "get_new_prebuilt_batch", self._prebuild)
        before(scheduler, "update_running_batch", self._queues.observe)
        transfer, timeouts = scheduler.disagg_decode_transfer_queue, self._spec.timeouts
        if hasattr(transfer, "deferred_kv_release_timeout"):
            transfer.deferred_kv_release_timeout = deferred_release_s(timeouts)
        if hasattr(prealloc, "_ensure_retry_interval"):
            prealloc._ensure_retry_interval = lookup_retry_s(timeouts)
        allocator = scheduler.token_to_kv_pool_allocator
        before(allocator, "get_cpu_copy", lambda pages, **_: self._copy(len(pages)))
        before(allocator, "load_cpu_copy", lambda copy, pages, **_: self._copy(len(pages)))
        return prealloc.kv_manager

    def _run_loop(self, original: Any) -> None:
        self._gate.open()
        try:
            original()
        except Exception as error:
            self._collect()
            self._gate.crash(error)

    def _start_iteration(self, *args: Any, **kwargs: Any) -> None:
        self._observe()
        self._queues.audit_rooms(self._manager)
        busy, self._busy = self._busy or bool(self._scheduler.last_batch), False
        for message in self._gate.wait(Iterate(busy, [] if busy else self._queues.stuck())).inputs:
            if isinstance(message, Generate):
                self._forward.requests[message.rid] = message.request
            if self._front:
                self._front.submit(message)

    def _take_in(self, original: Any, inputs: list[Any]) -> None:
        self._busy |= bool(inputs)
        original(inputs)
        if inputs:
            self._observe()

    def note_abort(self, abort: Any) -> None:
        self._observe()  # the request may have come in the same list
        self._queues.aborted(rid_of(abort.rid))

    def _launch(self, batch: Any, *args: Any, **kwargs: Any) -> None:
        self._busy = True
        self._shape = shape_of(batch)
        self._queues.launched(self._shape, batch)
        self._gate.tell(self._shape)

    def _compute(self, original: Any, batch: Any, **options: Any) -> Any:
        return self._forward.launch(self._shape, batch)

    def _await_forward(self, batch: Any, result: Any) -> None:
        self._busy = True
        self._observe(batch)
        self._gate.wait(AwaitForward())
        if self._spec.role == "decode":
            self._forward.finish_step(batch, result)

    def _prebuild(self, original: Any, *args: Any) -> Any:
        if batch := original(*args):
            self._observe(batch, *args)
        return batch

    def _copy(self, tokens: int) -> None:
        self._gate.wait(HostCopy(tokens))

    def _preallocate(self, original: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        pages = original(req, *args, **kwargs)
        self._queues.pages.claim(rid_of(req.rid), pages.tolist())
        return pages

    def _note_timeout(self, room: int, reason: str, *args: Any, **kwargs: Any) -> None:
        if "timed out" in reason:
            timer = "bootstrap" if self._spec.role == "prefill" else "waiting"
            limit_ns = ns_from_s(getattr(self._spec.timeouts, f"{timer}_s"))
            self._gate.tell(TimedOut(rid_of_room(room), timer, limit_ns))

    def _observe(self, *in_hand: Any, **options: Any) -> None:
        self._collect()
        self._queues.observe(*in_hand)

    def _collect(self) -> None:
        if self._front:
            self._front.collect()
