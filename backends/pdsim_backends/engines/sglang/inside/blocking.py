"""Puts the gate before each call on which SGLang's transfer code blocks, and sets its clock.

Every call then goes on to the real thing. Only sleeps do not: the scenario's clock has moved.
"""

import threading
import time
from collections.abc import Callable
from importlib import import_module
from inspect import signature
from typing import Any
from urllib.parse import urlsplit

import torch

from pdsim_backends.engines.sglang.inside.gate import Gate, sglang_stack
from pdsim_backends.engines.sglang.inside.hooks import around, before, rebind, variant
from pdsim_backends.engines.sglang.inside.names import rid_of_room, runs_of
from pdsim_backends.engines.sglang.wire import (
    AwaitStream,
    Collective,
    Dequeue,
    Enqueued,
    Http,
    RankSpec,
    Sleep,
    Write,
    Wrote,
)

_TRANSFER_CODE = "sglang.srt.disaggregation"
_EPOCH_S = 1000.0  # SGLang takes a time of 0 for "never"


def gate_threads_and_clock(gate: Gate) -> None:
    def now_s() -> float:
        return _EPOCH_S + gate.now_ns / 1e9

    def sleep(seconds: float) -> None:
        if gate.holds_this_thread:
            gate.wait(Sleep(round(seconds * 1e9)))
        else:
            time.sleep(seconds)

    class Event(threading.Event):
        def wait(self, timeout: float | None = None) -> bool:
            if timeout is None or self.is_set():
                return super().wait(timeout)
            sleep(timeout)
            return self.is_set()

    def thread(*, target: Any, args: tuple[Any, ...] = (), **options: Any) -> threading.Thread:
        if target.__name__ == "_run_server":  # the bootstrap server only ever answers
            return threading.Thread(target=target, args=args, **options)
        body = gate.adopt(target.__name__, lambda: target(*args))
        return threading.Thread(target=body, **options)

    clock = variant(time, time=now_s, monotonic=now_s, sleep=sleep)
    rebind(_TRANSFER_CODE, "time", time, clock)
    rebind(_TRANSFER_CODE, "threading", threading, variant(threading, Thread=thread, Event=Event))


def gate_collectives(gate: Gate) -> None:
    def collective(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        call = signature(original).bind(tensor, *args, **kwargs).arguments
        if not gate.holds_this_thread or torch.distributed.get_world_size(call.get("group")) == 1:
            return original(**call)
        callers = [frame.rpartition(" ")[2] for frame in sglang_stack()[-2:]]
        meeting = Collective(f"{original.__name__} of {tensor.numel()} in {' > '.join(callers)}")
        gate.wait(meeting)  # gloo would abort the process on calls that do not match
        work = original(**call | {"async_op": True})
        gate.wait(meeting)  # so that every rank has started it before any blocks on it
        work.wait()
        return work if call.get("async_op") else None

    around(torch.distributed, "all_reduce", collective)
    around(torch.distributed, "broadcast", collective)


def gate_stream_events(gate: Gate, scheduler: Any, passes_launched: Callable[[], int]) -> None:
    """A toy forward pass is over when it returns, but on the scenario's clock it has just begun."""

    class Event:
        passes = 0

        def record(self, stream: object = None) -> None:
            if stream is getattr(scheduler, "forward_stream", self):
                self.passes = passes_launched()

        def synchronize(self) -> None:
            if self.passes:
                gate.wait(AwaitStream(self.passes))

    vars(torch.cuda).update(Event=Event, current_stream=torch.cpu.current_stream)


def gate_http(gate: Gate, spec: RankSpec) -> None:
    requests = import_module("requests")

    def send(original: Any, session: Any, request: Any, **options: Any) -> Any:
        if gate.holds_this_thread:
            url, timeout = urlsplit(request.url), options.get("timeout")
            timeout_s = max(timeout) if isinstance(timeout, tuple) else timeout
            timeout_ns = None if timeout_s is None else round(timeout_s * 1e9)
            replica = spec.bootstrap_ports.index(url.port)
            if not gate.wait(Http(replica, url.path == "/health", timeout_ns)).ok:
                raise requests.ConnectionError("pdsim failed this call")
        # Real seconds mean nothing here, and a busy machine must not fail the call.
        return original(session, request, **options | {"timeout": None})

    around(requests.Session, "send", send)


def gate_writes(gate: Gate) -> None:
    queues: dict[int, int] = {}
    chunk = threading.local()

    def number(queue: object) -> int:
        return queues.setdefault(id(queue), len(queues))

    def dequeue(original: Any, queue: object) -> Any:
        gate.wait(Dequeue(number(queue)))
        item = original(queue)
        chunk.rid = rid_of_room(item.room)
        return item

    def write(wait: Write, original: Any, *args: Any, **kwargs: Any) -> int:
        status: int = original(*args, **kwargs) if gate.wait(wait).ok else -1
        gate.tell(Wrote(status == 0))
        return status

    def write_kv(original: Any, *args: Any, **kwargs: Any) -> int:
        call = signature(original).bind(*args, **kwargs).arguments
        source, target = runs_of(call["prefill_kv_indices"]), runs_of(call["dst_kv_indices"])
        wait = Write(chunk.rid, call["mooncake_session_id"], "kv", source, target)
        return write(wait, original, *args, **kwargs)

    def write_metadata(original: Any, manager: Any, peer: Any, slot: int, *args: Any) -> int:
        source, target = ((slot, 1),), ((peer.dst_aux_index, 1),)
        wait = Write(chunk.rid, peer.mooncake_session_id, "metadata", source, target)
        return write(wait, original, manager, peer, slot, *args)

    mooncake = import_module(f"{_TRANSFER_CODE}.mooncake.conn")
    before(mooncake.FastQueue, "put", lambda queue, item: gate.tell(Enqueued(number(queue))))
    around(mooncake.FastQueue, "get", dequeue)
    around(mooncake.MooncakeKVManager, "send_kvcache", write_kv)
    around(mooncake.MooncakeKVManager, "send_kvcache_slice", write_kv)
    around(mooncake.MooncakeKVManager, "send_aux", write_metadata)
