"""One rank: SGLang's own `run_scheduler_process`, with the gate and the observers in place."""

import json
import logging
import os
from functools import cache
from importlib import import_module
from inspect import Parameter, signature
from types import SimpleNamespace
from typing import Any

from pdsim.core.events import TimedOut
from pdsim.core.keys import ns_from_s
from pdsim.core.messages import Generate
from pdsim.core.problems import suggestion
from pdsim_backends.engines.inside.hooks import around, before
from pdsim_backends.engines.sglang.inside.forward import ToyForward, shape_of
from pdsim_backends.engines.sglang.inside.front import Front
from pdsim_backends.engines.sglang.inside.gate import Gate, gate_here
from pdsim_backends.engines.sglang.inside.libraries.http import start_bootstrap_server
from pdsim_backends.engines.sglang.inside.libraries.streams import synchronize
from pdsim_backends.engines.sglang.inside.libraries.writes import Writes
from pdsim_backends.engines.sglang.inside.named_queues import NamedQueues
from pdsim_backends.engines.sglang.inside.request_lists import ListedQueues
from pdsim_backends.engines.sglang.names import rid_of, rid_of_room
from pdsim_backends.engines.sglang.wire import (
    Buffers,
    Forward,
    HostCopy,
    Inspection,
    Iterate,
    RankSpec,
    Ready,
    Started,
)


