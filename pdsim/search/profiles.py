"""The `sglang` profile: a search that draws only what SGLang itself can then be given."""

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.scenario.sglang import (
    FAULT_OBSTACLES,
    MIN_POOL_TOKENS,
    STARVED_POINT,
    obstacles,
)
from pdsim.search.execution import Execution, Executor
from pdsim.search.keys import with_keys
from pdsim.search.moves import KINDS, allowed_kinds
from pdsim.search.plans import Plan, plain

_PINNED = {"page_size": (1,), "link.socket_buffer_messages": (1000,)}
# SGLang turns away a prompt that leaves less of the pool. The reference's prefill wants 2.
_MARGIN_TOKENS = 7


def narrowed(base: Scenario) -> Scenario:
    keys, model = base.fuzz, resolve(base).model
    keys = replace(
        keys,
        ranges=(keys.ranges or {}) | _PINNED,
        fault_kinds=tuple(k for k in allowed_kinds(keys) if KINDS[k] not in FAULT_OBSTACLES),
        reject_first_token=False,
    )
    base = replace(base, fuzz=keys, model=base.model if model.is_toy else "toy")
    found = obstacles(resolve(plain(base)))
    if fixed := [each for each in found if each.partition(":")[0] not in (keys.ranges or {})]:
        raise InputError("SGLang cannot run this deployment on a CPU:\n  " + "\n  ".join(fixed))
    return base


def with_margins(drawn: Plan, base: Scenario) -> Plan:
    """Pools that are as tight for SGLang as they were drawn for the reference scheduler."""
    plan, pinned = drawn.scenario, base.fuzz.ranges or {}
    longest = max(request.input_tokens for request in plan.workload.script or ())
    prefill, decode = plan.prefill.max_total_tokens or 0, plan.decode.max_total_tokens or 0
    pools = {
        "prefill.max_total_tokens": prefill + _MARGIN_TOKENS - 2,
        "decode.max_total_tokens": max(decode, min(decode, longest) + _MARGIN_TOKENS),
    }
    sizes = {key: max(size, MIN_POOL_TOKENS) for key, size in pools.items() if key not in pinned}
    return Plan(with_keys(plan, sizes), drawn.fault_kinds, drawn.seed)


def can_run(scenario: Scenario) -> bool:
    return not obstacles(resolve(scenario))


def screen(scenario: Scenario) -> None:
    if found := obstacles(resolve(scenario)):
        raise InputError(found[0])


def screened(executor: Executor) -> Executor:
    def execute(scenario: Scenario, with_tokens: bool) -> Execution:
        screen(scenario)
        execution = executor(scenario, with_tokens)
        if execution.finding and STARVED_POINT in execution.visits:
            execution.finding = None  # SGLang would not have come this far
        return execution

    return execute
