"""The scheduler's features as `--set` arguments, and a load that puts each of them to work."""

import pdsim

FEATURES = {
    "speculation": ["speculative={num_draft_tokens: 3}"],
    "window": ["model=toy-swa"],
    "state": ["model=toy-hybrid"],
    "decode_cache": ["decode.enable_radix_cache=true"],
    "host_tier": ["prefill.enable_hierarchical_cache=true", "prefill.hicache_ratio=4"],
    "lora": ["lora={adapters: 3, max_loras_per_batch: 2, pinned: 1}"],
    "priority": ["priority={}"],
}
FEATURES["all"] = [*(key for keys in FEATURES.values() for key in keys), "model=toy-swa-hybrid"]
FEATURES["all_pulled"] = [*FEATURES["all"], "transfer.mode=pull"]
COLOCATED = ["colocated=true", "prefill.enable_mixed_chunk=true"]
FEATURES["mixed"] = COLOCATED
FEATURES["all_mixed"] = [*FEATURES["all"], "decode.enable_radix_cache=false", *COLOCATED]


def busy(feature, *overrides):
    """Three prefixes take turns in a pool that holds two, and decode has to retract."""
    keys = {
        "model": "toy",
        "page_size": 4,
        "timing": {"prefill_ms": 1, "decode_ms": 2},
        "prefill": {"chunked_prefill_size": 16, "max_total_tokens": 48},
        "decode": {"max_total_tokens": 96, "num_reserved_decode_tokens": 0},
        "workload": {
            "requests": 12,
            "rate_per_s": 200,
            "prefixes": 3,
            "prefix_tokens": 16,
            "input_tokens": 19,
            "output_tokens": 30,
        },
    }
    keys["decode"]["clip_max_new_tokens"] = 1
    if "colocated=true" in FEATURES[feature]:
        del keys["prefill"]["max_total_tokens"]
    return pdsim.load(keys, [*FEATURES[feature], *overrides])
