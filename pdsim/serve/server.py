"""Listens on one port or on one for each worker, until it is told to stop."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

from pdsim.core.errors import InputError
from pdsim.core.events import Observer
from pdsim.core.findings import Finding
from pdsim.core.result import Run
from pdsim.patches.load import load_parts
from pdsim.scenario.deployment import Deployment
from pdsim.serve.cluster import Cluster
from pdsim.serve.endpoint import Endpoint
from pdsim.serve.prompts import Tokenizer
from pdsim.serve.tally import Tally
from pdsim.serve.tickets import Worker
from pdsim.shortcuts.roomy_pools import with_room
from pdsim.sim.runaway import stop_runaways

_LAST_PORT = 65535
_GOODBYE_S = 2  # for handlers to send what the shutdown gave them
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Bytes that are not HTTP get a 400 and no traceback: SGLang's router probes for gRPC."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_LOG = logging.getLogger(__name__)
_LOG.addFilter(_is_our_fault)


@dataclass(frozen=True)
class ServeOptions:
    host: str = "127.0.0.1"
    port: int = 30000  # the first; 0 lets the system choose each
    as_workers: bool = False
    tokenizer: Path | None = None
    observers: Sequence[Observer] = ()
    on_finding: Callable[[Finding], None] = lambda finding: None
    is_incremental: bool = False  # a chunk of /generate has only what is new


class Server:
    """Needs a running event loop."""

    def __init__(self, deployment: Deployment, options: ServeOptions) -> None:
        self.ports: dict[Worker | None, int] = {}
        deployment = with_room(deployment)
        self.parts = load_parts(deployment.scenario, has_room=deployment.has_room)
        self._options = options
        self._tokenizer = Tokenizer(deployment, options.tokenizer)
        self._tally = Tally(deployment)
        self._runners: list[web.AppRunner] = []
        observers: Sequence[Observer] = (self._tally, *options.observers)
        self.cluster = Cluster(
            deployment, self.parts, options.as_workers, observers, options.on_finding
        )

    def url(self, endpoint: Worker | None = None) -> str:
        host = self._options.host
        return f"http://{f'[{host}]' if ':' in host else host}:{self.ports[endpoint]}"

    async def start(self) -> None:
        cluster, first = self.cluster, self._options.port
        endpoints: Sequence[Worker | None] = (
            cluster.workers_behind(None) if cluster.rooms else [None]
        )
        try:
            for index, endpoint in enumerate(endpoints):
                await self._listen(endpoint, first and first + index)
        except BaseException:
            cluster.world.close()
            await self._hang_up()
            raise

    async def stop(self) -> Run:
        try:
            return self.cluster.conclude()
        finally:
            await self._hang_up()

    async def _listen(self, endpoint: Worker | None, port: int) -> None:
        host = self._options.host
        if not host:
            raise InputError("--host is empty; give an address, such as 127.0.0.1")
        if port > _LAST_PORT:
            raise InputError(f"the workers' ports would pass {_LAST_PORT}; give a lower --port")
        is_incremental = self._options.is_incremental
        app = Endpoint(self.cluster, self._tokenizer, self._tally, endpoint, is_incremental).app()
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=_LOG,
            shutdown_timeout=_GOODBYE_S,
        )
        self._runners.append(runner)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, backlog=2048).start()
        except (OSError, UnicodeError) as error:
            code = getattr(error, "errno", None) or 0
            cause = os.strerror(code) if code > 0 else error
            raise InputError(
                f"cannot listen on {host}:{port}: {cause}; choose another --host or --port"
            ) from None
        port = self.ports[endpoint] = runner.addresses[0][1]
        if self.cluster.rooms and endpoint and endpoint.role == "prefill":
            self.cluster.rooms.prefill_by_port[port] = endpoint.replica

    async def _hang_up(self) -> None:
        await asyncio.gather(*(runner.cleanup() for runner in self._runners))


def serve(deployment: Deployment, options: ServeOptions, on_ready: Callable[[Server], None]) -> Run:
    """Until SIGINT or SIGTERM. A second one ends it without a verdict."""

    async def main() -> Run:
        server, stopping = Server(deployment, options), asyncio.Event()
        loop, cluster = asyncio.get_running_loop(), server.cluster
        cluster.broken.add_done_callback(lambda _: stopping.set())
        await server.start()
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, stopping.set)
        guard = stop_runaways(cluster.world.kernel, cluster.judge.work_seen)
        with guard if server.parts.mixins else nullcontext():
            on_ready(server)
            await stopping.wait()
            for number in _STOP_SIGNALS:
                loop.remove_signal_handler(number)
            if cluster.broken.done():
                raise cluster.broken.result()
            return await server.stop()

    return asyncio.run(main())
