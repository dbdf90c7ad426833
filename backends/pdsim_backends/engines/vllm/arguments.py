"""Turns one side of a deployment into vLLM's engine arguments."""

from typing import Any

from pdsim.core.keys import Role
from pdsim.scenario.deployment import Deployment

DEFAULT_LEASE_S = 30
_DEFAULT_SEQUENCES, _DEFAULT_BATCH_TOKENS = 256, 8192


def given_arguments(deployment: Deployment, role: Role) -> dict[str, Any]:
    """The scenario's own, whether they are written as flags or as fields."""
    given = deployment.scenario.side(role).engine_args or {}
    return {name.lstrip("-").replace("-", "_"): value for name, value in given.items()}


def engine_arguments(deployment: Deployment, role: Role) -> dict[str, Any]:
    scenario, given = deployment.scenario, given_arguments(deployment, role)
    side, block_size = scenario.side(role), given.get("block_size", scenario.page_size)
    blocks = deployment.capacities[role].pages * scenario.page_size // block_size
    longest = min(blocks * block_size, deployment.model.context_length)
    chunk = scenario.prefill.chunked_prefill_size if role == "prefill" else _DEFAULT_BATCH_TOKENS
    batch_tokens = given.get("max_num_batched_tokens", chunk if chunk > 0 else longest)
    transfer: dict[str, Any] = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
        "kv_buffer_device": "cpu",
    }
    if scenario.transfer.pulls:
        transfer["kv_load_failure_policy"] = scenario.transfer.kv_load_failure_policy
        lease = {"kv_lease_duration": round(scenario.transfer.lease_s)}
        transfer["kv_connector_extra_config"] = lease
    derived = {
        "tensor_parallel_size": side.tp_size,
        "distributed_executor_backend": "uni" if side.tp_size == 1 else "mp",
        "block_size": block_size,
        "num_gpu_blocks_override": blocks + 1,  # vLLM keeps one for itself
        "max_model_len": longest,
        "max_num_batched_tokens": batch_tokens,
        "max_num_seqs": min(side.max_running_requests or _DEFAULT_SEQUENCES, batch_tokens),
        "enable_chunked_prefill": chunk > 0,
        "async_scheduling": not side.disable_overlap_schedule,
        "enable_prefix_caching": role == "decode" or not scenario.prefill.disable_radix_cache,
    }
    return derived | given | {"kv_transfer_config": transfer | given.get("kv_transfer_config", {})}


def lease_s(deployment: Deployment) -> int:
    transfer = engine_arguments(deployment, "prefill")["kv_transfer_config"]
    extra = transfer.get("kv_connector_extra_config") or {}
    return int(extra.get("kv_lease_duration", DEFAULT_LEASE_S))
