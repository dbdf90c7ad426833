"""Imports an engine once, which takes seconds, and forks for executions, which does not."""

import ctypes
import gc
import os
import signal
import socket
import sys
import time
import traceback
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.result import RunOptions
from pdsim.judge.history import Stamped
from pdsim.scenario.resolve import resolve
from pdsim.workloads import open_workload
from pdsim_backends.engines import wire
from pdsim_backends.engines.adapter import Adapter, LoadedEngine, find_adapter
from pdsim_backends.engines.inside.isolation import isolate
from pdsim_backends.engines.inside.lines import LineWatch

_PR_SET_PDEATHSIG = 1


def serve(descriptor: int, name: str, tree: str | None, watched: dict[str, list[int]]) -> None:
    orders, connection = socket.socket(fileno=descriptor), Connection(os.dup(descriptor))
    adapter, is_isolated = find_adapter(name), isolate()
    gc.disable()  # an import makes much, and little garbage
    try:
        package_dir = _find_package(name, tree)
        lines = LineWatch(package_dir, watched)
        engine = adapter.load()
    except Exception as error:
        wire.send(connection, _failure(error))
        return
    gc.freeze()  # or each fork's first collection would copy every page
    gc.enable()
    wire.send(connection, wire.Loaded(engine.version, str(package_dir), is_isolated, [*lines.ran]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # which a rank that dies may send its parent
    while descriptors := socket.recv_fds(orders, 1, 1)[1]:
        if not os.fork():
            try:
                orders.close()
                connection.close()
                _serve_fork(Connection(descriptors[0]), adapter, engine, lines)
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _find_package(name: str, tree: str | None) -> Path:
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        raise InputError(f"it has no package named {name}; `pdsim setup {name}` makes one that has")
    folder = Path(spec.origin).parent
    if tree and folder.parent != Path(tree):
        raise InputError(f"it takes {name} from {folder} all the same")
    return folder


def _serve_fork(
    connection: Connection, adapter: Adapter, engine: LoadedEngine, lines: LineWatch
) -> None:
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    wire.send(connection, os.getpid())
    while True:
        order: wire.Execute = wire.receive(connection, wire.Execute)
        try:
            wire.send(connection, _execute(order, adapter, engine, lines))
        except Exception as error:
            wire.send(connection, _failure(error, f"{adapter.title} {engine.version}"))


def _execute(
    order: wire.Execute, adapter: Adapter, engine: LoadedEngine, lines: LineWatch
) -> wire.Executed:
    started_s, events = _cpu_seconds(), list[Stamped]()
    lines.start(events.__len__)
    life_cycle = adapter.profile(engine.version, order.transport).life_cycle(order.scenario)
    options = RunOptions(
        transport=order.transport,
        engine_logs=order.engine_logs,
        observers=(lambda at_ns, node, event: events.append((at_ns, node, event)),),
    )
    deployment = replace(resolve(order.scenario), life_cycle=life_cycle)
    run = engine.run(deployment, open_workload(order.scenario), options)
    return wire.Executed(run.result, run.requests, events, lines.ran, _cpu_seconds() - started_s)


def _cpu_seconds() -> float:
    """Over a real transport, the ranks are child processes."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _failure(error: Exception, engine: str = "") -> wire.Failed:
    if isinstance(error, InputError):
        return wire.Failed(str(error))
    traceback.print_exception(error, file=sys.stderr)
    cause = "".join(traceback.format_exception(error, limit=-6)).rstrip()
    return wire.Failed(f"{engine} does not work with pdsim's stand-ins:\n" * bool(engine) + cause)
