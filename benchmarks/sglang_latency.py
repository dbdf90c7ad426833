"""Calibrates from unmodified SGLang's one-batch timings, then predicts loads that it serves.

    python benchmarks/sglang_latency.py --out build/sglang-latency

It needs one GPU of 80 GB and about five minutes. With --measured, it predicts again beside the
files of an earlier --out, and needs no GPU. It exits with 1 if a figure misses its tolerance.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pdsim
from pdsim.cli.output import say


class Load(NamedTuple):
    rate_per_s: int
    requests: int
    input_tokens: int
    output_tokens: int


FOLDER = Path(__file__).resolve().with_suffix("")
WARM_UP = Load(16, 40, 1024, 32)
LOADS = {f"served-{rate}": Load(rate, 30 * rate, 1024, 256) for rate in (4, 10, 16)}
# The host's constants were developed on other runs of the loads above, but never on these lengths.
OTHER_LENGTHS = {"served-long": Load(3, 54, 3000, 128), "served-short": Load(12, 216, 300, 200)}
VOCAB_SIZE, POOL_TOKENS = 128256, 300_000
TOLERANCES = {"median_ttft_ms": 0.10, "median_tpot_ms": 0.05, "p99_ttft_ms": None}
SCENARIO = {
    "model": "llama-3.1-8b",
    "engine": "sglang",
    "colocated": True,
    "prefill": {"disable_radix_cache": True},
    "decode": {"max_total_tokens": POOL_TOKENS},
}
OVERSLEEP_S = 0.0009  # of the client's timer, after each request
TIMEOUT_S = 240
# Without the first, SGLang looks for its own address by way of a public one.
ENVIRONMENT = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "USE_TF": "0",
    "USE_FLAX": "0",
    "PYTHONUNBUFFERED": "1",
}
ENGINE_FLAGS = (
    "--load-format dummy --attention-backend triton --sampling-backend pytorch "
    "--grammar-backend none --disable-custom-all-reduce --host 127.0.0.1"
)
# Each shape runs twice, since its first pass may compile kernels.
ONE_BATCH_FLAGS = (
    "--mem-fraction-static 0.7 --max-total-tokens 140000 --batch-size 1 2 8 32 64 "
    "--input-len 256 1024 4096 --output-len 16 16"
)
SERVER_FLAGS = f"--disable-radix-cache --max-total-tokens {POOL_TOKENS} --cuda-graph-max-bs 256"
CLIENT_FLAGS = (
    "--backend sglang --host 127.0.0.1 --dataset-name random-ids --random-range-ratio 1 "
    "--output-details --disable-tqdm"
)


class Programs:
    """SGLang's processes, each with its own log."""

    def __init__(self, packages: Path, logs: Path) -> None:
        path = os.pathsep.join([str(FOLDER / "stand_ins"), str(packages)])
        self._environment, self._logs = os.environ | ENVIRONMENT | {"PYTHONPATH": path}, logs

    @contextmanager
    def started(self, name: str, *words: object) -> Iterator[subprocess.Popen]:
        log = self._logs / f"{name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, words)],
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            yield process
        except Exception:
            say(f"the end of {log}:\n{log.read_text(errors='replace')[-2500:]}")
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def run(self, name: str, *words: object) -> None:
        with self.started(name, *words) as process:
            finish(process)


def finish(process: subprocess.Popen, text: str = "") -> None:
    process.communicate(text.encode(), TIMEOUT_S)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)


