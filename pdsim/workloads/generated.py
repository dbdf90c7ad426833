"""Prompts drawn from the scenario's distributions."""

from collections.abc import Iterator
from random import Random

from pdsim.core.keys import ns_from_s
from pdsim.core.request import Request
from pdsim.scenario.distributions import draw_count, draw_seconds
from pdsim.scenario.workload_schema import DEFAULT_RATE_PER_S, DEFAULT_REQUESTS, WorkloadKeys
from pdsim.workloads.clients import Clients, Conversation, Turn, arrival_times
from pdsim.workloads.prefixes import prefixed


def generate(keys: WorkloadKeys, seed: int) -> Clients:
    total = keys.requests or DEFAULT_REQUESTS
    return Clients(_conversations(keys, total, seed), total, keys.max_concurrency)


def _conversations(keys: WorkloadKeys, total: int, seed: int) -> Iterator[Conversation]:
    # Lengths and times draw apart, so that a change of rate leaves the prompts as they were.
    random = Random(f"{seed}/prompts")
    rate_per_s = keys.rate_per_s or (None if keys.max_concurrency else DEFAULT_RATE_PER_S)
    times = arrival_times(rate_per_s, keys.burstiness, seed)
    first_id = 0
    while first_id < total:
        count = min(draw_count(keys.turns, random), total - first_id)
        # Later turns are drawn when they are due, in an order that depends on the backend.
        source = random if count == 1 else Random(random.getrandbits(64))
        turns = _turns(keys, range(first_id, first_id + count), source)
        yield next(times), turns
        first_id += count


def _turns(keys: WorkloadKeys, ids: range, random: Random) -> Iterator[Turn]:
    prefix = random.randrange(keys.prefixes) if keys.prefixes > 1 else 0
    history = 0
    for id in ids:
        tokens = history + draw_count(
            keys.turn_input_tokens if history else keys.input_tokens, random
        )
        output = draw_count(keys.output_tokens, random)
        max_new_tokens = keys.max_new_tokens or output
        if not history:
            shared_tokens = min(keys.prefix_tokens, tokens)
        spans = prefixed(prefix, shared_tokens, keys.prefixes + ids.start, tokens)
        request = Request(id, spans, tokens, output, max_new_tokens, keys.samples)
        yield Turn(request, ns_from_s(draw_seconds(keys.pause_s, random)))
        history = tokens + min(output, max_new_tokens)
