"""The flags of SGLang's servers, and of Dynamo's workers around them."""

import re

from pdsim.core.keys import ROLES, Role
from pdsim.importers.launch.flags import (
    DTYPES,
    KV_CACHE_DTYPES,
    QUANTIZATIONS,
    Flags,
    unabbreviated,
)
from pdsim.importers.launch.launch import Launch
from pdsim.scenario.feature_keys import Lora

_ALIASES = {
    "--model": "--model-path",
    "--tp": "--tp-size",
    "--tensor-parallel-size": "--tp-size",
    "--pp": "--pp-size",
    "--pipeline-parallel-size": "--pp-size",
    "--dp": "--dp-size",
    "--data-parallel-size": "--dp-size",
    "--attention-data-parallel-size": "--attn-dp-size",
    "--ep": "--ep-size",
    "--expert-parallel-size": "--ep-size",
    "--disagg-config": "--config",
    "--disagg-config-key": "--config-key",
    "--mem-fraction": "--mem-fraction-static",
}
_KEYS = {
    "--tp-size": ".tp_size",
    "--pp-size": ".pp_size",
    "--ep-size": ".ep_size",
    "--ep-num-redundant-experts": ".ep_num_redundant_experts",
    "--max-total-tokens": ".max_total_tokens",
    "--max-running-requests": ".max_running_requests",
    "--mem-fraction-static": ".mem_fraction_static",
    "--disable-overlap-schedule": ".disable_overlap_schedule",
    "--enable-two-batch-overlap": ".enable_two_batch_overlap",
    "--enable-single-batch-overlap": ".enable_single_batch_overlap",
    "--enable-eplb": ".enable_eplb",
    "--max-mamba-cache-size": ".max_mamba_cache_size",
    "--page-size": "page_size",
    "--context-length": "context_length",
    "--chunked-prefill-size": "prefill.chunked_prefill_size",
    "--max-prefill-tokens": "prefill.max_prefill_tokens",
    "--disable-radix-cache": "prefill.disable_radix_cache",
    "--num-reserved-decode-tokens": "decode.num_reserved_decode_tokens",
    "--disaggregation-decode-enable-radix-cache": "decode.enable_radix_cache",
    "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "decode.clip_max_new_tokens",
    "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "timeouts.bootstrap_s",
    "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "timeouts.waiting_s",
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "timeouts.heartbeat_interval_s",
    "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE": "timeouts.heartbeat_max_failures",
}
# Each of these timers runs on one side alone, whatever the other is told.
_TIMER_SIDES = {"timeouts.bootstrap_s": "prefill"}
_CHOICES = {
    "--quantization": ("quantization", QUANTIZATIONS),
    "--kv-cache-dtype": ("kv_cache_dtype", KV_CACHE_DTYPES),
    "--dtype": ("dtype", DTYPES),
    # Of several, the last counts.
    "--disable-custom-all-reduce": (".all_reduce", {"true": "nccl"}),
    "--enable-torch-symm-mem": (".all_reduce", {"true": "torch-symm-mem"}),
    "--enable-symm-mem": (".all_reduce", {"true": "nccl-window"}),
    "--enable-deterministic-inference": (".all_reduce", {"true": "deterministic"}),
    "--elastic-ep-backend": (".all_reduce", {"mooncake": "mooncake"}),
}
_READ = {
    *_KEYS,
    *_CHOICES,
    *("--model-path", "--served-model-name", "--disaggregation-mode", "--nnodes", "--node-rank"),
    *("--dp-size", "--attn-dp-size", "--enable-dp-attention", "--moe-a2a-backend", "--port"),
    *("--config", "--speculative-num-draft-tokens", "--hicache-ratio"),
    *("--max-loras-per-batch", "--max-lora-rank"),
}
_ONE_DRAFT_LAYER = ("EAGLE", "EAGLE3", "NEXTN")
# Each expert then lives on one rank, whatever --ep-size says.
_ALL_TO_ALL = ("deepep", "mooncake", "nixl", "mori", "flashinfer", "pplx", "ascend_fuseep")
# Among the hundreds of logged arguments, those that are off unless asked for.
_LOGGED_FEATURE = re.compile(
    r"--(enable-(hierarchical-cache|lora|mixed-chunk|priority-scheduling|mscclpp|prefill-cp"
    r"|dynamic-chunking|prefill-delayer)|disable(-decode)?-cuda-graph"
    r"|disaggregation-decode-enable-.*|speculative-algorithm|(attn-cp|dcp|moe-dp)-size"
    r"|max-queued-requests|schedule-policy)"
)
# These are logged with their defaults even while the feature is off.
_SIZES_OF = {
    "--enable-hierarchical-cache": ("--hicache-ratio",),
    "--enable-lora": ("--max-loras-per-batch", "--max-lora-rank"),
}
_LOGGED_DEFAULTS = ("false", "none", "null", "fcfs")


