"""The requests of a served benchmark, from what its result says of them.

A result does not record its seed. Both clients draw from NumPy's global generator, so a seed that
gives the same totals gives the same requests. Arrival times are the next draws.
"""

from collections.abc import Iterator
from math import sqrt
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from pdsim.core.keys import ns_from_s
from pdsim.core.request import Request
from pdsim.importers.benchmarks.served import Served
from pdsim.scenario.distributions import draw_count
from pdsim.scenario.schema import Scenario
from pdsim.scenario.workload_schema import WorkloadKeys
from pdsim.workloads.clients import Clients, Conversation, Turn
from pdsim.workloads.prefixes import prefixed

Counts = NDArray[np.int64]
Seconds = NDArray[np.float64]

_SGLANG_SEED, _OLD_SGLANG_SEED = 42, 1  # its defaults
_SURE_DEVIATIONS = 4
_SPECIAL_TOKENS = 2  # that a client may take off each prompt, for the server to add again
_OVERSLEEP_S = 0.9e-3  # asyncio wakes late, and SGLang's client lets that add up
_LONGEST_OVER_P99 = 1.5
_TOKENIZER_SHARES = (1, 0.998, 0.995, 0.99)  # of a model's vocabulary, which is padded


class _Draw(NamedTuple):
    seed: int
    inputs: Counts
    outputs: Counts
    random: RandomState  # as the client's was when it began to send


def rebuild(run: Served, scenario: Scenario, vocab_size: int) -> Clients:
    """Its `notes` say what is exact and what is assumed."""
    draws = list(_sglang_draws(run, scenario.seed, vocab_size))
    inputs, outputs, of_lengths = _lengths(run, draws, scenario)
    times, of_times = _times(run, draws, len(inputs), scenario)
    keys = scenario.workload
    if run.gsp_system_prompt_len:
        keys = WorkloadKeys(
            prefix_tokens=run.gsp_system_prompt_len, prefixes=run.gsp_num_groups or 1
        )
    sent = [
        (float(at_s), max(1, int(input_tokens)), int(output_tokens))
        for at_s, input_tokens, output_tokens in zip(times, inputs, outputs, strict=True)
        if output_tokens
    ]
    limit = run.max_concurrency or None
    if run.request_rate is None:
        limit = limit or keys.max_concurrency
    clients = Clients(
        _conversations(sorted(sent, key=lambda each: each[0]), keys), len(sent), limit
    )
    clients.notes = [
        f"the workload is the file's: {of_lengths}, and {of_times}",
        *_caveats(run, keys),
    ]
    return clients


def _conversations(
    sent: list[tuple[float, int, int]], keys: WorkloadKeys
) -> Iterator[Conversation]:
    prefixes = RandomState(0).permutation(len(sent)) % keys.prefixes
    for id, (at_s, tokens, output) in enumerate(sent):
        spans = prefixed(
            int(prefixes[id]), min(keys.prefix_tokens, tokens), keys.prefixes + id, tokens
        )
        yield ns_from_s(at_s), iter([Turn(Request(id, spans, tokens, output, output, 1), 0)])


def _sglang_draws(run: Served, own_seed: int, vocab_size: int) -> Iterator[_Draw]:
    """For each likely seed. Of a random dataset, only those that give the file's totals."""
    if not run.dataset_name:
        return
    count, none = run.completed, np.zeros(0, np.int64)
    seeds = [_OLD_SGLANG_SEED, _SGLANG_SEED][:: -1 if run.is_recent else 1]
    for seed in dict.fromkeys([own_seed % 2**32, *seeds] if own_seed else seeds):
        if not _is_random(run):
            yield _Draw(seed, none, none, RandomState(seed))
            continue
        for share in _TOKENIZER_SHARES if run.dataset_name == "random-ids" else (0,):
            random = RandomState(seed)
            inputs, outputs = _random_lengths(run, random)
            fewer = inputs.sum() - run.total_input_tokens
            if outputs.sum() == run.total_output_tokens and 0 <= fewer <= _SPECIAL_TOKENS * count:
                if share:  # the first token of each prompt
                    random.randint(0, max(1, int(vocab_size * share)), count)
                yield _Draw(seed, _scaled(inputs, run.total_input_tokens), outputs, random)


def _is_random(run: Served) -> bool:
    """Older releases write the random dataset's keys whatever the dataset."""
    is_named = (run.dataset_name or "").startswith("random")
    return bool(is_named and run.random_input_len and run.random_output_len)


def _random_lengths(run: Served, random: RandomState) -> tuple[Counts, Counts]:
    def draw(most: int | None) -> Counts:
        least = max(1, int((most or 1) * (run.random_range_ratio or 0)))
        return random.randint(least, (most or 1) + 1, run.completed)

    return draw(run.random_input_len), draw(run.random_output_len)


def _lengths(run: Served, draws: list[_Draw], scenario: Scenario) -> tuple[Counts, Counts, str]:
    if run.input_lens and run.output_lens:
        return np.array(run.input_lens), np.array(run.output_lens), "lengths are as listed"
    random = RandomState(scenario.seed % 2**32)
    if _is_random(run) and draws:
        return draws[0].inputs, draws[0].outputs, "lengths are the client's own draw"
    if _is_random(run):
        (inputs, outputs), how = _random_lengths(run, random), "are drawn from its range"
    else:
        inputs, outputs, how = _assumed_lengths(run, scenario, random)
    return (
        _scaled(inputs, run.total_input_tokens),
        _scaled(outputs, run.total_output_tokens),
        f"lengths {how}, to the same totals",
    )


