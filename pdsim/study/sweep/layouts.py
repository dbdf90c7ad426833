"""The layouts that a sweep compares. Each is a list of overrides on the user's scenario."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.keys import ROLES
from pdsim.core.limits import MAX_LAYOUTS
from pdsim.core.problems import BadKey
from pdsim.patches.load import load_parts
from pdsim.scenario.document import plain_scalar
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario, Side
from pdsim.scenario.topology import Layout
from pdsim.study.sweep.result import Unfit

_TP_SIZES = (1, 2, 4, 8)
_SHAPE_KEYS = tuple(f"{role}.{name}" for role in ROLES for name in ("replicas", "tp_size"))
_SEARCHED_KEYS = ("seed", "workload.rate_per_s", "workload.speedup", "kind")
_PREFILL_SIDE_KEYS = tuple(f"prefill.{name}" for name in Side.__struct_fields__)
_PATCH_KEYS = ("scheduler", "patches", "faults")

Values = dict[str, Any]  # by dotted key
Rivals = tuple[int, bool]  # layouts of so many GPUs, colocated or not


@dataclass(frozen=True)
class Candidate:
    name: str
    overrides: list[str]
    scenario: Scenario

    @property
    def gpus(self) -> int:
        return _gpus_of(self.scenario)

    @property
    def rivals(self) -> Rivals:
        return self.gpus, self.scenario.colocated


def layouts_of(
    base: Scenario, vary: Mapping[str, Sequence[Any]], gpus: Sequence[int], tp_sizes: Sequence[int]
) -> tuple[list[Candidate], list[Unfit]]:
    """Every combination, and a colocated baseline on as many GPUs."""
    _check_keys(vary, gpus, tp_sizes)
    candidates: dict[str, Candidate] = {}
    for count, (values, varied) in enumerate(_combinations(base, vary, gpus, tp_sizes)):
        if len(candidates) == MAX_LAYOUTS or count == 4 * MAX_LAYOUTS:
            raise InputError(
                f"this sweep has more than {MAX_LAYOUTS:,} layouts, which is the limit; "
                "give fewer values to --vary, --gpus or --tp"
            )
        scenario = _changed(base, values)
        name = " ".join([_shape(scenario), *_overrides(varied)])
        candidates.setdefault(repr(scenario), Candidate(name, _overrides(values), scenario))
    fit, unfit = [], []
    for candidate in candidates.values():
        try:
            resolve(candidate.scenario)
        except BadKey as error:
            unfit.append(Unfit(candidate.name, candidate.overrides, str(error)))
        else:
            load_parts(candidate.scenario)
            fit.append(candidate)
    if not fit:
        reasons = dict.fromkeys(each.reason for each in unfit) or ["a replica needs more GPUs"]
        raise InputError("\n  ".join(["no layout of this sweep fits:", *list(reasons)[:8]]))
    return fit, unfit


def _check_keys(
    vary: Mapping[str, Sequence[Any]], gpus: Sequence[int], tp_sizes: Sequence[int]
) -> None:
    if tp_sizes and not gpus:
        raise InputError("--tp goes with --gpus; without a budget, use --vary decode.tp_size=...")
    if any(type(count) is not int or count < 1 for count in (*gpus, *tp_sizes)):
        raise InputError("--gpus and --tp take whole numbers from 1, such as 4,8")
    for key, values in vary.items():
        if key in _SEARCHED_KEYS:
            raise InputError(f"--vary {key}: the sweep sets this key itself; leave it out")
        if gpus and key in _SHAPE_KEYS:
            raise InputError(f"--vary {key}: --gpus sets this key; limit TP sizes with --tp")
        if isinstance(values, str) or not values:
            raise InputError(f"--vary {key}: give a list of values, such as {key}=1,2")


def _combinations(
    base: Scenario, vary: Mapping[str, Sequence[Any]], gpus: Sequence[int], tp_sizes: Sequence[int]
) -> Iterator[tuple[Values, Values]]:
    """Each layout's values, and those of them that its shape does not show."""
    for combination in product(*vary.values()):
        values = dict(zip(vary, combination, strict=True))
        scenario = _changed(base, values)
        shown = {key: values[key] for key in values if key not in (*_SHAPE_KEYS, "colocated")}
        own = {scenario.side(role).tp_size for role in ROLES}
        sizes = tp_sizes or sorted({*_TP_SIZES, *own})
        if not gpus:
            yield values, shown
        for budget in () if scenario.colocated else gpus:
            for shape in _splits(scenario, budget, sizes):
                yield values | shape, shown
        baseline = _baseline(base, values)
        shown = {key: value for key, value in shown.items() if not _is_dropped(key)}
        for budget in gpus or [_gpus_of(scenario)]:
            for tp_size in sizes if gpus else [scenario.decode.tp_size]:
                if replicas := budget // _replica_gpus(scenario.decode, tp_size):
                    yield baseline | {"decode.replicas": replicas, "decode.tp_size": tp_size}, shown


