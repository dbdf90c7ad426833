"""Differential testing: drawn scenarios on the model of a release, and on the release."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from pdsim.backends.engines import engine_modelled_by
from pdsim.core.findings import Verdict
from pdsim.scenario.schema import Scenario
from pdsim.search.explore import Budget, Explorer
from pdsim.search.keys import with_keys
from pdsim.study.engines import pulling
from pdsim.study.engines.behaviour import ASPECTS, differences, record

# Neighbouring executions of a search differ by one fault, so most are passed over.
_STRIDE = 7


class Difference(Struct, kw_only=True):
    number: int  # of the drawn scenario
    aspects: dict[str, str]  # where each first differs
    scenario: str | None = None  # its file, once saved


class Differential(Struct, kw_only=True):
    schema: int = 1
    kind: Literal["differential"] = "differential"
    verdict: Literal["ok", "mismatch"] = "ok"
    scheduler: str
    scenarios: int = 0
    disturbed: int = 0  # in which the engine met a fault or retracted a request
    agree_on_verdict_and_outcomes: int = 0
    agree_on_everything: int = 0
    agree: dict[str, int]  # by aspect
    verdicts: dict[Verdict, int] = {}  # the engine's
    differences: list[Difference] = []
    seconds: float = 0
    notes: list[str] = []


def draw_scenarios(base: Scenario) -> Iterator[Scenario]:
    """Drawn against the reference scheduler, so that the model has no say in its own test."""
    neutral = {"scheduler": "reference", "patches": (), "fuzz.profile": engine_modelled_by(base)}
    executions = Explorer(with_keys(base, neutral), Budget()).executions()
    for execution in islice(executions, 0, None, _STRIDE):
        yield replace(execution.scenario, scheduler=base.scheduler, patches=base.patches)


def differ(
    base: Scenario,
    examples: int,
    engine_python: str | None = None,
    save: Callable[[Scenario], str | None] = lambda scenario: None,
    on_progress: Callable[[int, int | None], None] | None = None,
) -> Differential:
    aspects: tuple[str, ...]
    if base.transfer.pulls:
        engine, aspects, compare = pulling.ENGINE, pulling.ASPECTS, pulling.differences
        scenarios = pulling.draw_scenarios(base)
    else:
        engine, aspects, compare = engine_modelled_by(base), ASPECTS, differences
        scenarios = draw_scenarios(base)
    started_s = time.monotonic()
    result = Differential(scheduler=base.scheduler, agree=dict.fromkeys(aspects, 0))
    for number, scenario in enumerate(islice(scenarios, examples)):
        release = record(engine, scenario, engine_python)
        found = compare(record("sim", scenario), release)
        result.scenarios += 1
        result.disturbed += release.is_disturbed
        result.agree_on_verdict_and_outcomes += not found.keys() & {"verdict", "outcomes"}
        result.agree_on_everything += not found
        for aspect in aspects:
            result.agree[aspect] += aspect not in found
        verdict = release.result.verdict
        result.verdicts[verdict] = result.verdicts.get(verdict, 0) + 1
        result.notes = [note for note in release.result.notes if not note.startswith("fault")]
        if found:
            result.verdict = "mismatch"
            result.differences.append(
                Difference(number=number, aspects=found, scenario=save(scenario))
            )
        if on_progress:
            on_progress(result.scenarios, examples)
    result.seconds = time.monotonic() - started_s
    return result
