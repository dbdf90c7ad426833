"""The entry points of `--backend cpu` and `--backend gpu`. They import without torch or ZeroMQ."""

from typing import TYPE_CHECKING

from pdsim.core.request import Workload
from pdsim.core.result import Run, RunOptions
from pdsim.scenario.deployment import Deployment
from pdsim_backends.launch.torchrun import Torchrun
from pdsim_backends.requirements import choose_transport, require_libraries

if TYPE_CHECKING:
    from pdsim_backends.warm_ranks import WarmRanks


def run_cpu(deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
    return _run_once("cpu", deployment, workload, options)


def run_gpu(deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
    return _run_once("gpu", deployment, workload, options)


def open_ranks(backend: str, torchrun: Torchrun | None = None) -> "WarmRanks":
    require_libraries(backend)
    from pdsim_backends.warm_ranks import WarmRanks

    return WarmRanks(backend, torchrun)


def _run_once(backend: str, deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
    require_libraries(backend)
    choose_transport(backend, options.transport)
    torchrun = Torchrun.detect()
    if torchrun and torchrun.rank > 0:
        torchrun.serve(use_gpu=backend == "gpu")
    from pdsim_backends.warm_ranks import Interrupted

    with open_ranks(backend, torchrun) as pool:
        try:
            return pool.run(deployment, workload, options)
        except Interrupted as interrupted:
            return interrupted.run
