import asyncio
import io
import time

import pytest

import pdsim
from pdsim.serve import prompts
from pdsim.serve.endpoint import MAX_BODY_BYTES
from tests.serve.harness import ENDLESS, QUICK, chunks_of, generate_body, in_a_loop, serving

CHAT = {"messages": [{"role": "user", "content": "Hello there"}]}


@in_a_loop
async def test_tokens_and_times_are_those_of_a_plain_run():
    script = [{"input_ids": [5, 6, 7, 8], "output_tokens": 6}]
    [plain] = pdsim.run(QUICK | {"model": "toy", "workload": {"script": script}}).requests
    async with serving({"model": "toy"}) as client:
        status, answer = await client.call("/generate", generate_body(6, [5, 6, 7, 8]))
        chunks = await client.stream("/generate", generate_body(6, [5, 6, 7, 8]))
        assert (await client.stop()).verdict == "ok"
    assert (status, answer["output_ids"]) == (200, plain.tokens)
    assert answer["meta_info"]["finish_reason"] == {"type": "length", "length": 6}
    assert chunks[-1]["output_ids"] == plain.tokens
    assert all(len(c["output_ids"]) == c["meta_info"]["completion_tokens"] for c in chunks)
    assert chunks[-1]["text"] == answer["text"]
    assert chunks[-1]["meta_info"]["cached_tokens"] == 3
    served = client.run.requests[0]
    assert served.last_token_ns - served.arrived_ns == pytest.approx(plain.last_token_ns, abs=5000)


@in_a_loop
async def test_an_answer_never_comes_before_its_simulated_time():
    async with serving({"timing": {"prefill_ms": 100, "decode_ms": 20}}) as client:
        started = time.monotonic()
        await client.call("/generate", generate_body(6))
        assert time.monotonic() - started >= 0.2


@in_a_loop
async def test_batches_and_samples():
    async with serving() as client:
        sampling = [{"max_new_tokens": 2, "n": 2}, {"max_new_tokens": 3}]
        _, answers = await client.call(
            "/generate", {"text": ["a", "b c"], "sampling_params": sampling}
        )
        assert [each["meta_info"]["completion_tokens"] for each in answers] == [2, 2, 3]
        assert max(token for each in answers for token in each["output_ids"]) < 128_256
        _, answer = await client.call("/v1/completions", {"prompt": [[1], [2, 3]], "n": 2})
        assert [choice["index"] for choice in answer["choices"]] == [0, 1, 2, 3]
        assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (3, 64)


@in_a_loop
async def test_a_chat_stops_where_the_workload_says():
    async with serving({"workload": {"output_tokens": 5}}) as client:
        _, whole = await client.call("/v1/chat/completions", CHAT)
        [choice] = whole["choices"]
        assert (choice["finish_reason"], len(choice["message"]["content"].split())) == ("stop", 5)
        body = CHAT | {"max_tokens": 3, "stream_options": {"include_usage": True}}
        *chunks, usage = await client.stream("/v1/chat/completions", body)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert len("".join(delta["content"] for delta in deltas).split()) == 3
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 3)


@in_a_loop
async def test_bad_bodies_are_refused_and_the_server_stays_up():
    bad = {
        b"{": "not valid JSON",
        b"": "not valid JSON",
        b'{"text": "\xff"}': "not valid JSON",
        b'{"x": ' + b"[" * 100_000: "not valid JSON",
        b"[]": "Expected `object`",
        b"{}": "either `text` or `input_ids`",
        b'{"text": " "}': "empty",
        b'{"input_ids": []}': "empty",
        b'{"input_ids": [1, -1]}': "token ids",
        b'{"input_ids": [1, "a"]}': "token ids",
        b'{"text": "a", "sampling_params": {"max_new_tokens": -1}}': "max_new_tokens",
        b'{"text": "a", "sampling_params": {"max_new_tokens": 9999999}}': "exceed the context",
        b'{"text": "a", "sampling_params": {"n": 9999999}}': "4096 answers",
        b'{"text": ["a", "b"], "rid": ["x"]}': "1 entries for 2 prompts",
        b'{"text": "' + b"a " * 200_000 + b'"}': "over 131072 tokens",
    }
    async with serving({"decode": {"max_total_tokens": 2000}}) as client:
        for data, cause in bad.items():
            status, answer = await client.call("/generate", data=data)
            assert (status, cause in answer["error"]["message"]) == (400, True), answer
        assert (await client.call("/generate", data=io.BytesIO(bytes(MAX_BODY_BYTES + 1))))[
            0
        ] == 413
        assert (await client.call("/nothing"))[0] == 404
        assert (await client.call("/abort_request", {}))[0] == 400
        status, answer = await client.call("/generate", generate_body(5000, stream=True))
        assert (status, "decode's pool" in answer["error"]["message"]) == (400, True)
        assert (await client.call("/generate", generate_body()))[0] == 200
        result = await client.stop()
    assert (result.verdict, result.completed, result.rejected) == ("ok", 1, 1)


