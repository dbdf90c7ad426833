"""Holds one simulated run against the objectives."""

from collections import Counter
from math import ceil

from pdsim.core.life_cycle import LifeCycle
from pdsim.core.result import RequestRecord, Run
from pdsim.judge.summary import ttft_breakdown
from pdsim.study.sweep.result import Objectives, Probe

_HOPELESS = 1e6  # the strain of a request that did not complete


def judge_run(
    run: Run, objectives: Objectives, rate_per_s: float, overrides: list[str], is_short: bool
) -> Probe:
    records, finding = run.requests, run.result.finding
    done = [record for record in records if record.outcome == "completed"]
    strains = [_strain(record, objectives) for record in records]
    missed = [record for record, strain in zip(records, strains, strict=True) if strain > 1]
    share = objectives.attainment_percent / 100
    strain = _HOPELESS if finding else _percentile(strains, share) or 0
    return Probe(
        rate_per_s=rate_per_s,
        requests=run.result.submitted,
        overrides=overrides,
        is_short=is_short,
        attainment_percent=100 - 100 * len(missed) / max(1, len(records)),
        strain=strain,
        ttft_ms=_percentile([record.ttft_ms for record in done], share),
        tpot_ms=_percentile([each.tpot_ms for each in done if each.output_tokens > 1], share),
        median_tpot_ms=run.result.median_tpot_ms,
        limit=finding.verdict
        if finding
        else _limit(missed, objectives, run.life_cycle)
        if strain > 1
        else None,
        finding=finding,
        notes=run.result.notes,
    )


def _limit(missed: list[RequestRecord], objectives: Objectives, life_cycle: LifeCycle) -> str:
    """What most of them missed by. For TTFT, the stage in which they spent longest."""

    def cause(record: RequestRecord) -> str:
        if record.outcome != "completed":
            return record.outcome
        if record.ttft_ms / objectives.ttft_ms >= record.tpot_ms / objectives.tpot_ms:
            return "ttft"
        return "decode_retracted" if record.retractions else "decode_running"

    [(commonest, _)] = Counter(map(cause, missed)).most_common(1)
    if commonest != "ttft":
        return commonest
    late = [record for record in missed if cause(record) == "ttft"]
    stages_ms = ttft_breakdown(late, life_cycle)
    return max(stages_ms, key=stages_ms.__getitem__)


def _strain(record: RequestRecord, objectives: Objectives) -> float:
    if record.outcome != "completed":
        return _HOPELESS
    return max(record.ttft_ms / objectives.ttft_ms, record.tpot_ms / objectives.tpot_ms)


def _percentile(values: list[float], share: float) -> float | None:
    """The least value that at least this share of them do not exceed."""
    return sorted(values)[max(0, ceil(len(values) * share - 1e-9) - 1)] if values else None
