"""Prometheus metrics, under SGLang's names."""

from collections import Counter as Counts
from collections.abc import Iterator
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pdsim.core import events
from pdsim.core.events import Event
from pdsim.core.queues import (
    DECODE_PREALLOC,
    DECODE_RETRACTED,
    DECODE_RUNNING,
    DECODE_TRANSFER,
    DECODE_WAITING,
    PREFILL_BOOTSTRAP,
    PREFILL_FORWARD,
    PREFILL_INFLIGHT,
    PREFILL_WAITING,
)
from pdsim.core.request import request_of
from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.prefill import PrefillScheduler
from pdsim.scenario.deployment import Deployment
from pdsim.serve.cluster import Cluster
from pdsim.serve.tickets import Ticket, Worker

_SECONDS = [float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 2, 4, 6, 8)]
_LABELS = ("model_name", "engine_type", "replica", "tp_rank", "pp_rank", "dp_rank")
_GAUGES = {
    "num_running_reqs": "Requests in the running batch.",
    "num_queue_reqs": "Requests in the waiting queue.",
    "num_prefill_prealloc_queue_reqs": "Requests in prefill's bootstrap queue.",
    "num_prefill_inflight_queue_reqs": "Requests whose KV is being sent.",
    "num_decode_prealloc_queue_reqs": "Requests that wait for decode to allocate.",
    "num_decode_transfer_queue_reqs": "Requests that wait for their KV.",
    "num_retracted_reqs": "Requests that are retracted now.",
    "num_used_tokens": "KV tokens that are neither free nor evictable.",
    "token_usage": "The used share of the KV pool.",
    "gen_throughput": "Tokens generated in the last whole second.",
    "cache_hit_rate": "The share of prompt tokens that were cached, since the start.",
}
_QUEUES = {
    "num_queue_reqs": (PREFILL_WAITING, DECODE_WAITING),
    "num_prefill_prealloc_queue_reqs": (PREFILL_BOOTSTRAP,),
    "num_prefill_inflight_queue_reqs": (PREFILL_INFLIGHT,),
    "num_decode_prealloc_queue_reqs": (DECODE_PREALLOC,),
    "num_decode_transfer_queue_reqs": (DECODE_TRANSFER,),
    "num_retracted_reqs": (DECODE_RETRACTED,),
    "num_running_reqs": (PREFILL_FORWARD, DECODE_RUNNING),
}


class Tally:
    """What a scheduler's state does not show, by node. An observer."""

    def __init__(self, deployment: Deployment) -> None:
        self.prompt_tokens: Counts[int] = Counts()
        self.cached_tokens: Counts[int] = Counts()
        self._leaders = {place.node for place in deployment.places if place.is_leader}
        self._lengths: dict[int, int] = {}  # by request
        self._prefills: dict[int, int] = {}  # the node of each rid, until its first token
        self._generated: dict[int, Counts[int]] = {}  # by second

    def __call__(self, at_ns: int, node: int, event: Event) -> None:
        if isinstance(event, events.Streamed):
            second = at_ns // 10**9
            if second not in self._generated:
                self._generated = {second - 1: self.generated(at_ns), second: Counts()}
            self._generated[second][node] += len(event.rids)
        elif isinstance(event, events.Submitted):
            self._lengths[event.request.id] = event.request.input_tokens
        elif isinstance(event, events.Moved) and event.queue == PREFILL_FORWARD:
            if node in self._leaders and request_of(event.rid) in self._lengths:
                self._prefills[event.rid] = node
        elif isinstance(event, events.FirstToken):
            length = self._lengths.get(request_of(event.rid))
            if length and (prefill := self._prefills.pop(event.rid, None)):
                self.prompt_tokens[prefill] += length
                self.cached_tokens[prefill] += event.cached_tokens
        elif isinstance(event, events.Resolved):
            self._prefills.pop(event.rid, None)
            self._lengths.pop(request_of(event.rid), None)

    def generated(self, now_ns: int) -> Counts[int]:
        return self._generated.get(now_ns // 10**9 - 1, Counts())


class _Gauges(Collector):
    def __init__(self, cluster: Cluster, tally: Tally, endpoint: Worker | None) -> None:
        self._cluster = cluster
        self._tally = tally
        self._workers = set(cluster.workers_behind(endpoint))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        cluster, tally = self._cluster, self._tally
        families = {
            name: GaugeMetricFamily(f"sglang:{name}", meaning, labels=_LABELS)
            for name, meaning in _GAUGES.items()
        }
        for node, scheduler in cluster.world.schedulers.items():
            place = scheduler.place
            if not place.is_leader or (place.role, place.replica) not in self._workers:
                continue
            if isinstance(scheduler, DecodeScheduler):
                used = scheduler.pool_tokens - scheduler.memory.free_tokens()
            else:
                assert isinstance(scheduler, PrefillScheduler)
                used = scheduler.pool_tokens - scheduler.batcher.available_tokens()
            queued = Counts(req.queue for req in scheduler.requests.values())
            values = {
                **{name: sum(queued[each] for each in queues) for name, queues in _QUEUES.items()},
                "num_used_tokens": used,
                "token_usage": used / scheduler.pool_tokens,
                "gen_throughput": tally.generated(cluster.pacer.now_ns)[node],
                "cache_hit_rate": tally.cached_tokens[node] / (tally.prompt_tokens[node] or 1),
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
