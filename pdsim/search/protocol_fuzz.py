"""`pdsim fuzz` for a flag protocol: for sizes that are too large to check.

Hypothesis draws a seed and a few delays before each run, and shrinks them after a finding.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from hypothesis import HealthCheck, Phase, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample
from msgspec.structs import replace

from pdsim.core.findings import Finding, Verdict
from pdsim.patches.protocols import load_model
from pdsim.protocols.cursor import OutOfBudgetError
from pdsim.scenario.protocol_keys import Delay, Latency, ProtocolScenario
from pdsim.sim.protocol import Simulation, run_protocol

_BATCH_EXAMPLES = 200
_MOST_DELAYS = 5
# In store latencies: none, enough to swap two steps, and enough for peers to run whole calls ahead.
_DELAY_SCALES = (0, 3, 30, 300)

Disturbance = tuple[int, Latency, tuple[Delay, ...]]


@dataclass
class Campaign:
    verdict: Verdict = "ok"
    finding: Finding | None = None
    executions: int = 0  # shrinking included
    counterexample: ProtocolScenario | None = None


def fuzz_protocol(
    scenario: ProtocolScenario,
    *,
    seconds: float | None,
    examples: int | None,
    on_progress: Callable[[int, int | None], None] | None = None,
) -> Campaign:
    """Stops at the first limit that it reaches. A finding is shrunk past both."""
    deadline_s = time.monotonic() + (float("inf") if seconds is None else seconds)
    scenario = replace(scenario, schedule=())
    model = load_model(scenario)
    campaign = Campaign()

    def is_spent() -> bool:
        return campaign.executions == examples or time.monotonic() > deadline_s

    def disturbed(disturbance: Disturbance) -> ProtocolScenario:
        return replace(scenario, seed=disturbance[0], latency=disturbance[1], delays=disturbance[2])

    def fails(disturbance: Disturbance) -> bool:
        if campaign.finding is None and is_spent():
            return False
        campaign.executions += 1
        if on_progress and campaign.finding is None:
            on_progress(campaign.executions, examples)
        result = Simulation(model, disturbed(disturbance)).run()
        campaign.finding = first = campaign.finding or result.finding
        return first is not None and result.verdict == first.verdict

    try:
        baseline = Simulation(model, scenario)
        campaign.executions, campaign.finding = 1, baseline.run().finding
        campaign.counterexample = scenario if campaign.finding else None
        steps = dict(zip(model.names, map(len, baseline.machine.taken), strict=True))
        random = Random(scenario.seed)
        while campaign.counterexample is None and not is_spent():
            with suppress(NoSuchExample):
                disturbance = find(
                    _disturbances(scenario.latency, steps), fails, settings=_SETTINGS, random=random
                )
                campaign.counterexample = disturbed(disturbance)
    except OutOfBudgetError:
        return Campaign("inconclusive", executions=campaign.executions)
    if campaign.counterexample:
        result = run_protocol(model, campaign.counterexample)
        campaign.verdict, campaign.finding = result.verdict, result.finding
    return campaign


def _disturbances(latency: Latency, steps: dict[str, int]) -> st.SearchStrategy[Disturbance]:
    """Zero and empty mean no disturbance, so shrinking removes whatever is no cause."""
    unit_ns = min(latency.store_ns + latency.step_ns + latency.jitter_ns, 10**9)
    lengths = st.sampled_from([scale * unit_ns for scale in _DELAY_SCALES])
    places = [(actor, step) for actor, count in steps.items() for step in range(count + 1)]
    delays = st.builds(
        lambda place, stall_ns, land_ns: Delay(place[0], place[1], stall_ns, land_ns),
        st.sampled_from(places),
        lengths,
        lengths,
    )
    return st.tuples(
        st.integers(0, 2**32 - 1),
        lengths.map(lambda tear_ns: replace(latency, tear_ns=latency.tear_ns or tear_ns)),
        st.lists(delays, max_size=_MOST_DELAYS).map(tuple),
    )


_SETTINGS = settings(
    max_examples=_BATCH_EXAMPLES,
    database=None,
    deadline=None,
    phases=(Phase.generate, Phase.shrink),
    suppress_health_check=list(HealthCheck),
)
