"""What a reader should know before acting on a ranking."""

from pdsim.study.sweep.result import Ranked
from pdsim.study.sweep.traffic import Traffic


def notes_on(layouts: list[Ranked], traffics: list[Traffic]) -> list[str]:
    notes = list(dict.fromkeys(note for traffic in traffics for note in traffic.sample.notes))
    if len(traffics) == 1 and traffics[0].is_timed:
        notes.append(_on_the_trace(layouts, traffics[0]))
    if any(traffic.sample.turns > 1 for traffic in traffics):
        notes.append("rates count conversations, and attainment counts every turn")
    searches = [(layout.name, bracket) for layout in layouts for bracket in layout.seeds]
    if short := {name for name, bracket in searches if bracket.passed and bracket.passed.is_short}:
        notes.append(
            f"for {len(short)} of the layouts a run had too few requests to last as long as the "
            "objectives call for, so an overload may have passed and their rates may be too high"
        )
    probes = [
        probe for _, bracket in searches for probe in (bracket.passed, bracket.failed) if probe
    ]
    return notes + list(dict.fromkeys(note for probe in probes for note in probe.notes))[:8]


def _on_the_trace(layouts: list[Ranked], traffic: Traffic) -> str:
    mean, peak = traffic.own_rates()
    enough = [layout for layout in layouts if layout.lowest_per_s >= peak]
    smallest = min(enough, key=lambda layout: layout.gpus, default=None)
    return (
        f"the trace brings {mean:.3g} requests/s on average and {peak:.3g} in its busiest minute; "
        + (
            f"the smallest layout here that carries that under every seed is {smallest.name}"
            if smallest
            else "no layout here carries that under every seed"
        )
    )
