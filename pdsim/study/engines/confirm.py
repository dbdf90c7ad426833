"""Whether a finding shows over an engine's real transport, and goes away without its trigger."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from pdsim.backends.engines import Engine, open_engine, simulated_profile, unused_keys, what_ran
from pdsim.core.errors import InputError
from pdsim.core.findings import Finding, Verdict
from pdsim.core.problems import BadKey
from pdsim.core.request import rid_label
from pdsim.core.result import Result, RunOptions
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.search.shrink import is_same_bug
from pdsim.study.engines.runs import run_on

Status = Literal["confirmed", "not reproduced", "cannot be expressed"]

_NOTHING_SIMULATED = "the simulator finds nothing in this scenario"


class Confirmation(Struct, kw_only=True):
    schema: int = 1
    kind: Literal["confirmation"] = "confirmation"
    status: Status
    reason: str
    verdict: Verdict  # the engine's, or inconclusive if it did not run or the control was not clean
    finding: Finding | None = None  # on the engine
    simulated: Finding  # in the simulator, or on the engine with its libraries in memory
    control: str | None = None  # how it differs from the scenario
    control_result: Result | None = None
    notes: list[str] = []
    engine: str = "SGLang"  # the only one, in a result that does not say
    version: str | None = None
    transport: str | None = None
    reproducer: str | None = None


@dataclass
class Confirmed:
    confirmation: Confirmation
    scenario: Scenario  # as the engine was given it
    quick_transport: str = ""  # the one that needs the least


def confirm(
    scenario: Scenario,
    options: RunOptions,
    on_step: Callable[[str], None] = lambda step: None,
    backend: str = "sglang",
) -> Confirmation:
    return run_confirmation(backend, scenario, options, on_step).confirmation


def run_confirmation(
    backend: str, scenario: Scenario, options: RunOptions, on_step: Callable[[str], None]
) -> Confirmed:
    simulated = None if unused_keys("sim", scenario) else _try_to_simulate(scenario)
    notes: list[str] = []
    if simulated:
        scenario, notes = _fit(scenario, simulated)
    with ExitStack() as stack:
        try:
            engine = stack.enter_context(open_engine(backend, scenario, options, "confirm"))
        except InputError as error:
            # No use in installing it for a scenario that it cannot run.
            profile = simulated_profile(backend)
            if not simulated:
                why = f"{_NOTHING_SIMULATED}, so without the engine there is nothing to confirm"
                raise InputError(f"{why}: {error}") from None
            if not (profile and (found := profile.obstacles(resolve(scenario)))):
                raise
            return _inexpressible(profile.title, scenario, simulated, "; ".join(found))
        notes += engine.vet()
        predict: Callable[[Scenario], Finding | None] = _simulate
        if not simulated:
            predict = _predictor(engine.as_searched())
            on_step(f"running the scenario on {engine.title}, with its libraries in memory")
            simulated = predict(scenario)
        if not simulated or simulated.verdict == "inconclusive":
            raise InputError(
                f"{_NOTHING_SIMULATED}, nor does {engine.title} in memory, so there is nothing to "
                "confirm; give a counterexample from `pdsim fuzz`"
            )
        if found := engine.profile.obstacles(resolve(scenario)):
            return _inexpressible(engine.title, scenario, simulated, "; ".join(found))
        control = next((each for each in _controls(scenario) if not predict(each[1])), None)
        if control is None and predict is _simulate:
            reason = "it has no control: the finding stays, whatever is taken away"
            return _inexpressible(engine.title, scenario, simulated, reason)
        confirmation = _compare(engine, scenario, simulated, control, options.engine_logs, on_step)
        confirmation.notes = [*notes, what_ran(engine), *confirmation.notes]
        return Confirmed(confirmation, scenario, engine.as_searched().transport)


def _compare(
    engine: Engine,
    scenario: Scenario,
    simulated: Finding,
    control: tuple[str, Scenario] | None,
    logs: str | None,
    on_step: Callable[[str], None],
) -> Confirmation:
    title = engine.title
    on_step(f"running the scenario on {title}, over {engine.transport}")
    real = engine.execute(scenario, is_fresh=True, logs=logs).run.result
    control_result = None
    if control:
        on_step(f"running the control on {title}: {control[0]}")
        control_result = engine.execute(control[1], is_fresh=True).run.result
    status: Status = "not reproduced"
    verdict = real.verdict
    if control_result and (fault := control_result.finding):
        reason = f"the control is not clean: {fault.verdict}: {fault.summary}"
        verdict = "inconclusive"
    elif not (reason := symptom_difference(simulated, real.finding, title)):
        otherwise = f"and none {control[0]}" if control else "whatever is taken away"
        status, reason = "confirmed", f"{title} shows the same {verdict}, {otherwise}"
    return Confirmation(
        status=status,
        reason=reason,
        verdict=verdict,
        finding=real.finding,
        simulated=simulated,
        control=control[0] if control else None,
        control_result=control_result,
        notes=real.notes,
        engine=title,
        version=engine.version,
        transport=engine.transport,
    )


def _inexpressible(title: str, scenario: Scenario, simulated: Finding, reason: str) -> Confirmed:
    confirmation = Confirmation(
        status="cannot be expressed",
        reason=reason,
        verdict="inconclusive",
        simulated=simulated,
        engine=title,
    )
    return Confirmed(confirmation, scenario)


def symptom_difference(simulated: Finding, real: Finding | None, title: str = "SGLang") -> str:
    """Empty if they are the same symptom in the same request, or for a crash on the same rank."""
    if real is None:
        return f"{title}'s verdict is ok, not {simulated.verdict}"
    if real.verdict != simulated.verdict:
        return f"{title}'s verdict is {real.verdict}, not {simulated.verdict}"
    if real.verdict == "crash":
        ranks = [finding.summary.partition(" ")[0] for finding in (real, simulated)]
        return "" if ranks[0] == ranks[1] else "{} crashes, not {}".format(*ranks)
    if real.requests[:1] != simulated.requests[:1]:
        ours, theirs = (
            rid_label(each.requests[0]) if each.requests else "none" for each in (real, simulated)
        )
        return f"it hits {ours} on {title}, not {theirs}"
    if real.verdict == "corruption":  # the simulator sees the wrong read, an engine the wrong token
        return ""
    # A failure's message is in each one's own words.
    kinds = [finding.mechanism.partition("no fault: ")[0] for finding in (real, simulated)]
    if kinds[0] == kinds[1] or is_same_bug(simulated, real):
        return ""
    return f"{title}'s {real.verdict} is {kinds[0]!r}, not {kinds[1]!r}"


def _simulate(scenario: Scenario) -> Finding | None:
    return run_on("sim", scenario).result.finding


def _try_to_simulate(scenario: Scenario) -> Finding | None:
    try:
        finding = _simulate(scenario)
    except BadKey:  # it names one of the engine's own queues or messages
        return None
    return finding if finding and finding.verdict != "inconclusive" else None


def _predictor(engine: Engine) -> Callable[[Scenario], Finding | None]:
    return lambda scenario: engine.execute(scenario, is_fresh=True).run.result.finding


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
