"""`pdsim serve` behind SGLang's real routers, and under real clients."""

import csv
import json
import time
from collections import Counter

import pytest

from tests.interop.clients import (
    ROUTER_PYTHON,
    ROUTERS,
    bench_serving,
    get,
    pd_router,
    post,
    run_python,
    write_tokenizer,
)
from tests.interop.releases import needs_current
from tests.serve.process import served

pytestmark = [
    pytest.mark.interop,
    needs_current,
    pytest.mark.skipif(not ROUTER_PYTHON.exists(), reason="run `make routers`"),
]
each_router = pytest.mark.parametrize("router", ROUTERS)

TWO_OF_EACH = ("--workers", "--set", "prefill.replicas=2", "--set", "decode.replicas=2")
OPENAI_CLIENT = """
import json, sys, openai
client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none", max_retries=0)
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "Where does the time go?"}]
chunks = list(client.chat.completions.create(
    model=model, messages=messages, max_tokens=20, stream=True,
    stream_options={"include_usage": True}
))
whole = client.completions.create(model=model, prompt="Once upon a time", max_tokens=5)
print(json.dumps({
    "pieces": [chunk.choices[0].delta.content for chunk in chunks[:-1]],
    "finish": chunks[-2].choices[0].finish_reason,
    "tokens": [chunks[-1].usage.completion_tokens, whole.usage.completion_tokens],
}))
"""


def assert_chat_streams(url):
    seen = json.loads(run_python("-c", OPENAI_CLIENT, url))
    assert len(seen["pieces"]) > 1
    assert len("".join(seen["pieces"]).split()) == 20
    assert (seen["finish"], seen["tokens"]) == ("length", [20, 5])


def test_the_openai_client_streams_a_chat():
    with served("quickstart", "--set", "timing.decode_ms=50") as server:
        assert_chat_streams(server.urls["serving"])
        status, result = server.stop()
    assert (status, result["completed"]) == (0, 2)


@each_router
def test_a_crashed_prefill_is_retried_by_a_router_that_names_no_bootstrap_port(router, tmp_path):
    crash = "faults=[{kind: crash, role: prefill, when: {point: prefill.forward}}]"
    with served(
        "quickstart", *TWO_OF_EACH, "--set", crash, "--set", "timing.decode_ms=50"
    ) as server:
        with pd_router(router, server.urls, tmp_path, names_bootstrap_ports=False) as url:
            assert_chat_streams(url)
            assert_chat_streams(url)
        status, result = server.stop()
    assert (status, result["completed"], result["unfinished"]) == (0, 4, 0)
    assert not any("never took effect" in note for note in result["notes"])


def tokens_polled(router, url):
    polled = get(f"{url}/get_loads")
    if router == "smg":
        return sorted(load["num_used_tokens"] for load in polled["loads"])
    return sorted(worker["load"] for worker in polled["workers"])


@each_router
def test_a_router_that_polls_for_load_sees_an_open_request(router, tmp_path):
    sampling = {"max_new_tokens": 5000, "ignore_eos": True}
    body = {"input_ids": list(range(500)), "stream": True, "sampling_params": sampling}
    flags = ["--policy=power_of_two", *["--load-monitor-interval=1"] * (router == "smg")]
    with (
        served("quickstart", *TWO_OF_EACH, "--set", "timing.decode_ms=50") as server,
        pd_router(router, server.urls, tmp_path, *flags) as url,
        post(f"{url}/generate", body) as response,
    ):
        assert response.readline().startswith(b"data: ")
        deadline_s = time.monotonic() + 30
        while not (tokens := tokens_polled(router, url)) or len(tokens) < 4 or not tokens[-1]:
            assert time.monotonic() < deadline_s, tokens
            time.sleep(0.2)
    assert tokens[:3] == [0, 0, 0] and tokens[3] > 500


@each_router
def test_the_benchmark_client_runs_through_a_router(router, tmp_path):
    with served("quickstart", *TWO_OF_EACH) as server:
        with pd_router(router, server.urls, tmp_path) as url:
            bench = bench_serving(url, tmp_path, 20, 25, 64, 8, "--flush-cache")
        status, result = server.stop()
    assert (bench["completed"], bench["total_output_tokens"]) == (20, 20 * 8)
    assert (status, result["completed"]) == (0, 21)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_the_benchmark_client_runs_at_the_one_endpoint(backend, tmp_path):
    with served("quickstart") as server:
        flags = (f"--backend={backend}", "--flush-cache", "--cache-report")
        bench = bench_serving(server.urls["serving"], tmp_path, 20, 25, 64, 8, *flags)
        status, result = server.stop()
    assert (bench["completed"], bench["total_output_tokens"]) == (20, 20 * 8)
    assert (status, result["completed"]) == (0, 21)


@pytest.mark.slow
@each_router
def test_the_benchmark_client_completes_500_requests_through_a_router(router, tmp_path):
    write_tokenizer(tmp_path)
    flags = ("--tokenizer", str(tmp_path), "--out", str(tmp_path / "out"))
    with served("quickstart", *TWO_OF_EACH, *flags) as server:
        with pd_router(router, server.urls, tmp_path) as url:
            bench = bench_serving(url, tmp_path, 500, 25, input_tokens=512, output_tokens=32)
        status, result = server.stop()
    assert (bench["completed"], bench["total_output_tokens"]) == (500, 500 * 32)
    assert (status, result["submitted"], result["completed"]) == (0, 501, 501)
    assert result["total_input_tokens"] == 501 * 512
    with (tmp_path / "out/requests.csv").open() as file:
        rows = list(csv.DictReader(file))
    for side in ("prefill_replica", "decode_replica"):
        assert Counter(row[side] for row in rows).keys() == {"0", "1"}