def install(packages: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", packages]
    subprocess.run([*pip, "-r", FOLDER / "requirements.txt"], check=True)


def wait_until_healthy(server: subprocess.Popen, port: int) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health", timeout=30):
            return
        time.sleep(0.5)
    raise RuntimeError("SGLang's server did not come up")


def measure(packages: Path, out: Path) -> None:
    programs, model = Programs(packages, out), out / "model"
    for earlier in out.glob("*.jsonl"):  # SGLang appends to them
        earlier.unlink()
    with programs.started("stand-ins", FOLDER / "check_stand_ins.py") as check:
        programs.run("model", FOLDER / "make_model.py", model, VOCAB_SIZE)
        finish(check)
    engine = ["--model-path", model, *ENGINE_FLAGS.split()]
    say("timing single batches")
    one_batch = [*ONE_BATCH_FLAGS.split(), "--result-filename", out / "one_batch.jsonl"]
    programs.run("one-batch", "-m", "sglang.bench_one_batch", *engine, *one_batch)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def client_line(name: str, load: Load) -> str:
        words = [*CLIENT_FLAGS.split(), "--port", port, "--model", model]
        words += ["--request-rate", load.rate_per_s, "--num-prompts", load.requests]
        words += ["--random-input-len", load.input_tokens]
        words += ["--random-output-len", load.output_tokens]
        return json.dumps([*map(str, words), "--output-file", str(out / f"{name}.jsonl")]) + "\n"

    loads = [client_line(*each) for each in ({"warm-up": WARM_UP} | LOADS | OTHER_LENGTHS).items()]
    serve = ["-m", "sglang.launch_server", *engine, *SERVER_FLAGS.split(), "--port", port]
    say("starting the server")
    with (
        programs.started("server", *serve) as server,
        programs.started("client", FOLDER / "client.py") as client,
    ):
        wait_until_healthy(server, port)
        say("serving the loads")
        finish(client, "".join(loads))


def arrivals(load: Load) -> list[dict[str, float]]:
    """As bench_serving draws them from its default seed, after the prompts' first tokens."""
    draws, count = np.random.RandomState(1), load.requests
    draws.randint(0, VOCAB_SIZE, size=count)
    gaps_s = draws.exponential(1 / load.rate_per_s, count - 1) + OVERSLEEP_S
    lengths = {"input_tokens": load.input_tokens, "output_tokens": load.output_tokens}
    return [{"at_s": at_s, **lengths} for at_s in [0, *np.cumsum(gaps_s).tolist()]]


def compare(measured: Path, hardware: str, out: Path) -> bool:
    timings = measured / "one_batch.jsonl"
    profile = pdsim.calibrate(SCENARIO | {"hardware": hardware}, timings=timings, out=out)
    for warning in profile.calibration.warnings:
        say(f"warning: {warning}")
    print("| Load | Figure | Predicted | Measured | Error | |\n" + "| --- " * 6 + "|")
    is_close = True
    others = {
        name: load for name, load in OTHER_LENGTHS.items() if (measured / f"{name}.jsonl").exists()
    }
    for stem, load in (LOADS | others).items():
        label = f"{load.input_tokens:,} in, {load.output_tokens} out, {load.rate_per_s} a second"
        keys = {"hardware": str(out / "profile.yaml"), "workload": {"script": arrivals(load)}}
        predicted = pdsim.run(SCENARIO | keys).result
        served = json.loads((measured / f"{stem}.jsonl").read_text())
        if not served["completed"] == predicted.completed == load.requests:
            raise RuntimeError(f"not every request completed at {label}")
        for name, tolerance in TOLERANCES.items():
            ours, theirs = getattr(predicted, name), served[name]
            error, outcome = ours / theirs - 1, ""
            if tolerance and stem in LOADS:
                is_close &= abs(error) <= tolerance
                outcome = f"{'within' if abs(error) <= tolerance else 'MISSED'} {tolerance:.0%}"
            print(f"| {label} | {name} | {ours:.2f} | {theirs:.2f} | {error:+.1%} | {outcome} |")
    return is_close


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("build/sglang-latency"))
    parser.add_argument("--packages", type=Path, help="where requirements.txt is installed")
    parser.add_argument("--measured", type=Path, help="the folder of an earlier run")
    parser.add_argument("--hardware", default="h100-sxm", help="the card's datasheet profile")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    if not arguments.measured:
        packages = (arguments.packages or out / "packages").resolve()
        if not (packages / "sglang").exists():
            install(packages)
        measure(packages, out)
    return int(not compare(arguments.measured or out, arguments.hardware, out))


if __name__ == "__main__":
    sys.exit(main())
