"""Finds a backend by name and imports it late, so that a laptop install needs no torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from pdsim.backends import engines
from pdsim.core.errors import InputError
from pdsim.core.request import Workload
from pdsim.core.result import Result, Run, RunOptions
from pdsim.scenario.deployment import Deployment

if TYPE_CHECKING:
    from pdsim.scenario.protocol import ProtocolScenario

ProtocolBackend = Callable[["ProtocolScenario"], Result]
Backend = Callable[[Deployment, Workload, RunOptions], Run]

_ENTRY_POINTS = {
    "sim": "pdsim.sim.run:run",
    "cpu": "pdsim_backends.run:run_cpu",
    "gpu": "pdsim_backends.run:run_gpu",
}


_PROTOCOL_ENTRY_POINTS = {
    "sim": "pdsim.sim.protocol:run_in_simulator",
    "gpu": "pdsim_backends.protocols:run_on_gpu",
}


def find_protocol_backend(name: str, transport: str | None) -> ProtocolBackend:
    if name not in _PROTOCOL_ENTRY_POINTS:
        raise InputError(f"a flag protocol has no backend {name!r}; use sim or gpu")
    if transport is not None:
        raise InputError("a flag protocol moves no KV; leave out --transport")
    module, function = _PROTOCOL_ENTRY_POINTS[name].split(":")
    backend: ProtocolBackend = getattr(import_module(module), function)
    return backend


def refuse_stray_python(backend: str, sglang_python: str | None) -> None:
    engines.refuse_stray_options(backend, RunOptions(sglang_python=sglang_python))


def find_backend(name: str) -> Backend:
    if name in engines.ENGINES:
        return partial(engines.run, name)
    if name not in _ENTRY_POINTS:
        known = ", ".join([*_ENTRY_POINTS, *engines.ENGINES])
        raise InputError(f"there is no backend {name!r}; use one of {known}")
    module, function = _ENTRY_POINTS[name].split(":")
    backend: Backend = getattr(import_module(module), function)
    return backend


@contextmanager
def open_backend(name: str) -> Iterator[Backend]:
    """For many runs: real ranks stay alive from one to the next."""
    if name in ("cpu", "gpu"):
        with import_module("pdsim_backends.run").open_ranks(name) as pool:
            yield pool.run
    else:
        yield find_backend(name)
