"""Chooses and builds a rank's executor."""

import gc
from importlib.util import find_spec

import torch

from pdsim.core.errors import InputError
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim_backends.executors.llama.config import LlamaConfig
from pdsim_backends.executors.llama.forward import LlamaForward
from pdsim_backends.executors.pool import KVPool
from pdsim_backends.executors.stream import (
    AllReduce,
    Forward,
    Gate,
    GpuLock,
    StreamExecutor,
    SymmetricPool,
)
from pdsim_backends.executors.toy import ToyForward


def check_runnable(deployment: Deployment, device_type: str) -> None:
    """Raise InputError, before any process starts, for a model that cannot really run."""
    model, scenario = deployment.model, deployment.scenario
    if model.is_toy:
        return
    if not model.is_like_llama:
        raise InputError(
            f"{model.name} has other layers than plain attention and a gated MLP, and the real "
            "executor runs dense Llama-like models only; use `model: toy`, or `--backend sim`"
        )
    if scenario.colocated:
        raise InputError(
            f"colocated: the real {model.name} serves one phase on a rank; use a toy model, or "
            "--backend sim"
        )
    if scenario.speculative or scenario.lora:
        raise InputError(
            f"{'speculative' if scenario.speculative else 'lora'}: the real {model.name} has no "
            "draft model or adapters here; use `model: toy`, or `--backend sim`"
        )
    if min(model.weight_element_bytes, model.kv_element_bytes) <= 1:
        raise InputError(
            "the real executor has no FP8 or FP4 kernels; use bf16, or `--backend sim`"
        )
    if scenario.timing:
        raise InputError(
            f"a real {model.name} takes the time it takes; remove `timing`, or use `model: toy`"
        )
    LlamaConfig.of(model)
    if device_type == "cuda" and not find_spec("triton"):
        raise InputError("the GPU kernels need Triton: pip install triton")


def open_executor(
    deployment: Deployment,
    place: Place,
    pool: KVPool,
    all_reduce: AllReduce,
    *,
    capturable: bool = False,
    turns: GpuLock | None = None,
    gate: Gate | None = None,
    symmetric_pool: SymmetricPool | None = None,
    nccl_lock: GpuLock | None = None,
) -> StreamExecutor:
    """Collective over the TP group: it loads weights, and warms up on the pool's device.

    `capturable` says that `all_reduce` may be recorded in a CUDA graph. Pass `turns` to ranks that
    share a card, unless some TP group has two members on it. `nccl_lock` is held while an
    all-reduce may be on the device.
    """
    forward: Forward
    if deployment.model.is_toy:
        locked = _under(nccl_lock, all_reduce) if nccl_lock else all_reduce
        forward = ToyForward(deployment, place, pool, locked)
    else:
        forward = LlamaForward(deployment, place, pool, all_reduce, capturable, symmetric_pool)
        turns = turns or nccl_lock  # for the whole pass, since a graph cannot stop to take it
    executor = StreamExecutor(forward, pool, turns, gate, deployment.step_tokens)
    if pool.device.type == "cuda":
        # The last run's graphs, and what loading left cached, are memory that a neighbour needs.
        gc.collect()
        torch.cuda.empty_cache()
        all_reduce(torch.zeros(1))  # on the host: a kernel would not wait for a rank still loading
        executor.warm_up(offloads=place.role == "decode")
    return executor


def _under(lock: GpuLock, all_reduce: AllReduce) -> AllReduce:
    def locked(tensor: torch.Tensor) -> torch.Tensor:
        lock.acquire()
        try:
            total = all_reduce(tensor)
            if total.is_cuda:
                torch.cuda.current_stream(total.device).synchronize()
            return total
        finally:
            lock.release()

    return locked
