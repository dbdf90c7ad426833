"""`pdsim check`: the scenario as given, and then its probes."""

from msgspec.structs import replace

from pdsim.patches.protocols import load_model, pieces_not_run
from pdsim.protocols.probes import plan_probes
from pdsim.protocols.results import CheckResult
from pdsim.scenario.allreduce import AllReduceScenario
from pdsim.scenario.protocol_keys import ProtocolScenario
from pdsim.search.exhaustive.kernels import check_kernels
from pdsim.search.exhaustive.passes import check_model
from pdsim.search.exhaustive.search import OnProgress

__all__ = ["check_model", "check_protocol"]


def check_protocol(
    scenario: ProtocolScenario, on_progress: OnProgress | None = None
) -> tuple[CheckResult, ProtocolScenario | None]:
    """The result, and the counterexample as a scenario that `run` replays."""
    if isinstance(scenario, AllReduceScenario) and scenario.kernels:
        return check_kernels(scenario, on_progress)
    model = load_model(scenario)
    result, counterexample = check_model(model, on_progress)
    probes, not_exercised = plan_probes(scenario)
    for probe in probes:
        if result.verdict != "ok":
            break
        probed, counterexample = check_model(load_model(probe.scenario), on_progress)
        result.states += probed.states
        result.seconds = round(result.seconds + probed.seconds, 3)
        if probed.finding or probed.interrupted:
            result = replace(probed, states=result.states, seconds=result.seconds)
            result.notes.insert(0, f"The scenario passes as given. {probe.reason}")
        elif probed.verdict == "ok":
            result.bounds += f"; also with {probe.changes}"
        else:
            not_exercised.append(f"{probe.purpose}: with {probe.changes} a limit was passed")
    if not result.finding:
        idle, unused = pieces_not_run(model)
        result.not_exercised = [*idle, *not_exercised]
        if unused:
            result.verdict = "inconclusive"
    return result, counterexample