def _splits(scenario: Scenario, budget: int, tp_sizes: Sequence[int]) -> Iterator[Values]:
    """Those that leave no room for one more replica of either side."""
    for prefill_tp, decode_tp in product(tp_sizes, repeat=2):
        prefill_gpus = _replica_gpus(scenario.prefill, prefill_tp)
        decode_gpus = _replica_gpus(scenario.decode, decode_tp)
        for prefills in range(1, (budget - decode_gpus) // prefill_gpus + 1):
            decodes, left = divmod(budget - prefills * prefill_gpus, decode_gpus)
            if left < prefill_gpus:
                shape = (prefills, prefill_tp, decodes, decode_tp)
                yield dict(zip(_SHAPE_KEYS, shape, strict=True))


def _baseline(base: Scenario, values: Values) -> Values:
    """It has the reference scheduler, and no prefill side."""
    plain = Scenario()
    baseline = {key: value for key, value in values.items() if not _is_dropped(key)}
    for name in Side.__struct_fields__:
        if getattr(base.prefill, name) != getattr(plain.prefill, name):
            baseline[f"prefill.{name}"] = getattr(plain.prefill, name)
    for name in _PATCH_KEYS:
        if getattr(base, name) != getattr(plain, name):
            baseline[name] = getattr(plain, name)
    return baseline | {"colocated": True}


def _is_dropped(key: str) -> bool:
    return key in _PREFILL_SIDE_KEYS or re.split(r"[.\[]", key)[0] in ("link", *_PATCH_KEYS)


def _replica_gpus(side: Side, tp_size: int) -> int:
    layout = Layout.of(replace(side, replicas=1, tp_size=tp_size))
    return layout.replicas * layout.world_size


def _gpus_of(scenario: Scenario) -> int:
    sides = [scenario.decode] if scenario.colocated else [scenario.prefill, scenario.decode]
    return sum(side.replicas * _replica_gpus(side, side.tp_size) for side in sides)


def _shape(scenario: Scenario) -> str:
    prefill, decode = scenario.prefill, scenario.decode
    if scenario.colocated:
        return f"{decode.replicas} colocated(TP{decode.tp_size})"
    return f"{prefill.replicas}P(TP{prefill.tp_size}) {decode.replicas}D(TP{decode.tp_size})"


def _changed(base: Scenario, values: Values) -> Scenario:
    try:
        scenario = load_scenario(base, _overrides(values), validate=False)
    except InputError as error:
        raise InputError(str(error).replace("--set ", "--vary ", 1)) from None
    assert isinstance(scenario, Scenario)
    return scenario


def _overrides(values: Values) -> list[str]:
    return [f"{key}={_as_yaml(value)}" for key, value in values.items()]


def _as_yaml(value: object) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"\w[\w./-]*", value)
    if is_word and isinstance(plain_scalar(str(value)), str):
        return str(value)
    return json.dumps(value, default=str, separators=(",", ":"))
