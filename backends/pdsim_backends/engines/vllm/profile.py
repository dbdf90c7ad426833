"""What vLLM can be given on a CPU, and what a search varies on it."""

from collections.abc import Collection, Iterator, Mapping
from random import Random
from typing import Any

from pdsim.core.keys import ROLES, Role
from pdsim.core.life_cycle import LifeCycle
from pdsim.core.problems import suggestion
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.engine_profile import EngineProfile, KeyValues
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim_backends.engines.vllm.arguments import engine_arguments, given_arguments, lease_s
from pdsim_backends.engines.vllm.life_cycle import LIFE_CYCLE

# The router does not pass an abort on to prefill.
LEAVES_PREFILL = "router_leaves_prefill"
# Other traffic takes each uncached block as soon as it is free.
OVERWRITES_BLOCKS = "overwrites_freed_blocks"
# A flush of the prefix cache preempts the running requests first.
FLUSH_PREEMPTS = "flush_preempts"
# Launching a pass keeps a worker busy until it ends, so its scheduler may get a step ahead.
SLOW_LAUNCHES = "slow_launches"
_STAND_INS = (LEAVES_PREFILL, OVERWRITES_BLOCKS, FLUSH_PREEMPTS, SLOW_LAUNCHES)

_MAX_RANKS = 16
_MAX_POOL_BLOCKS = 1 << 18
_FIXED_ARGUMENTS = {
    "model": "the scenario's `model` names it",
    "worker_cls": "the toy model's worker runs",
    "tensor_parallel_size": "use tp_size",
    "pipeline_parallel_size": "the toy worker has no pipeline stages",
    "data_parallel_size": "use replicas",
    "speculative_config": "the toy worker drafts no tokens",
    "enable_lora": "the toy worker loads no adapters",
}
_SIZES = ("block_size", "max_num_batched_tokens", "max_model_len", "max_num_seqs")
# Faults last a little longer than these shares of the lease: its margin and a heartbeat's
# interval, what one heartbeat renews, and all of it twice.
_LEASE_SHARES = (0.5, 2 / 3, 5 / 6, 2)


class VllmProfile(EngineProfile):
    title = "vLLM"
    fault_kinds = (
        "abort",
        "delay_leg",
        "lose_leg",
        "refuse_leg",
        "delay_message",
        "lose_message",
        "delay_write",
        "fail_write",
        "fail_lookup",
        "pause",
        "partition",
        "crash",
        "flush_cache",
    )

    def life_cycle(self, scenario: Scenario) -> LifeCycle:
        return LIFE_CYCLE

    def obstacles(self, deployment: Deployment) -> list[str]:
        found = [*_of_scenario(deployment)]
        for role in ROLES:
            found += (f"{role}.{each}" for each in _of_side(deployment, role))
        for index, fault in enumerate(deployment.scenario.faults):
            if reason := self._of_fault(fault):
                found.append(f"faults[{index}]: {reason}")
        return found

    def modes(self, base: Scenario) -> Mapping[str, tuple[Any, ...]]:
        modes: dict[str, tuple[Any, ...]] = {
            "page_size": (4, 4, 4, 2, 1, 16),
            "link.socket_buffer_messages": (1000,),
            # A few slow steps stand for a long answer, behind which others outlive their leases.
            "timing.decode_ms": (20, 20, 20, 90, 3000),
            "prefill.disable_radix_cache": (False, True),
            "decode.engine_args.enable_prefix_caching": (None, False),
            "decode.engine_args.max_num_batched_tokens": (None, None, None, 4),
            "decode.engine_args.kv_transfer_config.kv_load_failure_policy": (None, "recompute"),
            f"stand_ins.{LEAVES_PREFILL}": (None, None, None, True),
            f"stand_ins.{OVERWRITES_BLOCKS}": (None, True),
            f"stand_ins.{FLUSH_PREEMPTS}": (None, True),
            f"stand_ins.{SLOW_LAUNCHES}": (None, True),
        }
        if base.transfer.pulls:
            modes["transfer.lease_s"] = (base.transfer.lease_s,)
        for role in ROLES:
            arguments = f"{role}.engine_args"
            modes[f"{role}.disable_overlap_schedule"] = (False, False, True)
            modes[f"{arguments}.kv_transfer_config.kv_role"] = (None, None, "kv_both")
            modes[f"{arguments}.scheduling_policy"] = (None,) * 5 + ("priority",)
            modes[f"{arguments}.scheduler_reserve_full_isl"] = (None, None, None, False)
            modes[f"{arguments}.long_prefill_token_threshold"] = (None,) * 5 + (2,)
            if base.side(role).tp_size == 1:
                modes[f"{arguments}.distributed_executor_backend"] = (None, "mp")
        return modes

    def features(self, base: Scenario) -> Mapping[str, KeyValues]:
        return {
            "TP 2 on prefill": {"prefill.tp_size": 2},
            "TP 2 on decode": {"decode.tp_size": 2},
            "TP 2 on both sides": {"prefill.tp_size": 2, "decode.tp_size": 2},
            "two replicas on each side": {"prefill.replicas": 2, "decode.replicas": 2},
            "larger blocks on decode": {"decode.engine_args.block_size": 8},
            "three steps in flight": {
                f"{role}.engine_args.async_scheduling_depth": 3 for role in ROLES
            },
            "limits on loads": {
                "decode.engine_args.max_num_inflight_kv_loads": 1,
                "decode.engine_args.max_async_kv_loads_per_step": 1,
            },
            "a watermark": {f"{role}.engine_args.watermark": 0.2 for role in ROLES},
            "cache-aware admission": {"prefill.engine_args.cache_aware_admission_window": 4},
        }

    def fit(self, plan: Scenario, pinned: Collection[str], random: Random) -> KeyValues:
        """vLLM reads none of the timeouts. They tell the search how long to make its faults."""
        lease = lease_s(resolve(plan))
        timeouts = {
            "timeouts.bootstrap_s": round(lease * random.choice(_LEASE_SHARES), 1),
            "timeouts.waiting_s": lease,
            "timeouts.heartbeat_interval_s": 1.5,  # four of which outlast a handshake
        }
        return {key: value for key, value in timeouts.items() if key not in pinned}

    def _of_fault(self, fault: faults.Fault) -> str | None:
        kind, message = fault.__struct_config__.tag, getattr(fault, "message", None)
        if kind not in self.fault_kinds:
            return f"vLLM cannot be given {kind}; use one of {', '.join(self.fault_kinds)}"
        if message is not None and message not in LIFE_CYCLE.messages:
            return f"vLLM sends no {message} message; use one of {', '.join(LIFE_CYCLE.messages)}"
        if isinstance(fault, faults.WriteFault) and fault.part != "kv":
            return "vLLM moves no metadata"
        if fault.when and fault.when.point not in LIFE_CYCLE.points:
            return f"vLLM has no such point; {suggestion(fault.when.point, LIFE_CYCLE.points)}"
        return None


