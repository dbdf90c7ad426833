"""The search's own generators as Hypothesis strategies, for tests with properties of their own."""

from collections import Counter
from collections.abc import Iterable

from hypothesis import reject
from hypothesis import strategies as st

from pdsim.core.errors import InputError
from pdsim.scenario.load import Source, load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.search.draws import Draws
from pdsim.search.execution import execute
from pdsim.search.moves import Mover, allowed_kinds
from pdsim.search.plans import Plan, Planner


def plans(scenario: Source, overrides: Iterable[str] = ()) -> st.SearchStrategy[Scenario]:
    """Scenarios with this one's topology and patches, a few requests, tight pools and no fault."""
    return _plans(_serving(scenario, overrides)).map(lambda plan: plan.scenario)


def faulted_plans(scenario: Source, overrides: Iterable[str] = ()) -> st.SearchStrategy[Scenario]:
    """The same with faults. Each is aimed at something that a run without it was seen to do."""
    base = _serving(scenario, overrides)

    @st.composite
    def disturbed(draw: st.DrawFn) -> Scenario:
        plan = draw(_plans(base))
        planned, random = plan.scenario, draw(st.randoms(use_true_random=False))
        for _ in range(draw(st.integers(0, base.fuzz.max_faults))):
            if (parent := execute(planned)).finding:
                break
            planned = Mover(parent, random, Counter()).add_fault(plan.fault_kinds)
        return _if_it_can_run(planned)

    return disturbed()


def _plans(base: Scenario) -> st.SearchStrategy[Plan]:
    planner = Planner(base, allowed_kinds(base.fuzz))

    @st.composite
    def drawn(draw: st.DrawFn) -> Plan:
        draws = Draws(lambda limit: draw(st.integers(0, limit - 1)))
        plan = planner.draw(draws, has_own_sizes=draws.one_in(16))
        _if_it_can_run(plan.scenario)
        return plan

    return drawn()


def _if_it_can_run(scenario: Scenario) -> Scenario:
    try:
        resolve(scenario)
    except InputError:  # `fuzz.ranges` may combine into a layout that cannot be
        reject()
    return scenario


def _serving(scenario: Source, overrides: Iterable[str]) -> Scenario:
    loaded = load_scenario(scenario, overrides)
    if not isinstance(loaded, Scenario):
        raise InputError("plans are drawn for a serving scenario, such as toy")
    return loaded