def full_name(name: str) -> str:
    return unabbreviated(name, _READ, _ALIASES)


def role_of(settings: dict[str, str]) -> Role | None:
    return next((role for role in ROLES if settings.get("--disaggregation-mode") == role), None)


def as_given(logged: dict[str, str]) -> dict[str, str]:
    """A log has every argument, and some only after the server has adjusted them."""
    flags = {
        name: value
        for name, value in logged.items()
        if value not in _LOGGED_DEFAULTS
        and (name in _READ or (_LOGGED_FEATURE.fullmatch(name) and value != "1"))
    }
    for switch, sizes in _SIZES_OF.items():
        if switch not in flags:
            flags = {name: value for name, value in flags.items() if name not in sizes}
    groups = max(flags.get("--attn-dp-size", "1"), flags.get("--dp-size", "1"), key="1".__ne__)
    chunk = flags.get("--chunked-prefill-size", "")
    is_shared = "--enable-dp-attention" in flags or flags.get("--attn-dp-size", "1") != "1"
    if is_shared and re.fullmatch(r"\d{1,9} \d{1,9}", f"{chunk} {groups}"):
        flags["--chunked-prefill-size"] = str(int(chunk) * int(groups))
    return flags


def convert_server(launch: Launch, role: Role, is_colocated: bool) -> Flags:
    flags = Flags(launch, role)
    for flag, key in _KEYS.items():
        block = key.partition(".")[0]
        side = _TIMER_SIDES.get(key, "decode") if block == "timeouts" else block
        if side in ROLES and side != role and not is_colocated:
            flags.left.pop(flag, None)
        else:
            flags.copy(flag, key)
    for flag, (key, choices) in _CHOICES.items():
        flags.copy(flag, key, choices)
    if is_colocated:
        flags.copy("--enable-mixed-chunk", "prefill.enable_mixed_chunk")
    _data_parallelism(flags)
    if flags.left.get("--moe-a2a-backend") in _ALL_TO_ALL or "--enable-deepep-moe" in flags.left:
        flags.left.pop("--moe-a2a-backend", flags.left.pop("--enable-deepep-moe", None))
        flags.put(".ep_size", flags.keys.get(f"{role}.tp_size"), "--moe-a2a-backend")
    _features(flags, role == "prefill" or is_colocated)
    return flags


def _features(flags: Flags, prefills: bool) -> None:
    """Without a number of drafts, SGLang picks one by the model, so that stays unmodelled."""
    algorithm, drafts = "--speculative-algorithm", "--speculative-num-draft-tokens"
    if flags.left.get(algorithm, "").upper() in _ONE_DRAFT_LAYER and drafts in flags.left:
        del flags.left[algorithm]
        flags.copy(drafts, "speculative.num_draft_tokens")
    if prefills and flags.take("--enable-hierarchical-cache"):
        flags.put("prefill.enable_hierarchical_cache", True, "--enable-hierarchical-cache")
        flags.copy("--hicache-ratio", "prefill.hicache_ratio")
    if flags.take("--enable-lora") or "--lora-paths" in flags.left:
        flag = "--max-loras-per-batch"
        flags.put("lora.max_loras_per_batch", flags.count(flag) or Lora().max_loras_per_batch, flag)
        flags.copy("--max-lora-rank", "lora.max_lora_rank")


def _data_parallelism(flags: Flags) -> None:
    """SGLang 1.0 writes `--dp-size N --enable-dp-attention` as `--attn-dp-size N`."""
    groups, size = flags.count("--attn-dp-size") or 1, flags.count("--dp-size") or 1
    if flags.take("--enable-dp-attention") and groups == 1:
        groups, size = size, 1
    if groups > 1:
        flags.put(".enable_dp_attention", True, "--attn-dp-size")
        if size > 1:
            flags.problems.append("--dp-size was left out: SGLang refuses it with --attn-dp-size")
    flags.put(".dp_size", groups if groups > 1 else size, "--dp-size")
