"""What the tests of real processes share."""

import atexit
import shutil
from functools import cache

import pytest
from pdsim_backends.transports.catalog import TRANSPORTS

from pdsim.backends import find_backend
from pdsim.core.result import RunOptions
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.workloads import open_workload

ON_CPU = [pytest.mark.real]
ON_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU"),
]

# Nothing here skips for want of a library: where real processes are tested, each must be there.
CPU_TRANSPORTS = ("mooncake", "gloo", "nixl")
GPU_TRANSPORTS = ("mooncake", "mooncake-intra", "nccl", "symm-mem", "gloo", "nixl")

# Starting a process on a GPU is slow, so `make gpu-test` groups tests by these names in their ids.
DP_ATTENTION = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
TOPOLOGIES = {
    "tp1to1": {"prefill": {}, "decode": {}},
    "tp2to2": {"prefill": {"tp_size": 2}, "decode": {"tp_size": 2}},
    "tp2to1": {"prefill": {"tp_size": 2}, "decode": {}},
    "tp1to2": {"prefill": {}, "decode": {"tp_size": 2}},
    "pp2x2to1": {"prefill": {"tp_size": 2, "pp_size": 2}, "decode": {}},
    "dp2to2": {"prefill": DP_ATTENTION, "decode": DP_ATTENTION},
}


def world(backend, transport=None):
    marks = {"sim": [], "cpu": ON_CPU, "gpu": ON_GPU}[backend]
    name = f"{backend}_{transport}_".replace("-", "") if transport else backend
    return pytest.param((backend, transport), marks=marks, id=name)


REAL_WORLDS = [
    *(world("cpu", transport) for transport in CPU_TRANSPORTS),
    *(world("gpu", transport) for transport in GPU_TRANSPORTS),
]
READING_WORLDS = [each for each in REAL_WORLDS if TRANSPORTS[each.values[0][1]].reads]


@cache
def pool(backend):
    """One for the whole session, because importing torch is most of what a run costs."""
    from pdsim_backends.warm_ranks import WarmRanks

    ranks = WarmRanks(backend)
    atexit.register(ranks.close)
    return ranks


def deployment_of(*overrides, **keys):
    return resolve(load_scenario({"model": "toy"} | keys, overrides))


def small_llama(prefill=(), decode=(), **keys):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 4096}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 2}
    side = {"max_running_requests": 2, "max_total_tokens": 2048}
    model = {"base": "llama-3.1-8b"} | sizes | heads
    return deployment_of(
        model=model, prefill=side | dict(prefill), decode=side | dict(decode), **keys
    )


def run_real(world, deployment, **options):
    backend, transport = world
    options = RunOptions(transport=transport, **{"timeout_s": 180} | options)
    return pool(backend).run(deployment, open_workload(deployment.scenario), options)


def run_simulated(deployment):
    return find_backend("sim")(deployment, open_workload(deployment.scenario), RunOptions())
