"""What each attention group holds now, which the gauges and a router's polls both report."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pdsim.core import queues
from pdsim.core.errors import InputError
from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.prefill import PrefillScheduler
from pdsim.scenario.topology import Place
from pdsim.serve.cluster import Cluster
from pdsim.serve.tally import Tally
from pdsim.serve.tickets import Worker

RUNNING = (queues.PREFILL_FORWARD, queues.DECODE_RUNNING)
WAITING = (queues.PREFILL_WAITING, queues.DECODE_WAITING)
DISAGGREGATION_QUEUES = {
    "prefill_bootstrap_queue_reqs": queues.PREFILL_BOOTSTRAP,
    "prefill_inflight_queue_reqs": queues.PREFILL_INFLIGHT,
    "decode_prealloc_queue_reqs": queues.DECODE_PREALLOC,
    "decode_transfer_queue_reqs": queues.DECODE_TRANSFER,
}
_WITHOUT_PAGES = (
    queues.PREFILL_BOOTSTRAP,
    queues.PREFILL_WAITING,
    queues.DECODE_PREALLOC,
    queues.DECODE_RETRACTED,
)
_WITHOUT_KV = (queues.DECODE_PREALLOC, queues.DECODE_TRANSFER)
_NOT_YET_RUNNING = {*WAITING, *_WITHOUT_PAGES, *_WITHOUT_KV}
_SECTIONS = {"core", "memory", "spec", "lora", "disagg", "queues", "all"}

Json = dict[str, Any]


@dataclass(frozen=True)
class Load:
    place: Place
    requests: Counter[str]  # by queue
    tokens: Counter[str]
    used_tokens: int
    pool_tokens: int
    max_running: int
    generated_tokens: int  # in the last whole second
    cache_hit_rate: float

    def count(self, *names: str) -> int:
        return sum(self.requests[name] for name in names)

    @property
    def total_tokens(self) -> int:
        """Those in the pool, and those of the requests that still wait for pages."""
        return self.used_tokens + sum(self.tokens[name] for name in _WITHOUT_PAGES)


def loads_of(cluster: Cluster, tally: Tally, endpoint: Worker | None) -> Iterator[Load]:
    workers = set(cluster.workers_behind(endpoint))
    for node, scheduler in cluster.world.schedulers.items():
        place = scheduler.place
        if not place.is_leader or (place.role, place.replica) not in workers:
            continue
        if isinstance(scheduler, DecodeScheduler):
            free_tokens = scheduler.memory.free_tokens()
        else:
            assert isinstance(scheduler, PrefillScheduler)
            free_tokens = scheduler.batcher.available_tokens()
        requests, tokens = Counter[str](), Counter[str]()
        for req in scheduler.requests.values():
            requests[req.queue] += 1
            tokens[req.queue] += max(req.input_tokens, req.kv_tokens)
        yield Load(
            place,
            requests,
            tokens,
            used_tokens=scheduler.pool_tokens - free_tokens,
            pool_tokens=scheduler.pool_tokens,
            max_running=cluster.deployment.capacities[place.role].max_running,
            generated_tokens=tally.generated(cluster.pacer.now_ns)[node],
            cache_hit_rate=tally.cached_tokens[node] / (tally.prompt_tokens[node] or 1),
        )


def short_loads(loads: list[Load]) -> list[Json]:
    """The answer to `/get_load`."""
    return [
        {
            "dp_rank": rank,
            "num_reqs": load.count(*RUNNING, *_NOT_YET_RUNNING),
            "num_waiting_reqs": load.count(*_NOT_YET_RUNNING),
            "num_tokens": load.total_tokens,
        }
        for rank, load in enumerate(loads)
    ]


def full_loads(loads: list[Load], include: str, dp_rank: str | None) -> Json:
    """The answer to `/v1/loads`. `include` and `dp_rank` are its query's."""
    sections = {name.strip() for name in include.split(",")}
    if not sections <= _SECTIONS:
        raise InputError(f"`include` takes {', '.join(sorted(_SECTIONS))}")
    if dp_rank is not None and dp_rank not in map(str, range(len(loads))):
        raise InputError(f"`dp_rank` must be from 0 to {len(loads) - 1}")
    listed = [
        {"dp_rank": rank} | _core(load) | _sections(load, sections)
        for rank, load in enumerate(loads)
        if dp_rank in (None, str(rank))
    ]
    # SGLang 1.0 dropped `aggregate`, which sglang-router still reads.
    aggregate = {"total_tokens": sum(entry["num_total_tokens"] for entry in listed)}
    return {"timestamp": datetime.now(UTC).isoformat(), "loads": listed, "aggregate": aggregate}


def _core(load: Load) -> Json:
    to_prefill = load.tokens[queues.PREFILL_BOOTSTRAP] + load.tokens[queues.PREFILL_WAITING]
    return {
        "num_running_reqs": load.count(*RUNNING),
        "num_waiting_reqs": load.count(*_NOT_YET_RUNNING),
        "num_waiting_uncached_tokens": round(to_prefill * (1 - load.cache_hit_rate)),
        "num_used_tokens": load.used_tokens,
        "num_total_tokens": load.total_tokens,
        "num_active_tokens": load.total_tokens - sum(load.tokens[name] for name in _WITHOUT_KV),
        "max_total_num_tokens": load.pool_tokens,
        "max_running_requests": load.max_running,
        "token_usage": load.used_tokens / load.pool_tokens,
        "gen_throughput": float(load.generated_tokens),
        "cache_hit_rate": load.cache_hit_rate,
    }


def _sections(load: Load, names: set[str]) -> Json:
    sections: Json = {}
    retracted = load.count(queues.DECODE_RETRACTED)
    if names & {"disagg", "all"}:
        counts = {name: load.count(queue) for name, queue in DISAGGREGATION_QUEUES.items()}
        counts["decode_retracted_queue_reqs"] = retracted
        sections["disaggregation"] = {"mode": load.place.role, **counts}
    if names & {"queues", "all"}:
        waiting = load.count(*WAITING)
        sections["queues"] = {"waiting": waiting, "grammar": 0, "paused": 0, "retracted": retracted}
    return sections
