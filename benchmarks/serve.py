"""What a client of `pdsim serve` measures, beside what `pdsim run` predicts.

    python -m benchmarks.serve [--requests 300] [--rate 8] [--bench-serving] [--set KEY=VALUE]

The built-in client sends the very requests of the run, at the same times. SGLang's own client
(from `make sglang`) draws other arrival times at the same rate. Exits 1 past 10%.
"""

import argparse
import asyncio
import os
import re
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter
from urllib.request import urlopen

import aiohttp

import pdsim
from pdsim.workloads import open_workload
from tests.interop.clients import bench_serving
from tests.serve.process import served

INPUT_TOKENS, OUTPUT_TOKENS = 1024, 256
TOLERANCE = 0.1


async def replay(url, scenario):
    async def send(session, arrival, token_ids):
        await asyncio.sleep(start_s + arrival.at_ns / 1e9 - perf_counter())
        sampling = {"max_new_tokens": OUTPUT_TOKENS, "ignore_eos": True}
        body = {"input_ids": token_ids, "sampling_params": sampling, "stream": True}
        sent_s = perf_counter()
        async with session.post(f"{url}/generate", json=body, raise_for_status=True) as response:
            times_s = [perf_counter() async for _ in response.content.iter_any()]
        return times_s[0] - sent_s, (times_s[-1] - times_s[0]) / (OUTPUT_TOKENS - 1)

    async def probe(session):
        while True:
            await asyncio.sleep(0.1)
            sent_s = perf_counter()
            async with session.get(f"{url}/health"):
                trips_s.append(perf_counter() - sent_s)

    trips_s = []
    arrivals = list(open_workload(scenario).arrivals())
    prompts = [each.request.token_ids(0, INPUT_TOKENS, 100_000) for each in arrivals]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        start_s, probing = perf_counter(), asyncio.create_task(probe(session))
        times = await asyncio.gather(*map(send, [session] * len(prompts), arrivals, prompts))
        probing.cancel()
    print(f"an empty HTTP round trip meanwhile: median {median(trips_s) * 1e3:.2f} ms")
    ttfts_s, tpots_s = zip(*times, strict=True)
    return {"median_ttft_ms": median(ttfts_s) * 1e3, "median_tpot_ms": median(tpots_s) * 1e3}


def mean_wall_ttft_ms(url):
    with urlopen(f"{url}/metrics", timeout=10) as response:
        text = response.read().decode()
    total_s, count = (
        float(re.search(rf"time_to_first_token_seconds_{name}\S* (\S+)", text)[1])
        for name in ("sum", "count")
    )
    return total_s / count * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--rate", type=float, default=8)
    parser.add_argument("--bench-serving", action="store_true")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    flags = parser.parse_args()
    keys = [f"workload.requests={flags.requests}", f"workload.rate_per_s={flags.rate}"]
    scenario = pdsim.load("quickstart", keys + flags.set)
    predicted = pdsim.run(scenario).result
    changes = [f"--set={each}" for each in flags.set]
    with served("quickstart", *changes) as server, tempfile.TemporaryDirectory() as folder:
        url = server.urls["serving"]
        if flags.bench_serving:
            load = flags.requests, flags.rate, INPUT_TOKENS, OUTPUT_TOKENS
            measured = bench_serving(url, Path(folder), *load)
        else:
            measured = asyncio.run(replay(url, scenario))
        written_ms = mean_wall_ttft_ms(url)
        _, result = server.stop()
    print(
        f"first tokens left the server {written_ms - result['mean_ttft_ms']:.2f} ms late on average"
    )
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    errors = []
    for key in ("median_ttft_ms", "median_tpot_ms"):
        errors.append(measured[key] / getattr(predicted, key) - 1)
        print(f"{key}: run {getattr(predicted, key):.2f}, client {measured[key]:.2f}", end=" ")
        print(f"({errors[-1]:+.1%}); the server's own result {result[key]:.2f}")
    print(
        f"{result['completed']} completed, verdict {result['verdict']}", *result["notes"], sep="; "
    )
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main()
