"""What SGLang 1.0's routers and clients ask of a server."""

import asyncio

from pdsim.serve.tickets import Worker
from tests.serve.harness import ENDLESS, chunks_of, generate_body, in_a_loop, serving


@in_a_loop
async def test_incremental_chunks_add_up_to_the_answer():
    async with serving({"timing": {"prefill_ms": 2, "decode_ms": 10}}, is_incremental=True) as c:
        chunks = await c.stream("/generate", generate_body(8))
    assert sum(len(chunk["output_ids"]) for chunk in chunks) == 8
    assert len("".join(chunk["text"] for chunk in chunks).split()) == 8


@in_a_loop
async def test_no_new_tokens_only_warms_the_cache():
    async with serving() as client:
        status, answer = await client.call("/generate", generate_body(0, range(100)))
        (chunk,) = await client.stream("/generate", generate_body(0, range(100)))
        assert (await client.stop()).verdict == "ok"
    assert (status, answer["text"], answer["output_ids"], chunk["output_ids"]) == (200, "", [], [])
    assert answer["meta_info"]["finish_reason"] == {"type": "length", "length": 0}
    assert chunk["meta_info"]["cached_tokens"] == 99


@in_a_loop
async def test_a_batch_numbers_its_ids_and_is_aborted_by_their_stem():
    body = generate_body(ENDLESS, [[1], [2]], rid="r", stream=True)
    async with serving() as client:
        response = await client.open("/generate", body)
        await client.call("/abort_request", {"rid": "r"})
        ends = [chunk["meta_info"] for chunk in await chunks_of(response)]
    aborted = [end["id"] for end in ends if end["finish_reason"]]
    assert sorted(aborted) == ["r_0", "r_1"]


@in_a_loop
async def test_a_router_sees_a_leg_that_waits_for_its_partner():
    prefill, decode = Worker("prefill", 0), Worker("decode", 0)
    async with serving(as_workers=True) as client:
        body = generate_body(4, range(50), bootstrap_room=1)
        leg = asyncio.create_task(client.call("/generate", body, prefill))
        for gauge in ("bootstrap", "prealloc"):
            await client.until(f"sglang:num_prefill_{gauge}_queue_reqs", 1, prefill)
        short = [(await client.call("/get_load", at=at))[1] for at in (prefill, decode)]
        _, full = await client.call("/v1/loads", at=prefill)
        _, core = await client.call("/v1/loads?include=core&dp_rank=0", at=prefill)
        for query in ("include=x", "dp_rank=1", "format=prometheus"):
            assert (await client.call(f"/v1/loads?{query}", at=prefill))[0] == 400
        await asyncio.gather(leg, client.call("/generate", body, decode))
    assert short[0] == [{"dp_rank": 0, "num_reqs": 1, "num_waiting_reqs": 1, "num_tokens": 50}]
    assert short[1][0]["num_tokens"] == 0
    assert full["loads"][0]["disaggregation"]["prefill_bootstrap_queue_reqs"] == 1
    assert core["aggregate"]["total_tokens"] == core["loads"][0]["num_total_tokens"] == 50
    assert "disaggregation" not in core["loads"][0]


@in_a_loop
async def test_a_flush_may_wait_for_open_requests():
    async with serving() as client:
        response = await client.open("/generate", generate_body(ENDLESS, stream=True))
        assert (await client.call("/flush_cache"))[0] == 400
        flush = asyncio.create_task(client.call("/flush_cache?timeout=30"))
        await asyncio.sleep(0.05)
        response.close()
        assert (await flush)[0] == 200
