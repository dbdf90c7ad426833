"""The figures that a result has for each feature of the scheduler that is on."""

from pdsim.core.result import RequestRecord
from pdsim.judge.ledger import Ledger
from pdsim.judge.summary import summary_of
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.features import Feature

_COUNTS: dict[Feature, str] = {
    "decode_cache": "decode_cached_tokens",
    "host_tier": "host_cached_tokens",
    "lora": "adapter_loads",
    "priority": "preemptions",
}


def feature_figures(
    deployment: Deployment, ledger: Ledger, records: list[RequestRecord]
) -> dict[str, float]:
    features, counts = deployment.features, ledger.counts
    figures: dict[str, float] = {
        name: counts[name] for on, name in _COUNTS.items() if on in features
    }
    if steps := counts["verified_rows"]:
        stepped = sum(record.output_tokens - 1 for record in records if record.output_tokens)
        figures["accept_length"] = stepped / steps
    waits_ns: dict[int, list[float]] = {}
    for record in records if "priority" in features else ():
        if record.outcome == "completed":
            priority = ledger.priorities.get(record.id, 0)
            waits_ns.setdefault(priority, []).append(record.first_token_ns - record.arrived_ns)
    for priority in sorted(waits_ns, reverse=True):
        if summary := summary_of(waits_ns[priority]):
            figures[f"priority_{priority}_median_ttft_ms"] = summary.median_ms
            figures[f"priority_{priority}_p99_ttft_ms"] = summary.p99_ms
    return figures
