"""The flags of vLLM's servers, and of Dynamo's workers around them."""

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

_ALIASES = {
    "--model": "--model-path",
    "--model-tag": "--model-path",
    "-tp": "--tensor-parallel-size",
    "--tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "--no-enable-prefix-caching": "--disable-prefix-caching",
    "--no-enable-chunked-prefill": "--disable-chunked-prefill",
}
_KEYS = {
    "--pipeline-parallel-size": ".pp_size",
    "--gpu-memory-utilization": ".mem_fraction_static",
    "--enable-eplb": ".enable_eplb",
    "--enable-dbo": ".enable_two_batch_overlap",
}
_CHOICES = {
    "--quantization": ("quantization", QUANTIZATIONS),
    "--kv-cache-dtype": ("kv_cache_dtype", KV_CACHE_DTYPES),
    "--dtype": ("dtype", DTYPES),
    "--disable-custom-all-reduce": (".all_reduce", {"true": "nccl"}),
}
# No key stands for these, but a real engine takes them under the same names.
_ENGINE_ARGS = (
    "--long-prefill-token-threshold",
    "--max-num-partial-prefills",
    "--max-long-partial-prefills",
    "--scheduling-policy",
    "--async-scheduling-depth",
)
_READ = {
    *_KEYS,
    *_CHOICES,
    *_ENGINE_ARGS,
    *("--block-size", "--max-model-len", "--max-num-seqs", "--max-num-batched-tokens"),
    *("--num-gpu-blocks-override", "--kv-transfer-config", "--served-model-name"),
    *("--async-scheduling", "--no-async-scheduling", "--enable-expert-parallel"),
    *("--enable-prefix-caching", "--enable-chunked-prefill", "--speculative-config"),
    *("--enable-lora", "--max-loras", "--max-lora-rank"),
}
_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_KV_ROLES: dict[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode"}
_DEFAULT_BLOCK_SIZE = 64  # of vLLM 0.35


def full_name(name: str) -> str:
    return unabbreviated(name, _READ, _ALIASES)


def role_of(settings: dict[str, str]) -> Role | None:
    for role in ROLES:
        if settings.get("--disaggregation-mode") == role or f"--is-{role}-worker" in settings:
            return role
    # The first is the outer one, where connectors are nested.
    stated = re.search(r"kv_(producer|consumer|both)", transfer_config(settings))
    return _KV_ROLES.get(stated[0]) if stated else None


def transfer_config(settings: dict[str, str]) -> str:
    """As one JSON text or as dotted flags; it may hold unknown values, so it is only searched."""
    return " ".join(text for name, text in settings.items() if name.startswith("--kv-transfer"))


def convert_server(launch: Launch, role: Role, is_colocated: bool, has_experts: bool) -> Flags:
    flags = Flags(launch, role, _SUFFIXES)
    flags.keys["engine"] = "vllm"
    for flag, key in _KEYS.items():
        flags.copy(flag, key)
    for flag, (key, choices) in _CHOICES.items():
        flags.copy(flag, key, choices)
    if flags.left.get("--max-model-len") in ("auto", "-1"):
        del flags.left["--max-model-len"]
    flags.copy("--max-model-len", "context_length")
    page_size = flags.count("--block-size") or _DEFAULT_BLOCK_SIZE
    flags.put("page_size", page_size, "--block-size")
    if blocks := flags.count("--num-gpu-blocks-override"):
        flags.put(".max_total_tokens", blocks * page_size, "--num-gpu-blocks-override")
    if _is_off(flags, "--async-scheduling", "--no-async-scheduling"):
        flags.put(".disable_overlap_schedule", True, "--no-async-scheduling")
    # vLLM's limits are for each data-parallel rank, and a scenario's for them all.
    groups = _parallelism(flags, has_experts)
    if running := flags.count("--max-num-seqs"):
        flags.put(".max_running_requests", running * groups, "--max-num-seqs")
    tokens = flags.count("--max-num-batched-tokens")
    is_uncached = _is_off(flags, "--enable-prefix-caching", "--disable-prefix-caching")
    is_unchunked = _is_off(flags, "--enable-chunked-prefill", "--disable-chunked-prefill")
    if role == "prefill" or is_colocated:
        chunk = tokens and max(1, tokens // page_size) * page_size * groups
        flag = "--max-num-batched-tokens"
        flags.put("prefill.chunked_prefill_size", -1 if is_unchunked else chunk, flag)
        flags.put("prefill.max_prefill_tokens", tokens, flag)
        flags.keys["prefill.disable_radix_cache"] = is_uncached
    _features(flags, is_colocated)
    values = {flag[2:].replace("-", "_"): flags.take(flag) for flag in _ENGINE_ARGS}
    if values := {name: value for name, value in values.items() if value is not None}:
        flags.keys[f"{role}.engine_args"] = values
        flags.left |= {"--" + name.replace("_", "-"): "" for name in values}
    return flags


def _features(flags: Flags, is_colocated: bool) -> None:
    transfer, flag = transfer_config(flags.left), "--kv-transfer-config"
    if not is_colocated and re.search(r"\bNixl(Pull)?Connector", transfer):
        flags.put("transfer.mode", "pull", flag)
        if re.search(r"\brecompute\b", transfer):
            flags.put("transfer.kv_load_failure_policy", "recompute", flag)
        if lease := re.search(r"kv_lease_duration\W+(\d{1,9})\b", transfer):
            flags.put("transfer.lease_s", int(lease[1]), flag)
    elif transfer and not is_colocated and not re.search("(Mooncake|NixlPush)Connector", transfer):
        flags.problems.append(
            "its KV connector is not one that pdsim knows, so prefill is taken to push; set "
            "transfer.mode=pull if decode reads"
        )
    speculation, flag = flags.left.get("--speculative-config", ""), "--speculative-config"
    drafts = re.search(r"num_speculative_tokens\W+(\d{1,9})\b", speculation)
    if drafts and re.search(r"method\W+\w*(mtp|eagle)", speculation):
        del flags.left[flag]
        # vLLM's count leaves out the token that the drafts follow.
        flags.put("speculative.num_draft_tokens", int(drafts[1]) + 1, flag)
    if flags.take("--enable-lora"):
        # In vLLM the base model takes no slot.
        flags.put("lora.max_loras_per_batch", (flags.count("--max-loras") or 1) + 1, "--max-loras")
        flags.copy("--max-lora-rank", "lora.max_lora_rank")


def _parallelism(flags: Flags, has_experts: bool) -> int:
    """Gives the number of attention groups.

    The data-parallel ranks of a dense model work apart. With experts they step together, as one
    group of TP x DP GPUs, which is what a scenario calls DP attention.
    """
    tp_size = flags.count("--tensor-parallel-size") or 1
    dp_size = flags.count("--data-parallel-size") or 1
    spreads_experts = bool(flags.take("--enable-expert-parallel"))
    groups = dp_size if has_experts or spreads_experts else 1
    flags.put(".tp_size", tp_size * groups, "--tensor-parallel-size")
    flags.put(".dp_size", dp_size, "--data-parallel-size")
    flags.put(".enable_dp_attention", groups > 1, "--data-parallel-size")
    if spreads_experts:
        flags.put(".ep_size", tp_size * groups, "--enable-expert-parallel")
    return groups


def _is_off(flags: Flags, on: str, off: str) -> bool:
    values = flags.take(on), flags.take(off)
    return values[0] is False or values[1] is True
