"""`colocated: true`: no prefill side, and each replica under `decode` does both phases."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from pdsim.core.problems import BadKey
from pdsim.scenario import faults
from pdsim.scenario.schema import Prefill, Scenario, Side


@contextmanager
def as_one_side(scenario: Scenario) -> Iterator[Scenario]:
    """To be resolved in the body: its prefill side has decode's shape, and no replica."""
    plain = Prefill()
    for name in Side.__struct_fields__:
        if getattr(scenario.prefill, name) != getattr(plain, name):
            problem = f"does not go with colocated, whose replicas take decode.{name}; remove it"
            raise BadKey(("prefill", name), problem)
    for index, fault in enumerate(scenario.faults):
        if not can_strike(type(fault)) or getattr(fault, "role", "decode") != "decode":
            problem = "does not go with colocated, which has no prefill side and moves no KV"
            raise BadKey(("faults", index), problem)
    for name in ("scheduler", "patches"):
        if getattr(scenario, name) != getattr(Scenario(), name):
            raise BadKey(
                (name,), "does not go with colocated, which is a plain baseline; remove it"
            )
    shape = {name: getattr(scenario.decode, name) for name in Side.__struct_fields__}
    try:
        yield replace(scenario, prefill=replace(scenario.prefill, **shape | {"replicas": 0}))
    except BadKey as error:
        if error.key[:1] == ("prefill",) and error.key[-1] in shape:
            raise type(error)(("decode", *error.key[1:]), error.problem) from None
        raise


def as_written(scenario: Scenario) -> Scenario:
    """Undoes `as_one_side`."""
    if not scenario.colocated:
        return scenario
    plain = {name: getattr(Prefill(), name) for name in Side.__struct_fields__}
    return replace(scenario, prefill=replace(scenario.prefill, **plain))


def is_of_a_prefill_side(key: str) -> bool:
    role, _, name = key.partition(".")
    return role == "prefill" and name in Side.__struct_fields__


def can_strike(kind: type[faults.Fault]) -> bool:
    between_sides = faults.WriteFault, faults.FailLookup, faults.FullSocket, faults.Partition
    return not issubclass(kind, between_sides)


def refuse_colocated(scenario: object, what: str) -> None:
    if isinstance(scenario, Scenario) and scenario.colocated:
        raise BadKey(
            ("colocated",),
            f"{what} needs a disaggregated deployment; "
            "`run`, `fuzz` and `sweep` take a colocated one",
        )
