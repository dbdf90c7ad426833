"""Finds a backend by name and imports it late, so that a laptop install needs no torch."""

from collections.abc import Callable
from importlib import import_module

from pdsim.errors import InputError
from pdsim.result import Run, RunOptions
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.request import Workload

Backend = Callable[[Deployment, Workload, RunOptions], Run]

_ENTRY_POINTS = {
    "sim": "pdsim.sim.run:run",
    "cpu": "pdsim_backends.run:run_cpu",
    "gpu": "pdsim_backends.run:run_gpu",
    "sglang": "pdsim_backends.sglang.run:run",
}


def find_backend(name: str) -> Backend:
    if name not in _ENTRY_POINTS:
        raise InputError(f"there is no backend {name!r}; use one of {', '.join(_ENTRY_POINTS)}")
    module, function = _ENTRY_POINTS[name].split(":")
    backend: Backend = getattr(import_module(module), function)
    return backend
