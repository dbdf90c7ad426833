"""Puts each kind of result on its page."""

from typing import TYPE_CHECKING, Any

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from pdsim.core.request import rid_label
from pdsim.core.result import Run
from pdsim.protocols.results import CheckResult
from pdsim.report.html.lanes import lanes
from pdsim.report.html.recorder import Recorder
from pdsim.report.html.run import run_sections
from pdsim.report.html.svg import clip, number, resource
from pdsim.report.html.wait_graph import wait_graph
from pdsim.scenario.load import AnyScenario
from pdsim.search.results import FuzzResult

if TYPE_CHECKING:
    from pdsim.study.engines.confirm import Confirmation
    from pdsim.study.sweep.result import SweepResult
    from pdsim.study.validate.result import Validation

    Outcome = Run | FuzzResult | CheckResult | Validation | Confirmation | SweepResult

_LONG_TEXT, _SHORT_TEXT = 20_000, 600  # characters


def render(
    outcome: "Outcome", name: str, scenario: AnyScenario, text: str, recorder: Recorder | None
) -> str:
    values: dict[str, Any] = {"result": outcome}
    if isinstance(outcome, Run):
        kind, values = "protocol", {"result": outcome.result}
        if recorder:
            kind = "run"
            values |= run_sections(outcome, recorder) | {"deployment": recorder.deployment}
    elif isinstance(outcome, CheckResult):
        kind = "check"
    else:
        kind = outcome.kind
    if kind == "validation":
        from pdsim.report.html.validation import paired_bars

        values["paired_bars"] = paired_bars
    if kind == "sweep":
        from pdsim.report import sweep
        from pdsim.report.html.pareto import pareto

        values |= {"sweep": sweep, "figure": pareto(values["result"])}
    page = environment().get_template(f"{kind}.jinja")
    return page.render(values, name=name, scenario=scenario, scenario_text=text)


def environment() -> Environment:
    environment = Environment(
        loader=FunctionLoader(resource),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Whatever is shown is cut to length, which with the caps on lists bounds the file.
        finalize=lambda value: value if hasattr(value, "__html__") else clip(value, _SHORT_TEXT),
    )
    environment.filters |= {"number": number, "count": "{:,}".format, "request": rid_label}
    environment.filters["whole"] = lambda text: Markup.escape(clip(text, _LONG_TEXT))
    environment.globals |= {"lanes": lanes, "wait_graph": wait_graph}
    return environment
