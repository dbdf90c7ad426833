"""Real ranks that stay alive from one run to the next."""

import asyncio
import ctypes
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.request import Workload
from pdsim.core.result import Run, RunOptions
from pdsim.faults.injector import check_names
from pdsim.patches.load import load_parts
from pdsim.scenario.deployment import Deployment
from pdsim_backends import wire
from pdsim_backends.launch.controller import RunController
from pdsim_backends.launch.fleet import Allocation, Fleet
from pdsim_backends.launch.process import all_of
from pdsim_backends.launch.supervisor import Supervisor
from pdsim_backends.launch.torchrun import Torchrun
from pdsim_backends.node.host import new_loop
from pdsim_backends.requirements import choose_transport

T = TypeVar("T")

_LOOK_INTERVAL_S = 1
_RUNAWAY_CPU_S = 5
_WIND_UP_S = 15


class Stopped(BaseException):
    """Raised inside a task of the router's that never yields."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a run, with what had been judged by then."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run


class WarmRanks:
    """Runs scenarios on `cpu` or `gpu`, one at a time. Close it, or use it in a `with` block.

    Processes are kept while the model, the topology and the transport stay the same. Workloads,
    faults, patches and sizes may change freely.
    """

    def __init__(self, backend: str, torchrun: Torchrun | None = None) -> None:
        if backend not in ("cpu", "gpu"):
            raise InputError(f"real ranks run on cpu or gpu, not {backend!r}")
        self._backend = backend
        self._fleet = Fleet(backend == "gpu", torchrun)
        # A thread of its own leaves the caller's free for Ctrl-C, and for a notebook's event loop.
        self._loop = new_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="launcher", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self, deployment: Deployment, workload: Workload, options: RunOptions | None = None
    ) -> Run:
        """Observers are called on another thread."""
        options = options or RunOptions()
        kind = choose_transport(self._backend, options.transport)
        parts = load_parts(deployment.scenario)
        check_names(deployment)
        supervisors: list[Supervisor] = []

        async def run() -> Run:
            allocation = await self._fleet.allocation(deployment, kind)
            supervisors.append(Supervisor(self._fleet, allocation, self._backend, kind, options))
            return await supervisors[0].run(parts, workload)

        def wind_up() -> bool:
            """Whoever interrupts a hang wants to know where the ranks stood."""
            for supervisor in supervisors:
                supervisor.is_interrupted = True
            return any(supervisor.has_begun for supervisor in supervisors)

        try:
            return self._wait(run, wind_up)
        except KeyboardInterrupt:
            if supervisors and supervisors[0].has_begun:
                raise Interrupted(supervisors[0].conclude()) from None
            raise

    def call(
        self,
        deployment: Deployment,
        program: str,
        transport: str | None = None,
        argument: Any = None,
        timeout_s: float = 600,
    ) -> dict[str, Any]:
        """Run a coroutine on every rank in place of the engine, and give what each returns.

        `program` is `module:name` or `file.py:name`. It is called with the rank's `ports`, its
        `place` and every rank's address by node; then with `argument`, if that is not None. Both
        the argument and the result are plain data. It gets `resources` and `deployment` too, if it
        has parameters of those names.
        """
        kind = choose_transport(self._backend, transport)
        faultless = replace(deployment, scenario=replace(deployment.scenario, faults=()))

        async def call() -> dict[str, Any]:
            return await self._call(
                await self._fleet.allocation(faultless, kind), program, argument, timeout_s
            )

        return self._wait(call)

    def close(self) -> None:
        """Afterwards no process, port or file of the pool's is left."""
        if self._loop.is_closed():
            return

        async def close() -> None:
            self._fleet.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        try:
            asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        finally:
            self._fleet.forkserver.close()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _call(
        self, allocation: Allocation, program: str, argument: Any, timeout_s: float
    ) -> dict[str, Any]:
        controller = RunController(self._fleet, allocation, lambda crash: None)
        try:
            await controller.prepare(timeout_s, program, argument)
            for replica in allocation.incarnations:
                controller.start(replica, lambda rank, notification: None)
            returning = all_of(rank.expect(wire.Returned) for rank in controller.ranks)
            returned = await asyncio.wait_for(returning, timeout_s)
            names = [allocation.deployment.name(rank.node) for rank in controller.ranks]
            await controller.stop()
            return {name: each.value for name, each in zip(names, returned, strict=True)}
        finally:
            await controller.close()

    def _wait(
        self,
        work: Callable[[], Coroutine[Any, Any, T]],
        wind_up: Callable[[], bool] = lambda: False,
    ) -> T:
        """Work that fails or is interrupted leaves the ranks in no known state, so they go."""
        over = threading.Event()

        async def guarded(work: Awaitable[T]) -> T:
            try:
                return await work
            except BaseException:
                self._fleet.terminate_all()
                raise
            finally:
                over.set()

        future = asyncio.run_coroutine_threadsafe(guarded(work()), self._loop)
        try:
            try:
                while not over.wait(_LOOK_INTERVAL_S):
                    self._stop_runaway()
            except KeyboardInterrupt:
                over.wait(_WIND_UP_S if wind_up() else 0)  # until a second Ctrl-C
                raise
        except BaseException:
            future.cancel()
            over.wait(_WIND_UP_S)
            raise
        return future.result()

    def _stop_runaway(self) -> None:
        """The watchdog shares the router's thread, so only this one can see it spin."""
        answered, started_s = threading.Event(), time.process_time()
        self._loop.call_soon_threadsafe(answered.set)
        while not answered.wait(_LOOK_INTERVAL_S):
            task = asyncio.current_task(self._loop)
            is_spawned = task and not task.get_name().startswith("Task-")  # asyncio's default
            if is_spawned and time.process_time() - started_s > _RUNAWAY_CPU_S:
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Stopped))
                return
