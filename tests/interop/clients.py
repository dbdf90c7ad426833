"""SGLang's router and load generator, from the environment that `make sglang` builds."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

PYTHON = Path(__file__).parents[2] / ".venv-sglang-0.5.3.post1/bin/python"
# Each of these programs looks outward unless it is told otherwise.
ENVIRONMENT = os.environ | {
    "SGLANG_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


def write_tokenizer(folder):
    """Each word is one token, here and to `pdsim serve` without a tokenizer."""
    model = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(30_000)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"model": model}))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def run_python(*arguments, timeout_s=280):
    command = [PYTHON, *map(str, arguments)]
    done = subprocess.run(
        command, env=ENVIRONMENT, capture_output=True, text=True, timeout=timeout_s
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def bench_serving(url, folder, requests, rate_per_s, input_tokens, output_tokens):
    """Its result. It sends one more request first, to warm up."""
    write_tokenizer(folder)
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
    run_python("-m", "sglang.bench_serving", "--disable-tqdm", *words)
    return json.loads((folder / "bench.jsonl").read_text().splitlines()[-1])


@contextmanager
def pd_router(workers, folder, names_bootstrap_ports=True):
    """Gives its URL, once every worker (by name, a URL) is healthy behind it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        port, metrics_port = (each.getsockname()[1] for each in (one, two))
    command = [PYTHON, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--policy", "round_robin"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    for name, url in workers.items():
        if name.startswith("prefill"):
            command += ["--prefill", url, *[url.rpartition(":")[2]] * names_bootstrap_ports]
        else:
            command += ["--decode", url]
    log = folder / "router.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=ENVIRONMENT, stdout=output, stderr=output) as router,
    ):
        try:
            url, deadline_s = f"http://127.0.0.1:{port}", time.monotonic() + 120
            while _healthy_workers(url) < len(workers):
                assert router.poll() is None and time.monotonic() < deadline_s, log.read_text()
                time.sleep(0.2)
            yield url
        finally:
            router.kill()


def _healthy_workers(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"{url}/workers", timeout=10) as response:
        return sum(worker["is_healthy"] for worker in json.load(response)["workers"])
    return 0
