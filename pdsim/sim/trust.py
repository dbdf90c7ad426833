"""How far to trust a prediction: where its rates come from, and how runs like it turned out."""

from functools import lru_cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

from pdsim.scenario.deployment import Deployment
from pdsim.scenario.hardware import Hardware, engine_name

ERRORS_FILE = Path(__file__).with_name("published_errors.txt")

_FEWEST_ALIKE = 5
_FIGURES = {"pace": "TPOT or throughput", "ttft": "TTFT"}


class Traits(NamedTuple):
    """What makes runs comparable, the weightiest first."""

    model: str
    engine: str
    gpu: str
    layout: str


def traits_of(deployment: Deployment) -> Traits:
    scenario, hardware, model = deployment.scenario, deployment.hardware, deployment.model
    is_wide = any(side.tp_size > 8 for side in deployment.layouts.values())
    return Traits(
        "MoE" if model.experts else "dense",
        engine_name(scenario, hardware, model) or "",
        hardware.name.partition("-")[0].upper(),
        "multi-node" if is_wide else "colocated" if scenario.colocated else "disaggregated",
    )


def trust_in(deployment: Deployment) -> list[str]:
    if deployment.scenario.timing:
        return ["passes take the fixed times under `timing`, so these figures predict no machine"]
    if deployment.model.is_toy:
        return ["a toy model's times predict no machine"]
    hardware, traits = deployment.hardware, traits_of(deployment)
    lines = _origin(hardware, traits.engine)
    if not hardware.engine:
        return lines if hardware.calibration else [*lines, "no published run was tried on it"]
    compared = "; ".join(_errors_like(traits, figure) for figure in _FIGURES)
    basis = "predicted without calibration" if hardware.calibration else "not used to tune pdsim"
    return [*lines, f"against published runs like this one, {basis}: {compared}"]


def _origin(hardware: Hardware, engine: str) -> list[str]:
    calibration = hardware.calibration
    if not calibration:
        if hardware.origin == "measured":
            return [f"{hardware.name} says that it is measured, but not on what"]
        return [f"{hardware.name} is not measured on your system; `pdsim calibrate` does that"]
    fits = [
        f"{name} to {fit.median_percent:.0f}%"
        for name, fit in calibration.residuals.items()
        if name in ("prefill", "decode", "served")
    ]
    lines = [f"{hardware.name} is measured, from {calibration.source}; it fits {', '.join(fits)}"]
    if calibration.undetermined:
        lines[0] += f"; not determined: {', '.join(calibration.undetermined)}"
    if engine and engine != hardware.engine:
        lines.append(f"it was not measured on {engine}, whose own share is assumed")
    elif not engine:
        lines.append("it counts no engine's HTTP or tokenising; set `engine` to add them")
    return lines + [f"its calibration warned: {warning}" for warning in calibration.warnings]


@lru_cache
def _errors_like(traits: Traits, figure: str) -> str:
    """Over the runs that share as many of these traits as leave a few."""
    runs = [(error, others) for kind, error, others in _published() if kind == figure]
    shared, lacking = [], []
    for trait in traits:
        alike = [(error, others) for error, others in runs if trait in others]
        if len(alike) >= _FEWEST_ALIKE:
            runs = alike
            shared.append(trait)
        elif not any(trait in others for _, _, others in _published()):
            lacking.append(f"none on {trait}")
    errors = [error for error, _ in runs]
    return (
        f"{_FIGURES[figure]} was off by {median(errors):.0f}% in the median and {max(errors)}% at "
        f"worst ({len(runs)} runs: {', '.join(shared + lacking)})"
    )


@lru_cache
def _published() -> list[tuple[str, int, list[str]]]:
    rows = (line.split() for line in ERRORS_FILE.read_text().splitlines()[1:])
    return [(figure, abs(int(error)), traits) for figure, error, *traits in rows]
