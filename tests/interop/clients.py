"""SGLang's routers and load generator, from the environments that `make test-interop` builds."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.interop.releases import CURRENT, PYTHONS

PYTHON = PYTHONS[CURRENT]
ROUTER_PYTHON = Path(__file__).parents[2] / ".venv-routers/bin/python"
ROUTERS = ("sglang_router", "smg")  # the second is the first's successor
# Each of these programs looks outward unless it is told otherwise.
ENVIRONMENT = os.environ | {
    "SGLANG_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write_tokenizer(folder):
    """Each word is one token, here and to `pdsim serve` without a tokenizer."""
    model = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(30_000)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"model": model}))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def run_python(*arguments, timeout_s=280, folder=None):
    command = [PYTHON, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=timeout_s
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def bench_serving(url, folder, requests, rate_per_s, input_tokens, output_tokens, *more):
    """Its result. It sends one more request first, to warm up."""
    write_tokenizer(folder)
    # It imports this large package for data sets that would be downloaded, and none is used here.
    (folder / "datasets.py").write_text("load_dataset = None")
    flags = {
        "backend": "sglang",
        "base-url": url,
        "host": "127.0.0.1",
        "model": folder,
        "dataset-name": "random-ids",
        "num-prompts": requests,
        "request-rate": rate_per_s,
        "random-input-len": input_tokens,
        "random-output-len": output_tokens,
        "random-range-ratio": 1,
        "output-file": folder / "bench.jsonl",
    }
    words = [f"--{flag}={value}" for flag, value in flags.items()]
    run_python(
        "-m", "sglang.benchmark.server_traffic", "--disable-tqdm", *words, *more, folder=folder
    )
    return json.loads((folder / "bench.jsonl").read_text().splitlines()[-1])


@contextmanager
def pd_router(router, workers, folder, *flags, names_bootstrap_ports=True):
    """Gives its URL, once every worker (by name, a URL) is healthy behind it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        port, metrics_port = (each.getsockname()[1] for each in (one, two))
    command = [ROUTER_PYTHON, "-m", f"{router}.launch_router", "--pd-disaggregation"]
    command += ["--host", "127.0.0.1", "--port", str(port), *(flags or ["--policy=round_robin"])]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    for name, url in workers.items():
        if name.startswith("prefill"):
            command += ["--prefill", url, *[url.rpartition(":")[2]] * names_bootstrap_ports]
        else:
            command += ["--decode", url]
    log = folder / "router.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=ENVIRONMENT, stdout=output, stderr=output) as process,
    ):
        try:
            url, deadline_s = f"http://127.0.0.1:{port}", time.monotonic() + 120
            while _healthy_workers(url) < len(workers):
                assert process.poll() is None and time.monotonic() < deadline_s, log.read_text()
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def get(url):
    with DIRECT.open(url, timeout=10) as response:
        return json.load(response)


def post(url, body):
    headers = {"Content-Type": "application/json"}
    return DIRECT.open(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=30)


def _healthy_workers(url):
    with suppress(OSError):
        return sum(worker["is_healthy"] for worker in get(f"{url}/workers")["workers"])
    return 0
