import asyncio
from random import Random

import pytest

from pdsim.serve.tickets import Worker
from tests.serve.harness import ENDLESS, chunks_of, generate_body, in_a_loop, serving

TWO_OF_EACH = {"prefill": {"replicas": 2}, "decode": {"replicas": 2}}
P0, P1, D0, D1 = (Worker(role, replica) for role in ("prefill", "decode") for replica in (0, 1))
BOOTSTRAPPING = "sglang:num_prefill_bootstrap_queue_reqs"
TRANSFERRING = "sglang:num_decode_transfer_queue_reqs"


def leg(client, at, room=7, prefill=P0, **fields):
    port = client.server.ports.get(prefill)
    body = generate_body(bootstrap_room=room, bootstrap_port=port, **fields)
    return asyncio.create_task(client.call("/generate", body, at))


@pytest.mark.parametrize(("first", "queue"), [(P1, BOOTSTRAPPING), (D0, TRANSFERRING)])
@in_a_loop
async def test_a_leg_waits_in_its_own_queue_for_the_other(first, queue):
    async with serving(TWO_OF_EACH | {"model": "toy"}, as_workers=True) as client:
        calls = {first: leg(client, first, 2**63 - 1, P1)}
        await client.until(queue, 1, first)
        second = D0 if first == P1 else P1
        calls[second] = leg(client, second, 2**63 - 1, P1)
        assert (await calls[P1])[0] == 200
        assert len((await calls[D0])[1]["output_ids"]) == 4
        result = await client.stop()
    assert (result.verdict, result.submitted, result.completed) == ("ok", 1, 1)
    assert (client.run.requests[0].prefill_replica, client.run.requests[0].decode_replica) == (1, 0)


@in_a_loop
async def test_without_a_bootstrap_port_the_room_alone_pairs_them():
    async with serving(TWO_OF_EACH, as_workers=True) as client:
        body = generate_body(bootstrap_room=7, stream=True)
        response = await client.open("/generate", body, D1)
        assert (await leg(client, P1))[0] == 200
        assert (await chunks_of(response))[-1]["meta_info"]["completion_tokens"] == 4


@in_a_loop
async def test_prefill_may_be_asked_for_one_token():
    async with serving(as_workers=True) as client:
        prefill = leg(client, P0, tokens=1)
        await client.until(BOOTSTRAPPING, 1, P0)
        assert len((await leg(client, D0, tokens=9))[1]["output_ids"]) == 9
        assert (await prefill)[0] == 200
        assert (await client.stop()).verdict == "ok"


@in_a_loop
async def test_legs_that_do_not_belong_together_are_refused():
    async with serving(TWO_OF_EACH, as_workers=True) as client:
        prefill = leg(client, P0)
        await client.until(BOOTSTRAPPING, 1, P0)
        for call, cause in [
            (leg(client, P1), "in use"),
            (leg(client, D0, prompt=[9]), "token_ids differ"),
            (leg(client, D0, prefill=P1), "names another"),
            (leg(client, D0, room=None), "`bootstrap_room` is needed"),
        ]:
            status, answer = await call
            assert (status, cause in answer["error"]["message"]) == (400, True)
        assert ((await leg(client, D0))[0], (await prefill)[0]) == (200, 200)


@pytest.mark.parametrize(("at", "prefill"), [(P0, P0), (D0, P0), (D0, None)])
@in_a_loop
async def test_a_lone_leg_times_out_and_is_no_finding(at, prefill):
    timeouts = {"timeouts": {"bootstrap_s": 0.05, "waiting_s": 0.05}}
    async with serving(TWO_OF_EACH | timeouts, as_workers=True) as client:
        assert (await leg(client, at, prefill=prefill))[0] == 500
        assert (await client.stop()).verdict == "ok"


@in_a_loop
async def test_a_crashed_worker_alone_is_unhealthy():
    when = {"point": "decode.running"}
    faults = {"faults": [{"kind": "crash", "role": "decode", "replica": 1, "when": when}]}
    async with serving(TWO_OF_EACH | faults, as_workers=True) as client:
        _, decode = await asyncio.gather(*(leg(client, at, tokens=ENDLESS) for at in (P0, D1)))
        assert decode[0] == 500
        statuses = [(await client.call("/health", at=at))[0] for at in (P0, D0, D1)]
        assert statuses == [200, 200, 503]
        assert (await client.stop()).verdict == "ok"


@pytest.mark.parametrize("is_decode_first", [True, False])
@pytest.mark.parametrize("named", [P0, None])
@in_a_loop
async def test_decode_fails_at_once_when_its_prefill_worker_is_down(named, is_decode_first):
    faults = {"faults": [{"kind": "crash", "role": "prefill"}]}
    async with serving(TWO_OF_EACH | faults, as_workers=True) as client:
        await asyncio.gather(*(leg(client, at, 1, P1) for at in (P1, D0)))
        if is_decode_first:
            decode = leg(client, D0, prefill=named)
            while not (decode.done() or client.server.cluster.tickets):
                await asyncio.sleep(0.001)
        assert (await leg(client, P0))[0] == 503
        assert (await (decode if is_decode_first else leg(client, D0, prefill=named)))[0] == 500


@pytest.mark.parametrize("seed", range(4))
@in_a_loop
async def test_a_careless_router_breaks_nothing(seed):
    """Legs come late or never, are dropped at any time, and reuse rooms."""
    random = Random(seed)
    sides = {"replicas": 2, "tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
    scenario = {"model": "toy", **(dict.fromkeys(("prefill", "decode"), sides) if seed else {})}

    async def send(client, at, prefill, room, delay_s, patience_s):
        await asyncio.sleep(delay_s)
        sampling = {"max_new_tokens": 8, "n": 1 + room % 2}
        call = leg(client, at, room, prefill, prompt=range(room + 5), sampling_params=sampling)
        if not (await asyncio.wait([call], timeout=patience_s))[0]:
            call.cancel()

    async with serving(scenario, as_workers=True) as client:
        calls = []
        for _ in range(40):
            prefill, decode = (
                random.choice(two) if seed else two[0] for two in ((P0, P1), (D0, D1))
            )
            room, start_s = random.randrange(20), random.uniform(0, 0.2)
            for at in random.sample([prefill, decode], random.choice([1, 2, 2, 2])):
                times_s = start_s + random.uniform(0, 0.01), random.choice([0.003, 0.01, 0.1])
                calls.append(send(client, at, random.choice([prefill, None]), room, *times_s))
        await asyncio.gather(*calls)
        result = await client.stop()
    assert (result.finding, result.unfinished) == (None, 0)
    assert result.submitted