def _assumed_lengths(
    run: Served, scenario: Scenario, random: RandomState
) -> tuple[Counts, Counts, str]:
    keys, count = scenario.workload, run.completed
    if not (isinstance(keys.input_tokens, int) and isinstance(keys.output_tokens, int)):
        own = Random(scenario.seed)
        inputs, outputs = (
            np.array([draw_count(lengths, own) for _ in range(count)])
            for lengths in (keys.input_tokens, keys.output_tokens)
        )
        return inputs, outputs, "are drawn from the scenario's distributions"
    if run.dataset_name == "sharegpt":
        inputs, outputs = 1 + random.exponential(1000, (2, count)).astype(np.int64)
        is_fixed = run.total_output_tokens % count == 0
        return inputs, np.ones_like(outputs) if is_fixed else outputs, "are assumed exponential"
    return np.ones(count, np.int64), np.ones(count, np.int64), "are assumed equal"


def _scaled(lengths: Counts, total: int) -> Counts:
    """In proportion, and at least 1 each."""
    if lengths.sum() == total:
        return lengths
    spare = max(0, total - len(lengths))
    ends = np.round(np.cumsum(lengths, dtype=np.float64) * spare / lengths.sum()).astype(np.int64)
    return np.array(1 + np.diff(ends, prepend=0), np.int64)


def _times(run: Served, draws: list[_Draw], count: int, scenario: Scenario) -> tuple[Seconds, str]:
    rate, at_once = run.rate_per_s, np.zeros(count)
    if run.start_times and not run.max_concurrency:  # under a limit, they follow from the answers
        starts = np.array(run.start_times)
        return np.maximum(0, starts - starts[starts > 0].min(initial=starts.max())), "so are times"
    if run.request_rate == "trace" and run.duration:
        rate = count / run.duration
    elif run.request_rate is None:
        rate = scenario.workload.rate_per_s
    if not rate:
        limit = run.max_concurrency
        return at_once, f"{limit:,} are in flight at a time" if limit else "all are sent at once"
    if run.rate_per_s and (fitting := _fitting_times(run, draws, count, rate)):
        return fitting
    shape = min(max(run.burstiness or 1, 1e-3), 1e6)
    ends = np.cumsum(RandomState(scenario.seed % 2**32).gamma(shape, 1, count))
    times = (ends - ends[0]) * count / rate / (ends[-1] or 1)
    if run.tool == "vllm bench serve":
        return times, f"times are drawn as its client does, with seed {scenario.seed}"
    return times, (
        f"times are another draw at {rate:g} a second, which alone can move throughput by "
        f"{1 / sqrt(count):.0%}"
    )


def _fitting_times(
    run: Served, draws: list[_Draw], count: int, rate: float
) -> tuple[Seconds, str] | None:
    """The draw that the listed TTFTs point to, or else the likeliest that fits the duration."""
    if not run.duration:
        return None
    typical_ms = run.figures.get("mean_e2e_latency_ms", 1e3 * run.duration)
    longest_s = _LONGEST_OVER_P99 * run.figures.get("p99_e2e_latency_ms", 3 * typical_ms) / 1e3
    if run.max_concurrency:  # latency leaves out the wait for a free client
        longest_s = run.duration
    fits = []
    for draw in draws:
        gaps = draw.random.exponential(1 / rate, count - 1) + _OVERSLEEP_S
        if 0 < run.duration - gaps.sum() <= longest_s:
            fits.append((_evidence(run, gaps), draw.seed, np.concatenate(([0], np.cumsum(gaps)))))
    if not fits:
        return None
    evidence, seed, times = max(fits, key=lambda fit: fit[0])
    if evidence >= _SURE_DEVIATIONS:
        return times, f"times are the client's own draw, with seed {seed}, as its TTFTs show"
    _, seed, times = fits[0]
    return times, f"times are drawn as the client would with seed {seed}, which fits the duration"


def _evidence(run: Served, gaps: Seconds) -> float:
    """In standard deviations. Requests that come close together delay each other's first token."""
    ttfts = np.array(run.ttfts or [0])
    if len(ttfts) != len(gaps) + 1 or len(ttfts) < 3 or not np.median(ttfts) or not ttfts.std():
        return 0
    crowding = np.convolve(1 / (1 + gaps / np.median(ttfts)), [1, 1])  # by both neighbours
    return float(np.corrcoef(crowding, ttfts)[0, 1] * sqrt(len(ttfts)))


def _caveats(run: Served, keys: WorkloadKeys) -> Iterator[str]:
    sent = len(run.output_lens or ()) or run.num_prompts or run.completed
    if sent > run.completed:
        yield f"{sent - run.completed:,} of {sent:,} requests failed in that run, and are left out"
    if run.request_rate is None:
        yield "the file gives no request rate, so workload.rate_per_s and max_concurrency stand in"
    if run.request_rate == "trace" or (run.ramp_up_strategy and not run.start_times):
        yield "the file does not hold the trace or ramp that its run followed; use --trace"
    if "prefix" in (run.dataset_name or "") and not keys.prefix_tokens:
        yield "the file does not say what prompts share; set workload.prefix_tokens and prefixes"
    if (run.accept_length or 0) > 1:
        yield f"that server decoded speculatively, with an accept length of {run.accept_length:.2f}"
