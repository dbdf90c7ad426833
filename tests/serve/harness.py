"""A real server on free loopback ports, in the test's own event loop."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import wraps

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.serve.server import ServeOptions, Server

QUICK = {"timing": {"prefill_ms": 2, "decode_ms": 1}}
ENDLESS = 100_000  # tokens, at a millisecond each


def in_a_loop(test):
    @wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


def generate_body(tokens=4, prompt=(1, 2, 3), **fields):
    sampling = {"max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": list(prompt), "sampling_params": sampling, **fields}


class Client:
    def __init__(self, server, session):
        self.server, self.session, self.run = server, session, None

    async def open(self, path, body=None, at=None, **more):
        method = "GET" if body is None and not more else "POST"
        return await self.session.request(method, self.server.url(at) + path, json=body, **more)

    async def call(self, path, body=None, at=None, **more):
        response = await self.open(path, body, at, **more)
        text = await response.text()
        return response.status, json.loads(text) if text[:1] in ("{", "[") else text

    async def stream(self, path, body, at=None):
        return await chunks_of(await self.open(path, body | {"stream": True}, at))

    async def metric(self, name, at=None, **labels):
        _, text = await self.call("/metrics", at=at)
        samples = [each for f in text_string_to_metric_families(text) for each in f.samples]
        found = [s for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, name
        return sum(sample.value for sample in found)

    async def until(self, name, value, at=None, **labels):
        while await self.metric(name, at, **labels) != value:
            await asyncio.sleep(0.005)

    async def stop(self):
        self.run = self.run or await self.server.stop()
        return self.run.result


async def chunks_of(response):
    *events, done, rest = (await response.text()).lstrip("\n").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


@asynccontextmanager
async def serving(scenario=None, **options):
    deployment = resolve(load_scenario(QUICK | (scenario or {})))
    server = Server(deployment, ServeOptions(port=0, **options))
    await server.start()
    async with aiohttp.ClientSession() as session:
        client = Client(server, session)
        try:
            yield client
        finally:
            await client.stop()
    assert not server.cluster.broken.done()
