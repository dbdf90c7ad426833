"""Plays SGLang's tokenizer process: requests go in and tokens come out over the same sockets."""

import re
from array import array
from collections import Counter
from importlib import import_module
from inspect import Parameter, signature
from typing import Any

import zmq

from pdsim.core.events import FirstToken, Streamed
from pdsim.core.messages import Abort, ControlDone, Generate, LegEnded, Outcome
from pdsim_backends.engines.sglang.inside.forward import STOP
from pdsim_backends.engines.sglang.inside.gate import Gate
from pdsim_backends.engines.sglang.inside.names import name_of, rid_of, room_of
from pdsim_backends.engines.sglang.wire import Input, RankSpec

# Ports differ from run to run, and the rest says again which request it is.
_VARYING = re.compile(r"^.* with exception \w+\(bootstrap_room=\d+\): |(?<=127\.0\.0\.1):\d+")


class Front:
    def __init__(self, gate: Gate, spec: RankSpec, ports: Any, under_way: Counter[str]) -> None:
        self._gate, self._spec, self._under_way = gate, spec, under_way
        self._types = import_module("sglang.srt.managers.io_struct")
        context = zmq.Context()
        self._inputs, self._outputs = context.socket(zmq.PUSH), context.socket(zmq.PULL)
        for socket in (self._inputs, self._outputs):
            socket.set_hwm(0)  # this thread is the scheduler's too, so a full socket never drains
        self._inputs.bind(ports.scheduler_input_ipc_name)
        self._outputs.bind(ports.tokenizer_ipc_name)
        self._output_endpoint: str = ports.tokenizer_ipc_name
        self._streaming: set[int] = set()
        self._aborted: set[int] = set()
        self._flushes: list[int] = []

    def submit(self, message: Input) -> None:
        if isinstance(message, Generate):
            total = message.request.input_tokens + message.request.max_new_tokens
            if total > self._spec.model["context_length"]:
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
        if send := getattr(self._types, "sock_send", None):
            send(self._inputs, request)
        else:
            self._inputs.send_pyobj(request)

    def collect(self) -> None:
        receive = getattr(self._types, "sock_recv", zmq.Socket.recv_pyobj)
        while self._under_way[self._output_endpoint]:
            output = receive(self._outputs)
            if isinstance(output, self._types.AbortReq):
                self._end(rid_of(output.rid), output.finished_reason or {"type": "abort"})
            elif isinstance(output, self._types.FlushCacheReqOutput):
                self._gate.tell(ControlDone(self._flushes.pop(0), output.success))
            elif hasattr(output, "output_ids"):
                self._stream(output)

    def _generate(self, message: Generate) -> Any:
        request, build = message.request, self._types.TokenizedGenerateReqInput
        parameters = signature(build).parameters
        tokens = request.token_ids(0, request.input_tokens, self._spec.model["vocab_size"])
        sampling = self._types.SamplingParams(max_new_tokens=request.max_new_tokens, temperature=0)
        sampling.normalize(None)
        packed = "array" in str(parameters["input_ids"].annotation)
        fields = {name: None for name, p in parameters.items() if p.default is Parameter.empty}
        return build(
            **fields
            | {
                "rid": name_of(message.rid),
                "input_ids": array("q", tokens) if packed else tokens,
                "sampling_params": sampling,
                "return_logprob": False,
                "logprob_start_len": -1,
                "top_logprobs_num": 0,
                "stream": True,
                "bootstrap_host": "127.0.0.1",
                "bootstrap_port": self._spec.bootstrap_ports[message.prefill_replica],
                "bootstrap_room": room_of(message.rid),
            }
        )

    def _stream(self, output: Any) -> None:
        rids, tokens = [], []
        for index, name in enumerate(output.rids if self._spec.role == "decode" else ()):
            rid, reason = rid_of(name), output.finished_reasons[index]
            if reason and reason["type"] == "abort":
                continue  # the client gets the error, not these tokens
            for token in output.output_ids[index]:
                if rid in self._streaming:
                    rids.append(rid)
                    tokens.append(token % STOP)
                else:
                    self._streaming.add(rid)
                    self._gate.tell(FirstToken(rid, token % STOP, output.cached_tokens[index]))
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
