"""`requests`, and the bootstrap server. In memory, a call goes straight to its handler."""

import json
import socket
import time
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import SplitResult, parse_qsl, urlsplit

import requests
from greenlet import greenlet

from pdsim_backends.engines.inside.hooks import variant
from pdsim_backends.engines.sglang.inside.gate import Gate, Simulated, gate_here
from pdsim_backends.engines.sglang.wire import Http


def stand_in() -> ModuleType:
    session = Session()
    return variant(requests, Session=Session, get=session.get, put=session.put, post=session.post)


def start_bootstrap_server(gate: Gate, port: int) -> None:
    base = import_module("sglang.srt.disaggregation.mooncake").MooncakeKVBootstrapServer
    if not gate.spec.is_real:
        server = base.__new__(base)
        server.run = lambda: None  # no thread, so it never forgets a room's DP rank
        server.__init__(host="127.0.0.1", port=port)
        routes = server.app.router.routes()
        gate.host[Session, port] = {(r.method, r.resource.canonical): r.handler for r in routes}
        del server.app, server.thread  # which a snapshot would have to hold
        return
    # Outside the rank's own greenlets, threads are real.
    server = greenlet(base).switch(host="127.0.0.1", port=port)
    while server.thread.is_alive():
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.002)
    raise RuntimeError(f"the bootstrap server could not listen on port {port}")


class _Refused(requests.ConnectionError, Simulated):
    pass


class Session:
    def get(self, url: str, **options: Any) -> requests.Response:
        return self.request("GET", url, **options)

    def put(self, url: str, **options: Any) -> requests.Response:
        return self.request("PUT", url, **options)

    def post(self, url: str, **options: Any) -> requests.Response:
        return self.request("POST", url, **options)

    def request(
        self, method: str, url: str, timeout: Any = None, **options: Any
    ) -> requests.Response:
        gate, parts = gate_here(), urlsplit(url)
        if parts.hostname != "127.0.0.1" or parts.port not in gate.spec.bootstrap_ports:
            gate.refuse(f"it called {url}, which is no bootstrap server")
        if gate.is_ready:
            timeout_s = max(timeout) if isinstance(timeout, tuple) else timeout
            timeout_ns = None if timeout_s is None else round(timeout_s * 1e9)
            replica = gate.spec.bootstrap_ports.index(parts.port)
            if not gate.wait(Http(replica, parts.path == "/health", timeout_ns)).ok:
                raise _Refused("pdsim failed this call")
        if gate.spec.is_real:  # real seconds mean nothing, and a busy machine must not fail it
            return requests.request(method, url, **options)
        return _call_handler(gate, method, parts, options)

    def mount(self, *args: Any) -> None:
        pass

    close = mount


def _call_handler(
    gate: Gate, method: str, url: SplitResult, options: dict[str, Any]
) -> requests.Response:
    async def body() -> Any:
        return json.loads(json.dumps(options.get("json")))

    request = SimpleNamespace(
        method=method,
        query=dict(parse_qsl(url.query), **options.get("params", {})),
        headers=options.get("headers", {}),
        json=body,
    )
    handlers = gate.host[Session, url.port]
    handler = handlers.get((method, url.path)) or handlers.get(("*", url.path))
    response = requests.Response()
    response.status_code, response.encoding, response._content = 404, "utf-8", b""
    try:
        if handler:
            handler(request).send(None)
            gate.refuse(f"its bootstrap server did not answer {method} {url.path} at once")
    except StopIteration as end:
        response.status_code, response._content = end.value.status, end.value.body
    return response
