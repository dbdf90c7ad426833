"""Prometheus metrics, under SGLang's names."""

from collections.abc import Iterator
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pdsim.core.queues import (
    DECODE_RETRACTED,
    PREFILL_BOOTSTRAP,
)
from pdsim.serve.cluster import Cluster
from pdsim.serve.loads import DISAGGREGATION_QUEUES, RUNNING, WAITING, loads_of
from pdsim.serve.tally import Tally
from pdsim.serve.tickets import Ticket, Worker

_SECONDS = [float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 2, 4, 6, 8)]
_LABELS = ("model_name", "engine_type", "replica", "tp_rank", "pp_rank", "dp_rank")
_GAUGES = {
    "num_running_reqs": "Requests in the running batch.",
    "num_queue_reqs": "Requests in the waiting queue.",
    "num_prefill_bootstrap_queue_reqs": "Requests in prefill's bootstrap queue.",
    "num_prefill_prealloc_queue_reqs": "The same, under its name in older releases of SGLang.",
    "num_prefill_inflight_queue_reqs": "Requests whose KV is being sent.",
    "num_decode_prealloc_queue_reqs": "Requests that wait for decode to allocate.",
    "num_decode_transfer_queue_reqs": "Requests that wait for their KV.",
    "num_retracted_reqs": "Requests that are retracted now.",
    "num_used_tokens": "KV tokens that are neither free nor evictable.",
    "token_usage": "The used share of the KV pool.",
    "gen_throughput": "Tokens generated in the last whole second.",
    "cache_hit_rate": "The share of prompt tokens that were cached, since the start.",
}


class _Gauges(Collector):
    def __init__(self, cluster: Cluster, tally: Tally, endpoint: Worker | None) -> None:
        self._cluster, self._tally, self._endpoint = cluster, tally, endpoint

    def collect(self) -> Iterator[GaugeMetricFamily]:
        cluster = self._cluster
        families = {
            name: GaugeMetricFamily(f"sglang:{name}", meaning, labels=_LABELS)
            for name, meaning in _GAUGES.items()
        }
        for load in loads_of(cluster, self._tally, self._endpoint):
            place = load.place
            values = {
                **{f"num_{name}": load.count(each) for name, each in DISAGGREGATION_QUEUES.items()},
                "num_prefill_prealloc_queue_reqs": load.count(PREFILL_BOOTSTRAP),
                "num_running_reqs": load.count(*RUNNING),
                "num_queue_reqs": load.count(*WAITING),
                "num_retracted_reqs": load.count(DECODE_RETRACTED),
                "num_used_tokens": load.used_tokens,
                "token_usage": load.used_tokens / load.pool_tokens,
                "gen_throughput": load.generated_tokens,
                "cache_hit_rate": load.cache_hit_rate,
            }
            ranks = (place.replica, place.tp_rank, place.pp_rank, place.dp_rank)
            for name, value in values.items():
                labels = [cluster.deployment.model.name, place.role, *map(str, ranks)]
                families[name].add_metric(labels, value)
        yield from families.values()
        meaning = "How far the simulation is behind the wall clock."
        yield GaugeMetricFamily("pdsim:lag_seconds", meaning, cluster.pacer.lag_ns / 1e9)


class Metrics:
    """One endpoint's. Its latencies are by the wall clock, as its handlers saw them."""

    def __init__(self, cluster: Cluster, tally: Tally, endpoint: Worker | None) -> None:
        registry = self._registry = CollectorRegistry()
        registry.register(_Gauges(cluster, tally, endpoint))
        model = cluster.deployment.model.name

        def counter(name: str, meaning: str) -> Counter:
            family = Counter(f"sglang:{name}_total", meaning, ["model_name"], registry=registry)
            return family.labels(model)

        def histogram(name: str, meaning: str) -> Histogram:
            name = f"sglang:{name}_seconds"
            family = Histogram(name, meaning, ["model_name"], registry=registry, buckets=_SECONDS)
            return family.labels(model)

        self._requests = counter("num_requests", "Completed requests.")
        self._aborted = counter("num_aborted_requests", "Aborted requests.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of completed requests.")
        self._cached_tokens = counter("cached_tokens", "Those that the prefix cache had.")
        self._new_tokens = counter("generation_tokens", "Output tokens of completed requests.")
        self._ttft = histogram("time_to_first_token", "From the request to its first token.")
        self._itl = histogram("inter_token_latency", "From one token to the next.")
        self._e2e = histogram("e2e_request_latency", "From the request to its last token.")

    def on_tokens(self, sent: int, fresh: int, waited_s: float) -> None:
        if not sent:
            self._ttft.observe(waited_s)
            return
        for _ in range(fresh):
            self._itl.observe(waited_s / fresh)

    def on_end(self, ticket: Ticket, started_s: float) -> None:
        for stream in ticket.streams:
            if stream.outcome in (None, "aborted"):
                self._aborted.inc()
            elif stream.outcome == "completed":
                self._requests.inc()
                self._prompt_tokens.inc(len(ticket.ask.token_ids))
                self._cached_tokens.inc(stream.cached_tokens)
                self._new_tokens.inc(len(stream.tokens))
                self._e2e.observe(monotonic() - started_s)

    def text(self) -> bytes:
        return generate_latest(self._registry)
