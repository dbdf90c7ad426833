"""Plays SGLang's tokenizer process: requests go in and tokens come out over the same sockets."""

import re
from array import array
from functools import cache
from importlib import import_module
from inspect import Parameter, signature
from typing import Any

import zmq

from pdsim.core.events import FirstToken, Streamed
from pdsim.core.messages import Abort, ControlDone, Generate, LegEnded, Outcome
from pdsim_backends.engines.sglang.inside.forward import STOP
from pdsim_backends.engines.sglang.inside.gate import Gate
from pdsim_backends.engines.sglang.inside.libraries.sockets import Socket
from pdsim_backends.engines.sglang.names import name_of, rid_of, room_of
from pdsim_backends.engines.sglang.wire import Input

# Ports and sessions differ from run to run, and the rest says again which request it is.
_VARYING = re.compile(
    r"^.* with exception \w+\(bootstrap_room=\d+\): |(?<=127\.0\.0\.1):\d+| \d{6,}(?= )"
)
_NEEDING_NO_ANSWER = ("ActiveRanksOutput", "HealthCheckOutput")


class Front:
    def __init__(self, gate: Gate, ports: Any) -> None:
        self._gate, self._spec = gate, gate.spec
        self._types = import_module("sglang.srt.managers.io_struct")
        self._send = getattr(self._types, "sock_send", Socket.send_pyobj)
        self._receive = getattr(self._types, "sock_recv", Socket.recv_pyobj)
        self._inputs, self._outputs = Socket(gate, zmq.PUSH), Socket(gate, zmq.PULL)
        self._inputs.setsockopt(zmq.SNDHWM, 0)  # the scheduler's thread fills it, and drains it
        self._inputs.bind(ports.scheduler_input_ipc_name)
        self._outputs.bind(ports.tokenizer_ipc_name)
        self._outputs.on_arrival = self._take_output
        self._streaming: set[int] = set()
        self._aborted: set[int] = set()
        self._flushes: list[int] = []

    def submit(self, message: Input) -> None:
        if isinstance(message, Generate):
            total = message.request.input_tokens + message.request.max_new_tokens
            if total > self._spec.model.context_length:
                reason = {"type": "abort", "status_code": 400, "message": "it exceeds the context"}
                self._end(message.rid, reason)
                return
            request = self._generate(message)
        elif isinstance(message, Abort):
            self._aborted.add(message.rid)
            request = self._types.AbortReq(rid=name_of(message.rid))
        else:
            self._flushes.append(message.id)
            request = self._types.FlushCacheReqInput()
        self._send(self._inputs, request)

    def _take_output(self) -> None:
        output = self._receive(self._outputs)
        kind = type(output).__name__
        if kind == "AbortReq":
            self._end(rid_of(output.rid), output.finished_reason or {"type": "abort"})
        elif kind == "FlushCacheReqOutput":
            if self._flushes:  # under DP attention the other groups answer too
                self._gate.tell(ControlDone(self._flushes.pop(0), output.success))
        elif kind in ("BatchTokenIDOutput", "BatchTokenIDOut"):
            self._stream(output)
        elif kind not in _NEEDING_NO_ANSWER:
            self._gate.refuse(f"its scheduler sent a {kind}, which pdsim does not know")

    def _generate(self, message: Generate) -> Any:
        request, build = message.request, self._types.TokenizedGenerateReqInput
        required, is_packed = _fields_of(build)
        tokens = request.token_ids(0, request.input_tokens, self._spec.model.vocab_size)
        sampling = self._types.SamplingParams(max_new_tokens=request.max_new_tokens, temperature=0)
        sampling.normalize(None)
        return build(
            **dict.fromkeys(required)
            | {
                "rid": name_of(message.rid),
                "input_ids": array("q", tokens) if is_packed else tokens,
                "sampling_params": sampling,
                "return_logprob": False,
                "logprob_start_len": -1,
                "top_logprobs_num": 0,
                "stream": True,
                "bootstrap_host": "127.0.0.1",
                "bootstrap_port": self._spec.bootstrap_ports[message.prefill_replica],
                "bootstrap_room": room_of(message.rid, message.room),
            }
        )

    def _stream(self, output: Any) -> None:
        rids, tokens = [], []
        for index, name in enumerate(output.rids if self._spec.role == "decode" else ()):
            rid, reason = rid_of(name), output.finished_reasons[index]
            if reason and reason["type"] == "abort":
                continue  # the client gets the error, not these tokens
            for token in _new_tokens(output, index):
                if rid in self._streaming:
                    rids.append(rid)
                    tokens.append(token % STOP)
                else:
                    self._streaming.add(rid)
                    self._gate.tell(FirstToken(rid, token % STOP, _cached_tokens(output, index)))
        if rids:
            self._gate.tell(Streamed(rids, tokens))
        for name, reason in zip(output.rids, output.finished_reasons, strict=True):
            if reason:
                self._end(rid_of(name), reason)

    def _end(self, rid: int, reason: dict[str, Any]) -> None:
        outcome: Outcome = "failed"
        if reason["type"] != "abort":
            outcome = "completed"
        elif reason.get("status_code") == 400:
            outcome = "rejected"
        elif rid in self._aborted:
            outcome = "aborted"
        cause = _VARYING.sub("", reason.get("message") or "")
        self._gate.tell(LegEnded(rid, self._spec.role, outcome, cause))


@cache
def _fields_of(request_type: Any) -> tuple[list[str], bool]:
    """Those without a default, and whether token ids go as an array."""
    parameters = signature(request_type).parameters
    required = [name for name, each in parameters.items() if each.default is Parameter.empty]
    return required, "array" in str(parameters["input_ids"].annotation)


def _new_tokens(output: Any, index: int) -> Any:
    if (offsets := getattr(output, "output_ids_offsets", None)) is None:
        return output.output_ids[index]
    return output.output_ids_flat[offsets[index] : offsets[index + 1]]


def _cached_tokens(output: Any, index: int) -> int:
    if stats := getattr(output, "request_stats", None):
        return int(stats[index].cached_tokens) if stats[index] else 0
    return int(output.cached_tokens[index]) if output.cached_tokens else 0
