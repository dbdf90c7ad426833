"""Narrows a search to what an outside engine can be given, and widens it to the engine's modes."""

from random import Random

from msgspec.structs import replace

from pdsim.backends.engines import simulated_profile
from pdsim.core.errors import InputError
from pdsim.scenario.engine_profile import EngineProfile
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.search.execution import Execution, Executor
from pdsim.search.keys import get_key, with_keys
from pdsim.search.moves import allowed_kinds
from pdsim.search.plans import Plan, plain, plainest


def named_by(base: Scenario) -> EngineProfile | None:
    """Under `fuzz.profile`, the simulator draws only what that engine can then confirm."""
    return simulated_profile(base.fuzz.profile) if base.fuzz.profile else None


def narrowed(base: Scenario, profile: EngineProfile) -> Scenario:
    keys, default = base.fuzz, Scenario()
    base = replace(base, model=base.model if resolve(base).model.is_toy else "toy")
    modes = {
        key: values
        for key, values in profile.modes(base).items()
        if key in plainest(base) or get_key(base, key) == get_key(default, key)
    }
    keys = replace(
        keys,
        ranges=modes | (keys.ranges or {}),
        fault_kinds=tuple(kind for kind in allowed_kinds(keys) if kind in profile.fault_kinds),
        reject_first_token=keys.reject_first_token and profile.rejects_first_tokens,
    )
    base = replace(base, fuzz=keys)
    found = profile.obstacles(resolve(plain(base)))
    if fixed := [each for each in found if each.partition(":")[0] not in (keys.ranges or {})]:
        raise InputError(
            f"{profile.title} cannot run this deployment on a CPU:\n  " + "\n  ".join(fixed)
        )
    return base


def fitted(drawn: Plan, base: Scenario, profile: EngineProfile) -> Plan:
    """Raises InputError if the engine cannot run it."""
    changes = profile.fit(drawn.scenario, base.fuzz.ranges or {}, Random(drawn.seed))
    plan = with_keys(drawn.scenario, dict(changes))
    screen(plan, profile)
    return Plan(plan, drawn.fault_kinds, drawn.seed)


def can_run(scenario: Scenario, profile: EngineProfile) -> bool:
    return not profile.obstacles(resolve(scenario))


def screen(scenario: Scenario, profile: EngineProfile) -> None:
    if found := profile.obstacles(resolve(scenario)):
        raise InputError(found[0])


def screened(executor: Executor, profile: EngineProfile) -> Executor:
    def execute(scenario: Scenario, with_tokens: bool) -> Execution:
        screen(scenario, profile)
        execution = executor(scenario, with_tokens)
        if execution.finding and profile.voids(execution.visits):
            execution.finding = None
        return execution

    return execute
