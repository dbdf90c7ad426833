"""The HTTP routes of one port: the whole deployment, or one worker."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import monotonic

import msgspec
from aiohttp import web

from pdsim.core.errors import InputError
from pdsim.serve import bodies
from pdsim.serve.cluster import Action, Cluster
from pdsim.serve.loads import full_loads, loads_of, short_loads
from pdsim.serve.metrics import Metrics
from pdsim.serve.prompts import Tokenizer
from pdsim.serve.replies import Reply, error_json, reply_for
from pdsim.serve.tally import Tally
from pdsim.serve.tickets import Ask, Stream, Ticket, Worker

MAX_BODY_BYTES = 16 * 2**20
_PARSE_IN_A_THREAD_BYTES = 2**17  # a larger body would hold up other clients' tokens
_CONTROL_TIMEOUT_S = 20
_FLUSH_RETRY_S = 0.1
_FAILURE_STATUS = {"rejected": 400, "failed": 500}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
News = list[tuple[int, int]]  # a stream's index, and how many of its tokens were told before


class Endpoint:
    def __init__(
        self,
        cluster: Cluster,
        tokenizer: Tokenizer,
        tally: Tally,
        worker: Worker | None,
        is_incremental: bool = False,
    ) -> None:
        self._cluster = cluster
        self._model = cluster.deployment.model
        self._tokenizer = tokenizer
        self._worker = worker
        self._tally = tally
        self._is_incremental = is_incremental
        self._metrics = Metrics(cluster, tally, worker)

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
        routes: dict[str, tuple[str, Handler]] = {
            "/generate": ("POST PUT", partial(self.generate, bodies.GenerateBody)),
            "/v1/completions": ("POST", partial(self.generate, bodies.CompletionBody)),
            "/v1/chat/completions": ("POST", partial(self.generate, bodies.ChatBody)),
            "/abort_request": ("POST", self.abort),
            "/health": ("GET HEAD", self.health),
            "/health_generate": ("GET", partial(self.control, "health_check")),
            "/flush_cache": ("GET POST", self.flush_cache),
            **dict.fromkeys(("/get_load", "/v1/loads"), ("GET", self.loads)),
            "/metrics": ("GET", self.metrics),
            "/v1/models": ("GET", self.models),
            **dict.fromkeys(("/model_info", "/get_model_info"), ("GET", self.info)),
            **dict.fromkeys(("/server_info", "/get_server_info"), ("GET", self.info)),
        }
        for path, (methods, handler) in routes.items():
            for method in methods.split():
                app.router.add_route(method, path, handler)
        return app

    # Generation

    async def generate(self, kind: type[bodies.Body], request: web.Request) -> web.StreamResponse:
        data = await request.read()
        started_s = monotonic()
        if len(data) > _PARSE_IN_A_THREAD_BYTES:
            body, asks = await asyncio.to_thread(self._parse, data, kind)
        else:
            body, asks = self._parse(data, kind)
        if not self._cluster.is_up(self._worker):
            for ask in asks:
                self._cluster.refuse(self._worker, ask)
            return _error(503, "no replica is up")
        news = asyncio.Event()
        tickets = [Ticket(ask, self._worker, news) for ask in asks]
        streams = [stream for ticket in tickets for stream in ticket.streams]
        reply = reply_for(body, streams, self._model.name, self._is_incremental)
        for ticket in tickets:
            self._cluster.submit(ticket, round((monotonic() - started_s) * 1e9))
        try:
            updates = self._follow(streams, news, started_s)
            if body.stream:
                return await self._stream(request, reply, updates)
            async for _ in updates:
                pass
            failure = _failure(streams)
            return _error(*failure) if failure else _json(reply.whole())
        finally:
            # A disconnect cancels this handler, and so comes here with the tickets still open.
            for ticket in tickets:
                self._metrics.on_end(ticket, started_s)
                self._cluster.release(ticket)

    def _parse(self, data: bytes, kind: type[bodies.Body]) -> tuple[bodies.Body, list[Ask]]:
        body = bodies.decode(data, kind)
        if self._worker and body.bootstrap_room is None:
            raise InputError(
                f"this is a {self._worker.role} worker, so `bootstrap_room` is needed; "
                "go through a PD router, or serve without --workers"
            )
        return body, body.asks(self._tokenizer, self._model.context_length)

    async def _follow(
        self, streams: list[Stream], news: asyncio.Event, started_s: float
    ) -> AsyncIterator[News]:
        """Until all have ended or one has failed. A slow reader gets several tokens at a time."""
        told = dict.fromkeys(range(len(streams)), (0, started_s))
        while told:
            await news.wait()
            news.clear()
            if _failure(streams):
                return
            changed, now_s = [], monotonic()
            for index, (count, since_s) in list(told.items()):
                stream = streams[index]
                if fresh := len(stream.tokens) - count:
                    self._metrics.on_tokens(count, fresh, now_s - since_s)
                    told[index] = count + fresh, now_s
                if stream.outcome:
                    del told[index]
                if fresh or stream.outcome:
                    changed.append((index, count))
            if changed:
                yield changed

    async def _stream(
        self, request: web.Request, reply: Reply, updates: AsyncIterator[News]
    ) -> web.StreamResponse:
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        response = web.StreamResponse(headers=headers)
        with suppress(ConnectionError):
            # The status waits for the first token, so that a refusal can have its own. But a
            # router may wait for decode's headers before it looks at prefill's answer.
            if self._worker and self._worker.role == "decode":
                await response.prepare(request)
            async for changed in updates:
                data = _events([reply.chunk(index, sent) for index, sent in changed])
                await response.prepare(request)
                await response.write(data)
            failure = _failure(reply.streams)
            if failure and not response.prepared:
                return _error(*failure)
            last = [error_json(*failure)] if failure else reply.closing_chunks()
            await response.write_eof(_events(last) + b"data: [DONE]\n\n")
        return response

    # Everything else

    async def abort(self, request: web.Request) -> web.Response:
        body = bodies.decode(await request.read(), bodies.AbortBody)
        if not body.rid and not body.abort_all:
            raise InputError("give `rid`, or `abort_all`")
        for ticket in list(self._cluster.tickets):
            is_named = re.fullmatch(rf"{re.escape(body.rid)}(_\d+)?", ticket.ask.name)
            if ticket.worker == self._worker and (body.abort_all or is_named):
                self._cluster.abort(ticket)
        return web.Response()

    async def health(self, request: web.Request) -> web.Response:
        return web.Response() if self._cluster.is_up(self._worker) else _error(503, "it is down")

    async def control(self, action: Action, request: web.Request) -> web.Response:
        cluster = self._cluster
        if not cluster.is_up(self._worker):
            return _error(503, "it is down")
        workers = filter(cluster.is_up, cluster.workers_behind(self._worker))
        try:
            async with asyncio.timeout(_CONTROL_TIMEOUT_S):
                answers = await asyncio.gather(*(cluster.control(action, each) for each in workers))
        except TimeoutError:
            return _error(503, f"a scheduler gave no answer in {_CONTROL_TIMEOUT_S} s")
        if all(answers):
            return web.Response()
        if action == "flush_cache":
            return _error(400, "the cache is not flushed while requests are open")
        return _error(503, "it is down")

    async def flush_cache(self, request: web.Request) -> web.Response:
        """With `?timeout=SECONDS`, it waits so long for the open requests to end."""
        timeout_s = request.query.get("timeout", "0")
        if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", timeout_s):
            raise InputError("`timeout` must be a number of seconds")
        deadline_s = monotonic() + float(timeout_s)
        while True:
            response = await self.control("flush_cache", request)
            if response.status != 400 or monotonic() >= deadline_s:
                return response
            await asyncio.sleep(_FLUSH_RETRY_S)

    async def loads(self, request: web.Request) -> web.Response:
        if not self._cluster.is_up(self._worker):
            return _error(503, "it is down")
        loads = list(loads_of(self._cluster, self._tally, self._worker))
        if request.path == "/get_load":
            return _json(short_loads(loads))
        query = request.query
        if query.get("format", "json") != "json":
            raise InputError("`format` must be json; /metrics is for Prometheus")
        return _json(full_loads(loads, query.get("include") or "all", query.get("dp_rank")))

    async def metrics(self, request: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=self._metrics.text(), headers={"Content-Type": kind})

    async def models(self, request: web.Request) -> web.Response:
        model = {"id": self._model.name, "object": "model", "created": 0, "owned_by": "pdsim"}
        data = [model | {"max_model_len": self._model.context_length}]
        return _json({"object": "list", "data": data})

    async def info(self, request: web.Request) -> web.Response:
        # No `model_path`: SGLang's router would try to download a tokenizer of that name.
        role = self._worker.role if self._worker else "decode"
        deployment = self._cluster.deployment
        layout, page_size = deployment.layouts[role], deployment.scenario.page_size
        return _json(
            {
                "served_model_name": self._model.name,
                "is_generation": True,
                "context_length": self._model.context_length,
                "disaggregation_mode": role if self._worker else "null",
                "tp_size": layout.tp_size,
                "pp_size": layout.pp_size,
                "dp_size": layout.dp_size,
                "page_size": page_size,
                "max_total_num_tokens": deployment.capacities[role].pages * page_size,
                "max_running_requests": deployment.capacities[role].max_running * layout.dp_size,
                "internal_states": [{}],
            }
        )


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except InputError as error:
        return _error(400, str(error))
    except web.RequestPayloadError:
        return _error(400, "the body does not match its Content-Encoding or Content-Length")
    except web.HTTPRequestEntityTooLarge:
        return _error(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB")
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        return _error(error.status, f"there is no {request.method} {request.rel_url.raw_path!a}")


def _failure(streams: list[Stream]) -> tuple[int, str] | None:
    for stream in streams:
        if stream.outcome and stream.outcome in _FAILURE_STATUS:
            return _FAILURE_STATUS[stream.outcome], stream.reason
    return None


def _events(chunks: list[dict[str, object]]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks])


def _json(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    return _json(error_json(status, message), status)
