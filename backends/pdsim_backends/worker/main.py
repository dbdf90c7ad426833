"""A rank's life: join the launcher, then serve one run after another."""

import asyncio
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NoReturn, TypeVar

from pdsim.core.errors import InputError
from pdsim_backends import wire
from pdsim_backends.executors.factory import check_runnable
from pdsim_backends.node.host import new_loop
from pdsim_backends.node.records import HostPort, Snapshot
from pdsim_backends.node.stacks import thread_stack
from pdsim_backends.worker.rank_run import RankRun
from pdsim_backends.worker.resources import RankResources
from pdsim_backends.worker.uplink import Uplink, leave

C = TypeVar("C", bound=wire.Frame)

_SWITCH_INTERVAL_S = 2e-4  # the scheduler must not keep the thread that launches kernels waiting
_ANSWER_S = 1


def serve(launcher: HostPort, token: str, process: int, use_gpu: bool) -> NoReturn:
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    uplink = Uplink(launcher, token, process, use_gpu)
    try:
        _Worker(uplink).serve()
    except InputError as error:
        uplink.send(wire.Failed(str(error), bad_input=True))
    except Exception:
        uplink.send(wire.Failed(traceback.format_exc(), bad_input=False))
    threading.Event().wait()  # leaving now would make its peers fail too, and hide the cause
    leave(1)


class _Worker:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._loop = new_loop()
        self._commands: SimpleQueue[wire.Command] = SimpleQueue()
        self._run: RankRun | None = None
        self._thread = threading.get_ident()
        asyncio.set_event_loop(self._loop)
        uplink.listen(self._obey)

    def serve(self) -> None:
        resources = None
        while True:
            prepare = self._expect(wire.Prepare)
            if resources is None:
                check_runnable(
                    prepare.deployment, "cpu" if prepare.assignment.gpu is None else "cuda"
                )
                resources = RankResources(prepare.assignment, prepare.deployment, self._uplink.host)
            self._run = run = RankRun(self._loop, self._uplink, resources, prepare)
            self._uplink.send(wire.Prepared(run.peer_info))
            run.connect(self._expect(wire.Connect))
            self._uplink.send(wire.Ready())
            stopped = self._loop.run_until_complete(run.until_stopped())
            self._run = None
            del run  # its executor's buffers must be gone before the next run's are made
            self._uplink.send(stopped)

    def _expect(self, kind: type[C]) -> C:
        command = self._commands.get()
        assert isinstance(command, kind), f"expected {kind.__name__}, not {command}"
        return command

    def _obey(self, command: wire.Command) -> None:
        if isinstance(command, wire.Die):
            self._uplink.die()
        elif isinstance(command, wire.Inspect):
            self._uplink.send(wire.Inspected(self._snapshot()))
        elif isinstance(command, wire.Start | wire.Trigger | wire.Stop):
            if run := self._run:
                self._loop.call_soon_threadsafe(run.obey, command)
        else:
            self._commands.put(command)

    def _snapshot(self) -> Snapshot:
        answer: Future[Snapshot] = Future()
        if run := self._run:
            self._loop.call_soon_threadsafe(lambda: answer.set_result(run.snapshot()))
        try:
            return answer.result(_ANSWER_S)
        except TimeoutError:
            stack = thread_stack(sys._current_frames()[self._thread])
            return Snapshot(runaway=stack, cpu_ns=time.process_time_ns())