def hook_schedulers() -> None:
    def start(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        # The scheduler files its handlers away as it starts, so this hook has to be there first.
        before(scheduler, "abort_request", lambda abort: observer.note_abort(abort))
        original(scheduler, *args, **kwargs)
        observer = _Observer(gate_here(), scheduler)

    around(import_module("sglang.srt.managers.scheduler").Scheduler, "__init__", start)


def new_rank(spec: RankSpec, host: dict[Any, Any]) -> Gate:
    """Its first step starts SGLang."""
    gate = Gate(spec, host)
    gate.spawn("MainThread", lambda: _run(gate))
    return gate


def _run(gate: Gate) -> None:
    spec = gate.spec
    os.environ.update(spec.environment)
    # SGLang read this from the environment on import, before the scenario was known.
    decode = import_module("sglang.srt.disaggregation.decode")
    _overwrite(decode, CLIP_MAX_NEW_TOKEN=spec.clip_max_new_tokens)
    server_args = _server_args(gate)
    if spec.role == "prefill" and spec.rank == 0:
        start_bootstrap_server(gate, spec.server_args["disaggregation_bootstrap_port"])
    ports = _port_args(spec)
    if spec.is_leader:
        gate.front = Front(gate, ports)
    arguments = {
        "server_args": server_args,
        "port_args": ports,
        "pipe_writer": SimpleNamespace(send=lambda info: _announce(gate, server_args)),
        "tp_rank": spec.tp_rank,
        "pp_rank": spec.pp_rank,
        "dp_rank": spec.dp_rank,
        **dict.fromkeys(("gpu_id", "moe_ep_rank", "attn_cp_rank", "moe_dp_rank"), 0),
    }
    run = import_module("sglang.srt.managers.scheduler").run_scheduler_process
    run(**_known_to(run, arguments))


def _announce(gate: Gate, server_args: Any) -> None:
    if gate.spec.rank == 0 and gate.spec.server_args["enable_metrics"]:
        # SGLang's launcher, which does not run here, logs this line. Triage reads the layout in it.
        shown = getattr(server_args, "resolved_dict", lambda: server_args)()
        logging.getLogger("sglang").info("server_args=%s", shown)
    gate.is_ready = True
    gate.wait(Started())


def _server_args(gate: Gate) -> Any:
    spec, build = gate.spec, import_module("sglang.srt.server_args").ServerArgs
    for name in spec.engine_args.keys() - _parameters(build).keys():
        hint = suggestion(name, _parameters(build))
        gate.refuse(f"{spec.role}.engine_args.{name}: SGLang has no such argument; {hint}")
    server_args = build(**_known_to(build, spec.server_args) | spec.engine_args)
    # As its launcher does, or a run could hang on flags that no server would start with.
    if hasattr(server_args, "resolve_once"):  # older releases resolve them as they are built
        server_args.resolve_once()
    server_args.check_server_args()
    return server_args


def _port_args(spec: RankSpec) -> Any:
    build = import_module("sglang.srt.server_args").PortArgs
    return build(
        **{
            name: f"ipc://{spec.folder}/{spec.rank}{number}" if name.endswith("ipc_name") else None
            for number, (name, each) in enumerate(_parameters(build).items())
            if each.default is Parameter.empty
        }
        | {"nccl_port": 1}  # unused: ranks meet through a file, or in memory
    )


@cache
def _parameters(function: Any) -> Any:
    return signature(function).parameters


def _known_to(function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in _parameters(function)}


def _overwrite(owner: Any, **values: object) -> None:
    for name, value in values.items():
        getattr(owner, name)  # a release that has renamed it must fail, not ignore it
        setattr(owner, name, value)


class _Observer:
    """Hooks the steps of one scheduler's loop. It changes no argument and no result."""

    def __init__(self, gate: Gate, scheduler: Any) -> None:
        self._gate, self._spec, self._scheduler = gate, gate.spec, scheduler
        has_lists = hasattr(scheduler, "request_lists")
        self._queues = (ListedQueues if has_lists else NamedQueues)(gate, scheduler)
        self._forward = ToyForward(gate, scheduler, fences_reuse=has_lists)
        self._busy = False
        self._launching: tuple[Forward, list[Any]] = Forward("idle", [], [], []), []

        intake = "ingest_requests" if hasattr(scheduler, "ingest_requests") else "recv_requests"
        before(scheduler, intake, self._start_iteration)
        around(scheduler, "process_input_requests", self._take_in)
        before(scheduler, "run_batch", self._launch)
        around(scheduler.tp_worker, "forward_batch_generation", self._compute)
        self._manager = self._hook_prefill() if gate.spec.role == "prefill" else self._hook_decode()
        before(self._manager, "record_failure", self._note_timeout)
        gate.scheduler, gate.inspect = scheduler, self._inspect
        self._tell_buffers()

    def note_abort(self, abort: Any) -> None:
        self._queues.aborted(rid_of(abort.rid))

    # SGLang's own variables for its timers take whole seconds only.

    def _hook_prefill(self) -> Any:
        manager = self._scheduler.disagg_prefill_bootstrap_queue.kv_manager
        _overwrite(manager, bootstrap_timeout=self._spec.timers["bootstrap"])
        return manager

    def _hook_decode(self) -> Any:
        scheduler, timers = self._scheduler, self._spec.timers
        prealloc = scheduler.disagg_decode_prealloc_queue
        _overwrite(
            prealloc.kv_manager,
            waiting_timeout=timers["waiting"],
            heartbeat_interval=timers["heartbeat"],
        )
        if "lookup_retry" in timers:
            _overwrite(prealloc, _ensure_retry_interval=timers["lookup_retry"])
        pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
        before(pool, "get_cpu_copy", lambda slots, **_: self._copy(len(slots)))
        before(pool, "load_cpu_copy", lambda copy, slots, **_: self._copy(len(slots)))
        return prealloc.kv_manager

    def _tell_buffers(self) -> None:
        writes, arguments = self._gate.part(Writes), self._manager.kv_args
        starts = sorted(arguments.kv_data_ptrs)
        writes.pages = Buffers(starts, arguments.kv_data_lens[0], arguments.kv_item_lens[0], 1)
        first = arguments.aux_data_ptrs[:1]
        writes.slots = Buffers(first, arguments.aux_data_lens[0], arguments.aux_item_lens[0], 0)
        self._gate.tell(Ready(writes.pages, writes.slots))

    def _start_iteration(self, *args: Any, **kwargs: Any) -> None:
        queues, front = self._queues, self._gate.front
        queues.observe()
        queues.audit_rooms(self._manager)
        # A pipeline stage remembers each micro-batch's last for ever.
        has_a_batch = self._spec.server_args["pp_size"] == 1 and bool(self._scheduler.last_batch)
        busy, self._busy = self._busy or has_a_batch, False
        for message in self._gate.wait(Iterate(busy, bool(queues.places))).inputs:
            if isinstance(message, Generate):
                self._forward.requests[message.rid] = message.request
            front.submit(message)

    def _take_in(self, original: Any, inputs: list[Any]) -> None:
        self._busy |= bool(inputs)
        original(inputs)
        if inputs:
            self._queues.observe()

    def _launch(self, batch: Any, *args: Any, **kwargs: Any) -> None:
        self._busy = True
        if batch.forward_mode.name != "PREBUILT":  # which computes nothing
            self._launching = shape_of(batch), list(batch.reqs)
            self._queues.launched(self._launching[0], batch)

    def _compute(self, original: Any, batch: Any, pp_proxy_tensors: Any = None, **_: Any) -> Any:
        return self._forward.launch(*self._launching, batch, pp_proxy_tensors)

    def _copy(self, tokens: int) -> None:
        self._gate.wait(HostCopy(tokens))
        synchronize()

    def _note_timeout(self, room: int, reason: str, *args: Any, **kwargs: Any) -> None:
        if "timed out" in reason.lower():
            timer = "bootstrap" if self._spec.role == "prefill" else "waiting"
            self._gate.tell(TimedOut(rid_of_room(room), timer, ns_from_s(self._spec.timers[timer])))

    def _inspect(self) -> Inspection:
        metrics, loads = b"", ""
        if self._spec.server_args["enable_metrics"]:
            metrics = import_module("prometheus_client").generate_latest()
            if inquirer := getattr(self._scheduler, "load_inquirer", None):
                loads = json.dumps({"loads": [inquirer.get_loads().to_dict()]})
        return Inspection(self._queues.stuck(), self._gate.stacks(), metrics.decode(), loads)