@pytest.mark.parametrize("stream", [True, False])
@in_a_loop
async def test_a_disconnect_aborts_and_frees_the_pages(stream):
    # With a fault in the scenario, the judge must still not take the abort for a stall.
    async with serving({"faults": [{"kind": "health_check", "role": "decode"}]}) as client:
        call = asyncio.create_task(client.call("/generate", generate_body(ENDLESS, stream=stream)))
        await client.until("sglang:num_running_reqs", 1, engine_type="decode")
        assert await client.metric("sglang:num_used_tokens", engine_type="decode") >= 3
        call.cancel()
        await client.until("sglang:num_used_tokens", 0)
        assert await client.metric("sglang:num_aborted_requests_total") == 1
        result = await client.stop()
    assert (result.verdict, result.aborted) == ("ok", 1)


@in_a_loop
async def test_abort_request_ends_only_the_named_stream():
    async with serving() as client:
        one, other = [
            await client.open("/generate", generate_body(ENDLESS, stream=True, rid=rid))
            for rid in ("one", "one more")
        ]
        assert (await client.call("/flush_cache"))[0] == 400
        await client.call("/abort_request", {"rid": "one"})
        assert (await chunks_of(one))[-1]["meta_info"]["finish_reason"]["type"] == "abort"
        await client.until("sglang:num_running_reqs", 1)
        await client.call("/abort_request", {"abort_all": True})
        await chunks_of(other)
        assert (await client.stop()).aborted == 2


@in_a_loop
async def test_metrics_health_and_the_cache():
    async with serving() as client:
        for path in ("/health", "/health_generate", "/flush_cache", "/get_server_info"):
            assert (await client.call(path))[0] == 200
        assert (await client.call("/v1/models"))[1]["data"][0]["id"] == "llama-3.1-8b"
        for ending in (100, 200):
            await client.call("/generate", generate_body(4, [*range(9), ending]))
        assert await client.metric("sglang:generation_tokens_total") == 8
        assert await client.metric("sglang:time_to_first_token_seconds_count") == 2
        assert await client.metric("sglang:cache_hit_rate", engine_type="prefill") == 9 / 20
        await client.until("sglang:num_used_tokens", 0)
        assert (await client.call("/health_generate"))[0] == 200
        assert (await client.call("/flush_cache"))[0] == 200
        _, answer = await client.call("/generate", generate_body(4, range(10)))
        assert answer["meta_info"]["cached_tokens"] == 0


@in_a_loop
async def test_forgetting_old_prompts_never_invents_a_shared_prefix(monkeypatch):
    monkeypatch.setattr(prompts, "_REMEMBERED_TOKENS", 0)
    async with serving({"model": "toy"}) as client:
        for first in range(3):
            _, answer = await client.call("/generate", generate_body(2, range(first, first + 9)))
            assert answer["meta_info"]["cached_tokens"] == 0
        assert (await client.stop()).verdict == "ok"


@in_a_loop
async def test_a_crash_fault_fails_the_stream_and_the_health_check():
    when = {"point": "decode.running", "request": 0}
    crash = {"kind": "crash", "role": "decode", "when": when, "after_ms": 300}
    async with serving({"faults": [crash]}) as client:
        chunks = await client.stream("/generate", generate_body(ENDLESS))
        assert "went down" in chunks[-1]["error"]["message"]
        assert (await client.call("/health"))[0] == 503
        assert (await client.call("/generate", generate_body()))[0] == 503
        result = await client.stop()
    assert (result.verdict, result.failed) == ("ok", 1)


@in_a_loop
async def test_shutdown_finishes_open_requests_at_once():
    async with serving({"timing": {"prefill_ms": 1, "decode_ms": 10_000}}) as client:
        response = await client.open("/generate", generate_body(50, stream=True))
        result = await client.stop()
        assert (await chunks_of(response))[-1]["meta_info"]["completion_tokens"] == 50
    assert (result.verdict, result.completed) == ("ok", 1)


PLANTED = """
from pdsim.engine.decode import DecodeScheduler
from pdsim.patches import Patch

class NeverAdmits(Patch):
    class Decode(DecodeScheduler):
        def next_to_admit(self):
            return None

class Raises(Patch):
    class Decode(DecodeScheduler):
        def join(self, req):
            raise ValueError("planted")
"""


@in_a_loop
async def test_shutdown_finds_a_hang_without_waiting_for_it(tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    async with serving({"patches": [f"{tmp_path}/planted.py:NeverAdmits"]}) as client:
        call = asyncio.create_task(client.call("/generate", generate_body()))
        await client.until("sglang:num_decode_prealloc_queue_reqs", 1)
        assert (await client.stop()).verdict == "stall"
        assert (await call)[0] == 500


@in_a_loop
async def test_a_scheduler_that_raises_takes_its_replica_down(tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    scenario, findings = {"patches": [f"{tmp_path}/planted.py:Raises"]}, []
    async with serving(scenario, on_finding=findings.append) as client:
        assert (await client.call("/generate", generate_body()))[0] == 500
        assert [finding.verdict for finding in findings] == ["crash"]
        assert (await client.stop()).verdict == "crash"
