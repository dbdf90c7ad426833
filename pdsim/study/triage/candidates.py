"""Bundled incidents and live bugs that fit a finding, each with a command for the user's layout."""

import shlex
from functools import cache
from importlib.resources import files
from typing import Literal

import msgspec
from msgspec import Struct

from pdsim.core.errors import InputError
from pdsim.core.keys import ROLES, Role
from pdsim.importers.logs.evidence import Engine
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.study.triage.finding import Case, Finding, may_be_same
from pdsim.study.triage.layout import Layout
from pdsim.study.triage.result import Candidate, Category

_SIZES = ("tp_size", "pp_size", "dp_size")
_MOST_CANDIDATES = 4
_MOST_RANKS = 8  # of one side: more make a search slower, and no likelier to find the bug


class Known(Struct, forbid_unknown_fields=True):
    categories: list[Category]
    signs: list[str] = []
    needs: list[Literal["tp", "pp", "dp"]] = []
    side: Role | None = None
    engine: Engine | None = None


@cache
def known_bugs() -> dict[str, Known]:
    text = files(__package__).joinpath("known.yaml").read_bytes()
    return msgspec.yaml.decode(text, type=dict[str, Known])


def candidates_for(
    case: Case, finding: Finding, layout: Layout, engine: Engine | None
) -> list[Candidate]:
    shown = _shown(case, finding)
    fitting = {}
    for name, known in known_bugs().items():
        fits = [sign for sign in known.signs if _is_shown(sign, shown)]
        if (
            finding.category in known.categories
            and (fits or not known.signs)
            and known.engine in (None, engine)
            and may_be_same(known.side, finding.side)
            and all(_has(case, layout, need) for need in known.needs)
        ):
            fitting[name] = fits

    # Each list of signs has its most telling first.
    def weight(name: str) -> tuple[float, bool]:
        known = known_bugs()[name]
        score = sum(1 / (1 + known.signs.index(sign)) for sign in fitting[name])
        return score + (known.categories[0] == finding.category), known.engine is not None

    best = sorted(fitting, key=weight, reverse=True)[:_MOST_CANDIDATES]
    return [_candidate(case, name, [finding.category, *fitting[name]], layout) for name in best]


def _shown(case: Case, finding: Finding) -> set[str]:
    shown = finding.clues | {event.kind for event in case.events}
    if finding.first_error:
        shown |= {frame.function for frame in finding.first_error.frames[:8]}
    if case.has_restarted("prefill"):
        shown.add("restart")
    return shown


def _is_shown(sign: str, shown: set[str]) -> bool:
    """Functions gain prefixes and suffixes from release to release."""
    return sign in shown or ("_" in sign and any(sign in each for each in shown))


def _has(case: Case, layout: Layout, need: str) -> bool:
    is_logged = any(layout.get(f"{role}.{need}_size", 1) > 1 for role in ROLES)
    return is_logged or any(parts.get(need.upper()) for parts in case.ranks(None).values())


def _candidate(case: Case, name: str, fits: list[str], layout: Layout) -> Candidate:
    scenario = load_scenario(name)
    assert isinstance(scenario, Scenario)
    engine = known_bugs()[name].engine
    keys = _fitted(name, scenario, layout)
    if any(keys.get(key, value) != value for key, value in layout.items()):
        case.evidence.note("the candidates' commands scale your layout down to fit a toy model")
    overrides = _overrides(scenario, keys)
    if engine and scenario.scheduler != "reference":
        overrides.append("scheduler=reference")  # the model of a release would pick that release
    words = ["confirm", name, "--backend", engine] if engine else ["fuzz", name]
    command = shlex.join(
        ["pdsim", *words, *(word for each in overrides for word in ("--set", each))]
    )
    kind: Literal["incident", "live bug"] = "live bug" if engine else "incident"
    return Candidate(name, kind, scenario.description, scenario.source or None, fits, command)


def _fitted(name: str, scenario: Scenario, layout: Layout) -> Layout:
    """A side keeps the scenario's own shape where the user's lacks what the bug needs there."""
    keys: Layout = {}
    for role in ROLES:
        side = scenario.side(role)
        own = {key.split(".")[1]: n for key, n in layout.items() if key.startswith(role)}
        if any(getattr(side, size) > 1 >= own.get(size, 1) for size in _SIZES):
            continue
        if side.disable_overlap_schedule:
            own.pop("disable_overlap_schedule", None)
        while own:
            trial = keys | {f"{role}.{key}": value for key, value in own.items()}
            if _world_size(own) <= _MOST_RANKS and _runs(name, _overrides(scenario, trial)):
                keys = trial
                break
            own = _smaller(own)
    return keys


def _world_size(side: Layout) -> int:
    replicas = 1 if side.get("enable_dp_attention") else side.get("dp_size", 1)
    return side.get("tp_size", 1) * side.get("pp_size", 1) * replicas


def _smaller(side: Layout) -> Layout:
    """Halves the largest size. One above 1 stays so; nothing is left if none can shrink."""
    largest = max(_SIZES, key=lambda size: side.get(size, 1))
    if side.get(largest, 1) <= 2:
        return {}
    smaller = side | {largest: 1 << (side[largest] - 1).bit_length() - 1}
    if side.get("enable_dp_attention") and largest == "tp_size" and side.get("dp_size", 1) > 2:
        smaller["dp_size"] = 1 << (side["dp_size"] - 1).bit_length() - 1
    return smaller


def _overrides(scenario: Scenario, keys: Layout) -> list[str]:
    def own(key: str) -> object:
        role, field = key.split(".")
        return getattr(getattr(scenario, role), field)

    return [f"{key}={str(value).lower()}" for key, value in keys.items() if own(key) != value]


def _runs(name: str, overrides: list[str]) -> bool:
    try:
        scenario = load_scenario(name, overrides)
        assert isinstance(scenario, Scenario)
        resolve(scenario)
    except InputError:
        return False
    return True
