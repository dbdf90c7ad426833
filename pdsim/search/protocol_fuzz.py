"""`pdsim fuzz` for a flag protocol: for sizes that are too large to check.

Hypothesis draws a seed and a few delays before each run, and shrinks them after a finding.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from random import Random

from hypothesis import HealthCheck, Phase, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample
from msgspec.structs import replace

from pdsim.core.findings import Finding, Verdict
from pdsim.patches.protocols import load_model, pieces_not_run
from pdsim.protocols.cursor import OutOfBudgetError
from pdsim.protocols.flashinfer.coverage import lines_not_run, scope_notes
from pdsim.protocols.flashinfer.probes import kernel_probes
from pdsim.protocols.model import Model
from pdsim.protocols.probes import Probe, plan_probes
from pdsim.scenario.allreduce import AllReduceScenario
from pdsim.scenario.protocol_keys import Delay, Latency, ProtocolScenario
from pdsim.sim.protocol import Simulation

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
    not_exercised: list[str] = field(default_factory=list)
    bounds: str = ""  # a line for each size that was run
    interrupted: bool = False


def fuzz_protocol(
    scenario: ProtocolScenario,
    *,
    seconds: float | None,
    examples: int | None,
    on_progress: Callable[[int, int | None], None] | None = None,
) -> Campaign:
    """Stops at the first limit that it reaches. A finding is shrunk past both."""
    fuzzer = _Fuzzer(seconds, examples, on_progress)
    campaign = fuzzer.campaign
    model = load_model(replace(scenario, schedule=()))
    probes, not_exercised = plan_probes(scenario)
    if isinstance(scenario, AllReduceScenario) and scenario.kernels:
        probes, left_out = kernel_probes(scenario)
        not_exercised += left_out
    try:
        fuzzer.search(model, probes)
    except OutOfBudgetError:
        campaign.verdict = "inconclusive"
    except KeyboardInterrupt:
        campaign.verdict, campaign.interrupted = "inconclusive", True
    campaign.bounds = "\n".join(each.bounds for each in fuzzer.models)
    if campaign.finding:
        campaign.verdict = campaign.finding.verdict
        return campaign
    idle, unused = pieces_not_run(model)
    untried = [f"{p.purpose}: the budget ended before {p.changes} was tried" for p in probes]
    campaign.not_exercised = [*idle, *not_exercised, *untried]
    campaign.not_exercised += [*lines_not_run(fuzzer.models), *scope_notes(fuzzer.models)]
    if unused:
        campaign.verdict = "inconclusive"
    return campaign


class _Fuzzer:
    def __init__(
        self,
        seconds: float | None,
        examples: int | None,
        on_progress: Callable[[int, int | None], None] | None,
    ) -> None:
        self.campaign = Campaign()
        self.models: list[Model] = []
        self._deadline_s = time.monotonic() + (float("inf") if seconds is None else seconds)
        self._examples = examples
        self._on_progress = on_progress

    def search(self, given: Model, probes: list[Probe]) -> None:
        """Runs each model undisturbed, then disturbs them in turn. Tried probes leave the list."""
        targets = [(given, self._run(given, given.keys))]
        while probes and not self._is_over():
            model = load_model(probes.pop(0).scenario)
            targets.append((model, self._run(model, model.keys)))
        self.models = [model for model, _ in targets]
        random = Random(given.keys.seed)
        batch = settings(_SETTINGS, max_examples=max(_BATCH_EXAMPLES // len(targets) ** 2, 5))
        for model, steps in cycle(targets):
            if self._is_over():
                return
            self._disturb(model, steps, batch, random)

    def _disturb(
        self, model: Model, steps: dict[str, int], batch: settings, random: Random
    ) -> None:
        campaign = self.campaign

        def disturbed(disturbance: Disturbance) -> ProtocolScenario:
            seed, latency, delays = disturbance
            return replace(model.keys, seed=seed, latency=latency, delays=delays)

        def fails(disturbance: Disturbance) -> bool:
            if campaign.finding is None and self._is_over():
                return False
            timing = disturbed(disturbance)
            self._run(model, timing)
            return campaign.counterexample is timing

        with suppress(NoSuchExample):
            drawn = _disturbances(model.keys.latency, steps)
            self._run(model, disturbed(find(drawn, fails, settings=batch, random=random)))

    def _run(self, model: Model, timing: ProtocolScenario) -> dict[str, int]:
        """Keeps the latest finding of the first kind, and gives each actor's number of steps."""
        campaign = self.campaign
        campaign.executions += 1
        if self._on_progress and campaign.finding is None:
            self._on_progress(campaign.executions, self._examples)
        simulation = Simulation(model, timing)
        finding = simulation.run().finding
        if finding and finding.verdict == (campaign.finding or finding).verdict:
            campaign.finding, campaign.counterexample = finding, timing
        return dict(zip(model.names, map(len, simulation.machine.taken), strict=True))

    def _is_over(self) -> bool:
        campaign = self.campaign
        is_spent = campaign.executions == self._examples or time.monotonic() > self._deadline_s
        return is_spent or campaign.finding is not None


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
    database=None,
    deadline=None,
    phases=(Phase.generate, Phase.shrink),
    suppress_health_check=list(HealthCheck),
)
