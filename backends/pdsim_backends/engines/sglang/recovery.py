"""Goes on past a stall: SGLang has stalls of its own, behind which a branch's bug could hide."""

from pdsim.core.findings import Finding
from pdsim.core.request import rid_label
from pdsim.judge.judge import Judge
from pdsim.sim.run import Driver


def look_past_a_stall(driver: Driver, judge: Judge) -> None:
    """Changes the finding if something worse follows, or if SGLang fails to recover."""
    first, stalled_ns = judge.finding, judge.clock()
    if not (first and first.verdict == "stall"):
        return
    while (later := judge.finding) and later.verdict == "stall":
        if later.requests and judge.ledger.records[later.requests[0]].arrived_ns > stalled_ns:
            judge.finding = _as_a_repeat(first, later)
            return
        judge.finding = None
        driver.run()
    if not later or later.verdict == "inconclusive" or later.mechanism.endswith("leaks rooms"):
        judge.finding = first


def _as_a_repeat(first: Finding, later: Finding) -> Finding:
    earlier = ", ".join(map(rid_label, first.requests))
    later.details.insert(0, f"it arrived only after {earlier} had stalled: {first.summary}")
    later.mechanism = f"after one stall, {later.mechanism}"
    return later