def _of_scenario(deployment: Deployment) -> Iterator[str]:
    scenario = deployment.scenario
    if not deployment.model.is_toy or deployment.model.is_mla:
        yield "model: the forward pass is the toy's; use toy, toy-mha or toy-gqa"
    if scenario.colocated:
        yield "colocated: only a prefill and a decode engine run"
    if scenario.patches or scenario.scheduler != "reference":
        yield "patches and scheduler: they change pdsim's own scheduler; use --engine-path"
    if scenario.transfer.pulls and (scenario.transfer.lease_s < 6 or scenario.transfer.lease_s % 1):
        yield "transfer.lease_s: vLLM times heartbeats in whole sixths; use 6 or more whole seconds"
    if len(deployment.places) > _MAX_RANKS:
        yield f"tp_size and replicas: use at most {_MAX_RANKS} ranks in all"
    for name in scenario.stand_ins or ():
        if name not in _STAND_INS:
            yield f"stand_ins.{name}: vLLM's have no such setting; {suggestion(name, _STAND_INS)}"
    for index, request in enumerate(scenario.workload.script or ()):
        if request.reject_first_token:
            yield f"workload.script[{index}].reject_first_token: no grammar backend runs"


def _of_side(deployment: Deployment, role: Role) -> Iterator[str]:
    layout, given = deployment.layouts[role], given_arguments(deployment, role)
    if layout.pp_size > 1:
        yield "pp_size: the toy worker has no pipeline stages; use 1"
    if layout.dp_size > 1:
        yield "enable_dp_attention: vLLM's DP coordinator does not run"
    for name in given.keys() & _FIXED_ARGUMENTS:
        yield f"engine_args.{name}: {_FIXED_ARGUMENTS[name]}"
    sizes = {name: given.get(name, 1) for name in _SIZES}
    if wrong := [name for name, size in sizes.items() if type(size) is not int or size < 1]:
        yield f"engine_args.{wrong[0]}: expected a whole number, 1 or more"
        return
    if not isinstance(given.get("kv_transfer_config", {}), dict):
        yield "engine_args.kv_transfer_config: expected a mapping, as in {kv_role: kv_both}"
        return
    arguments = engine_arguments(deployment, role)
    if arguments["kv_transfer_config"]["kv_connector"] != "NixlConnector":
        yield "engine_args.kv_transfer_config: only the NixlConnector runs"
    if arguments["distributed_executor_backend"] not in ("mp", "uni")[: 1 + (layout.tp_size == 1)]:
        yield "engine_args.distributed_executor_backend: use mp, or at tp_size 1 uni"
    if arguments["num_gpu_blocks_override"] > _MAX_POOL_BLOCKS + 1:
        yield f"max_total_tokens: use at most {_MAX_POOL_BLOCKS} pages"
    threshold = arguments.get("long_prefill_token_threshold", 0)
    if isinstance(threshold, int) and arguments["max_model_len"] < max(2, threshold):
        yield "max_total_tokens: vLLM needs 2 tokens, and its long_prefill_token_threshold"
