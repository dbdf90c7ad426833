"""The reference scheduler on real ranks, under fault plans that the fuzzer draws."""

from itertools import islice

import pytest
from pdsim_backends.transports.catalog import TRANSPORTS

from pdsim.core.events import FaultStarted
from pdsim.scenario.load import dump_scenario, load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.search.explore import Budget, Explorer
from pdsim.search.moves import KINDS
from tests.backends.support import READING_WORLDS, REAL_WORLDS, TOPOLOGIES, run_real

PARTS = ["tp1to1", "tp2to2", "tp2to1", "tp1to2"]
PLANS_IN_A_PART = {"cpu": 2, "gpu": 25}
STRIDE = 5  # neighbouring plans differ by one move only


def all_faults_struck(execution):
    struck = {event.index for _, _, event in execution.events if isinstance(event, FaultStarted)}
    return 0 < len(struck) == len(execution.scenario.faults)


def drawn_plans(transport, part, count, mode):
    kinds = [k for k in KINDS if k != "crash" or not TRANSPORTS[transport].crash_refusal]
    seed = list(TRANSPORTS).index(transport) * len(PARTS) + PARTS.index(part)
    keys = TOPOLOGIES[part] | {
        "seed": seed,
        "transfer": {"mode": mode},
        "fuzz": {"fault_kinds": kinds},
    }
    executions = Explorer(load_scenario({"model": "toy"} | keys), Budget()).executions()
    plans = (execution.scenario for execution in executions if all_faults_struck(execution))
    return list(islice(plans, 0, count * STRIDE, STRIDE))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("backend", REAL_WORLDS)
def test_reference_has_no_finding(backend, part, record_property):
    check_plans(backend, part, "push", record_property)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("part", ["tp2to1", "tp1to2"])
@pytest.mark.parametrize("backend", READING_WORLDS)
def test_reference_has_no_finding_under_pull(backend, part, record_property):
    check_plans(backend, part, "pull", record_property)


def check_plans(backend, part, mode, record_property):
    record_property("row", f"{part}, {mode}")
    plans = drawn_plans(backend[1], part, PLANS_IN_A_PART[backend[0]], mode)
    found, idle = [], 0
    for plan in plans:
        result = run_real(backend, resolve(plan)).result
        idle += sum(note.endswith("never took effect") for note in result.notes)
        if result.finding:
            found.append(f"{result.verdict}: {result.finding}\n{dump_scenario(plan)}")
    faults = sum(len(plan.faults) for plan in plans)
    record_property("cell", f"ok: {len(plans)} plans, {faults - idle} of {faults} faults struck")
    assert not found, "\n".join(found)
