"""What vLLM's API server does between the router and the engine core."""

import json
import time
from itertools import count
from typing import Any

from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequest, EngineCoreRequestType, FinishReason

from pdsim.core import events
from pdsim.core.messages import Abort, Control, ControlDone, Generate, Inquire, LegEnded, Outcome
from pdsim.core.request import Request
from pdsim.engine.courier import Courier
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.toy import Oracle
from pdsim_backends.engines.vllm.inside.network import Network, News, request_id, rids_in
from pdsim_backends.engines.vllm.inside.process import Process
from pdsim_backends.engines.vllm.inside.toy_worker import END_OFFSET
from pdsim_backends.engines.vllm.profile import FLUSH_PREEMPTS

_PREFILL_PARAMS = {"do_remote_decode": True, "do_remote_prefill": False}
_PRIORITIES = 3


class ApiServer:
    def __init__(self, deployment: Deployment, process: Process) -> None:
        self.core: Any = None
        self._deployment, self._process, self._role = deployment, process, process.place.role
        self._network, self._courier = process.part(Network), Courier(process.ports)
        self._tokens: dict[int, int] = {}  # streamed so far, for each open request
        self._arrived: set[int] = set()
        self._abandoned: set[int] = set()  # by a client, before the request itself had come
        self._visitors = count()

    def handle(self, message: object) -> None:
        match message:
            case Generate():
                self._generate(message.rid, message.request)
            case Abort():
                self._abort(message.rid)
            case Inquire() if message.rid not in self._arrived:
                self._end(message.rid, "failed", "it never arrived")
            case Control():
                preempts = bool((self._deployment.scenario.stand_ins or {}).get(FLUSH_PREEMPTS))
                call = 0, message.id, "reset_prefix_cache", (preempts, False)
                self._put(EngineCoreRequestType.UTILITY, call)

    def visit(self) -> None:
        """A client that comes and goes, which makes an idle engine take a step."""
        self._add(f"visitor-{next(self._visitors)}", [0], SamplingParams(max_tokens=1), True)

    def on_outputs(self, outputs: Any) -> None:
        if answer := outputs.utility_output:
            done = ControlDone(answer.call_id, answer.failure_message is None)
            self._courier.post(self._process.ports.router, done)
        for output in outputs.outputs:
            rid = next(iter(rids_in(output.request_id)), -1)
            if rid in self._tokens:
                self._stream(rid, output)
                if output.finished:
                    self._finish(rid, output)

    def _generate(self, rid: int, request: Request) -> None:
        network, is_decode = self._network, self._role == "decode"
        network.requests[rid] = request
        self._process.part(News).latest_rid = rid
        self._arrived.add(rid)
        params = json.loads(network.transfer_params[rid]) if is_decode else dict(_PREFILL_PARAMS)
        extra, name = {"kv_transfer_params": params}, request_id(rid, self._role)
        most = request.max_new_tokens if is_decode else 1
        if is_decode:
            network.reached_decode[rid] = self._process.host.now_ns()
        if request.input_tokens + most > self.core.vllm_config.model_config.max_model_len:
            if is_decode:  # so that prefill need not keep its blocks
                self._add(name, [0], SamplingParams(max_tokens=1, extra_args=extra), True)
            self._end(rid, "rejected", "it is longer than the model's maximum length")
            return
        sampling = SamplingParams(
            max_tokens=most, temperature=0, stop_token_ids=self._stops(rid), extra_args=extra
        )
        prompt = request.token_ids(0, request.input_tokens, self._deployment.model.vocab_size)
        self._tokens[rid] = 0
        self._add(name, prompt, sampling, False, -rid % _PRIORITIES)
        if rid in self._abandoned:
            self._abort(rid)

    def _stops(self, rid: int) -> list[int]:
        request = self._network.requests[rid]
        if self._role == "prefill" or request.output_tokens >= request.max_new_tokens:
            return []
        right = Oracle(self._deployment.model).tokens(request, rid, request.output_tokens)
        return [right[-1] + END_OFFSET]

    def _add(
        self, name: str, prompt: list[int], sampling: Any, is_void: bool, priority: int = 0
    ) -> None:
        has_priorities = self.core.vllm_config.scheduler_config.policy == "priority"
        request = EngineCoreRequest(
            request_id=name,
            prompt_token_ids=prompt,
            mm_features=None,
            sampling_params=sampling,
            pooling_params=None,
            arrival_time=time.time(),
            lora_request=None,
            cache_salt=None,
            data_parallel_rank=None,
            priority=priority * has_priorities,
            abort_immediately=is_void,
        )
        self._put(EngineCoreRequestType.ADD, self.core.preprocess_add_request(request))

    def _abort(self, rid: int) -> None:
        """Even for one that has just finished: the two may cross on the way to the core."""
        if rid not in self._arrived:
            self._abandoned.add(rid)
            return
        self._tokens.pop(rid, None)
        names = [request_id(rid, self._role)]
        self.core.aborts_queue.put_nowait(names)
        self._put(EngineCoreRequestType.ABORT, names)

    def _put(self, kind: Any, item: object) -> None:
        self.core.input_queue.put_nowait((kind, item))
        self._process.part(News).tell()

    def _stream(self, rid: int, output: Any) -> None:
        for token in output.new_token_ids if self._role == "decode" else ():
            token = int(token) % END_OFFSET
            is_first, self._tokens[rid] = not self._tokens[rid], self._tokens[rid] + 1
            event = events.FirstToken(rid, token) if is_first else events.Streamed([rid], [token])
            self._process.ports.emit(event)

    def _finish(self, rid: int, output: Any) -> None:
        del self._tokens[rid]
        if output.finish_reason not in (FinishReason.STOP, FinishReason.LENGTH):
            self._end(rid, "failed", f"vLLM ended it with finish_reason {output.finish_reason}")
            return
        if self._role == "prefill":
            self._network.transfer_params[rid] = json.dumps(output.kv_transfer_params)
        self._end(rid, "completed", "")

    def _end(self, rid: int, outcome: Outcome, reason: str) -> None:
        self._courier.post(self._process.ports.router, LegEnded(rid, self._role, outcome, reason))
