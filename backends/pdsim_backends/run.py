"""`pdsim run --backend cpu` and `--backend gpu`: ranks are started for one run, then ended."""

from pdsim.result import Run, RunOptions
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.request import Workload
from pdsim_backends.requirements import choose_transport, require_libraries


def run_cpu(deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
    return _run("cpu", deployment, workload, options)


def run_gpu(deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
    return _run("gpu", deployment, workload, options)


def _run(backend: str, deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
    require_libraries(backend)
    choose_transport(backend, options.transport)
    from pdsim_backends.launch.torchrun import Torchrun
    from pdsim_backends.pool import Interrupted, RankPool

    torchrun = Torchrun.detect()
    if torchrun and torchrun.rank > 0:
        torchrun.serve(use_gpu=backend == "gpu")
    with RankPool(backend, torchrun) as pool:
        try:
            return pool.run(deployment, workload, options)
        except Interrupted as interrupted:
            return interrupted.run
