"""Whether a finding in simulation shows in SGLang too, and goes away there without its trigger."""

from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.findings import Finding, Verdict
from pdsim.core.request import rid_label
from pdsim.core.result import Result, RunOptions
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.scenario.sglang import obstacles
from pdsim.search.shrink import is_same_bug
from pdsim.study.sglang.runs import run_on

Status = Literal["confirmed", "not reproduced", "cannot be expressed"]


class Confirmation(Struct, kw_only=True):
    schema: int = 1
    kind: Literal["confirmation"] = "confirmation"
    status: Status
    reason: str
    verdict: Verdict  # SGLang's, or inconclusive if it did not run or the control was not clean
    finding: Finding | None = None  # on SGLang
    simulated: Finding
    control: str | None = None  # how it differs from the scenario
    control_result: Result | None = None
    notes: list[str] = []


def confirm(
    scenario: Scenario, options: RunOptions, on_step: Callable[[str], None] = lambda step: None
) -> Confirmation:
    simulated = _simulate(scenario)
    if simulated is None or simulated.verdict == "inconclusive":
        raise InputError(
            "the simulator finds nothing in this scenario, so there is nothing to confirm; "
            "give a counterexample from `pdsim fuzz`, or use `pdsim run --backend sglang`"
        )
    scenario, notes = _fit(scenario, simulated)
    found = obstacles(resolve(scenario))
    control = None if found else next((c for c in _controls(scenario) if not _simulate(c[1])), None)
    if control is None:
        reason = "; ".join(found) or "it has no control: the finding stays, whatever is taken away"
        return Confirmation(
            status="cannot be expressed", reason=reason, verdict="inconclusive", simulated=simulated
        )

    on_step("running the scenario on SGLang")
    real = run_on("sglang", scenario, options).result
    on_step(f"running the control on SGLang: {control[0]}")
    control_result = run_on("sglang", control[1], options).result
    status: Status = "not reproduced"
    verdict = real.verdict
    if fault := control_result.finding:
        reason = f"the control is not clean: {fault.verdict}: {fault.summary}"
        verdict = "inconclusive"
    elif not (reason := symptom_difference(simulated, real.finding)):
        status, reason = "confirmed", f"SGLang shows the same {verdict}, and none {control[0]}"
    return Confirmation(
        status=status,
        reason=reason,
        verdict=verdict,
        finding=real.finding,
        simulated=simulated,
        control=control[0],
        control_result=control_result,
        notes=notes + real.notes,
    )


def symptom_difference(simulated: Finding, real: Finding | None) -> str:
    """Empty if they are the same symptom in the same request, or for a crash on the same rank."""
    if real is None:
        return f"SGLang's verdict is ok, not {simulated.verdict}"
    if real.verdict != simulated.verdict:
        return f"SGLang's verdict is {real.verdict}, not {simulated.verdict}"
    if real.verdict == "crash":
        ranks = [finding.summary.partition(" ")[0] for finding in (real, simulated)]
        return "" if ranks[0] == ranks[1] else "{} crashes, not {}".format(*ranks)
    if real.requests[:1] != simulated.requests[:1]:
        hit = [
            rid_label(each.requests[0]) if each.requests else "none" for each in (real, simulated)
        ]
        return "it hits {} on SGLang, not {}".format(*hit)
    if real.verdict == "corruption":  # the simulator sees the wrong read, SGLang the wrong token
        return ""
    # A failure's message is in each one's own words.
    kinds = [finding.mechanism.partition("no fault: ")[0] for finding in (real, simulated)]
    if kinds[0] == kinds[1] or is_same_bug(simulated, real):
        return ""
    return "SGLang's {} is {!r}, not {!r}".format(real.verdict, *kinds)


def _simulate(scenario: Scenario) -> Finding | None:
    return run_on("sim", scenario).result.finding


def _fit(scenario: Scenario, simulated: Finding) -> tuple[Scenario, list[str]]:
    """With the toy model and pages of one token, if the finding does not depend on either."""
    deployment, changes = resolve(scenario), {}
    if not deployment.model.is_toy or deployment.model.is_mla:
        changes["model"] = "toy"
    if scenario.page_size != 1:
        changes["page_size"] = "1"
    if not changes:
        return scenario, []
    fitted = replace(scenario, model=changes.get("model", scenario.model), page_size=1)
    try:
        if symptom_difference(simulated, _simulate(fitted)):
            return scenario, []
    except InputError:
        return scenario, []
    told = " and ".join(f"{key}: {value}" for key, value in changes.items())
    return fitted, [f"it ran with {told}, with which the simulator finds the same"]


def _controls(scenario: Scenario) -> Iterator[tuple[str, Scenario]]:
    """Each takes away more than the last. A finding that needs no fault needs a tight limit."""
    faults = scenario.faults
    calm = replace(scenario, faults=())
    if faults:
        yield "without the fault" + "s" * (len(faults) > 1), calm
    without = "without faults and " * bool(faults)
    roomy = replace(calm, decode=replace(calm.decode, max_total_tokens=None))
    yield f"{without}with room in decode's pool", roomy
    unlimited = {"max_total_tokens": None, "max_running_requests": None}
    prefill, decode = replace(calm.prefill, **unlimited), replace(calm.decode, **unlimited)
    yield f"{without}with room on both sides", replace(calm, prefill=prefill, decode=decode)
