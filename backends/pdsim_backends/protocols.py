"""`pdsim run --backend gpu` for a flag protocol."""

from pdsim.protocols.results import ProtocolResult
from pdsim.scenario.allreduce import AllReduceScenario
from pdsim.scenario.protocol_keys import ProtocolScenario
from pdsim_backends.flashinfer.run import run_kernels_on_gpu
from pdsim_backends.lamport import replay


def run_on_gpu(scenario: ProtocolScenario) -> ProtocolResult:
    if isinstance(scenario, AllReduceScenario) and scenario.kernels:
        return run_kernels_on_gpu(scenario)
    return replay.run_on_gpu(scenario)
