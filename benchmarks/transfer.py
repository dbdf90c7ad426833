"""A 4,096-token KV transfer against one contiguous buffer of the same size, on each transport.

    python benchmarks/transfer.py [cpu|gpu] [TRANSPORT ...]

The KV has the shape of Llama-3.1-8B's: 512 MiB, in 64 stretches. The target is for an H100: 70% of
the buffer's rate. The same tokens in 16-token pages, scattered at both ends, are timed as well.
"""

import random
import statistics
import sys
import time

from pdsim_backends.warm_ranks import WarmRanks

from pdsim.core.messages import HeadSlice
from pdsim.core.ports import KVWrite
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve

TOKENS, PAGE_SIZE, POOL_TOKENS = 4096, 16, 6144
SIZE_BYTES = TOKENS * 32 * 2 * 8 * 128 * 2
TARGET = 0.7
LEAST_ROUNDS, MOST_ROUNDS, ENOUGH_S = 5, 50, 2
TRANSPORTS = {
    "cpu": ["mooncake", "gloo"],
    "gpu": ["mooncake", "mooncake-intra", "nccl", "symm-mem"],
}
# Only the KV's shape matters here, so no weights are made.
MODEL = {
    "base": "toy",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


async def measure(ports, place, addresses):
    """Seconds for each write, from the call to the port until it has landed. Kinds take turns."""
    if place.role == "decode":
        return None
    to, transport, rng = addresses[2], ports.transport, random.Random(0)
    pages, heads = TOKENS // PAGE_SIZE, HeadSlice(0, 0, 8)

    def scattered():
        return tuple((page, 1) for page in rng.sample(range(POOL_TOKENS // PAGE_SIZE), pages))

    in_runs = KVWrite(0, ((3, pages),), ((70, pages),), heads)
    in_pages = KVWrite(0, scattered(), scattered(), heads)
    writes = {
        "buffer": lambda: transport.write_bytes(to, SIZE_BYTES),
        "kv": lambda: transport.write_kv(to, in_runs),
        "scattered": lambda: transport.write_kv(to, in_pages),
    }
    times = {name: [] for name in writes}
    for round_ in range(1 + MOST_ROUNDS):
        for name, write in writes.items():
            started = time.perf_counter()
            if not await write():
                raise RuntimeError(f"the {name} write failed")
            times[name].append(time.perf_counter() - started)
        if round_ >= LEAST_ROUNDS and sum(sum(each[1:]) for each in times.values()) > ENOUGH_S:
            break
    return {name: each[1:] for name, each in times.items()}  # the first round connects


def main(backend: str = "gpu", *transports: str) -> int:
    side = {"max_total_tokens": POOL_TOKENS, "max_running_requests": 8}
    keys = {"model": MODEL, "page_size": PAGE_SIZE, "prefill": side, "decode": side}
    deployment = resolve(load_scenario(keys))
    print(
        "| Transport | Rounds | One buffer | KV | KV / buffer | Scattered KV | Scattered / buffer |"
    )
    print("|---|---|---|---|---|---|---|")
    misses = 0
    with WarmRanks(backend) as pool:
        for transport in transports or TRANSPORTS[backend]:
            times = pool.call(deployment, f"{__file__}:measure", transport)["prefill0/rank0"]
            buffer, kv, scattered = (
                SIZE_BYTES / statistics.median(t) / 1e9 for t in times.values()
            )
            missed = backend == "gpu" and kv / buffer < TARGET
            misses += missed
            print(
                f"| {transport} | {len(times['kv'])} | {buffer:,.2f} GB/s | {kv:,.2f} GB/s "
                f"| {kv / buffer:.0%}{' (missed)' * missed} | {scattered:,.2f} GB/s "
                f"| {scattered / buffer:.0%} |",
                flush=True,
            )
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
