"""The text of a first scenario."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from textwrap import wrap

import yaml
from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.importers.launch.conversion import Conversion
from pdsim.importers.launch.flags import nested
from pdsim.scenario.load import dump_scenario, load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario

_TEMPLATE = Path(__file__).with_name("template.yaml")
_UNSTATED = re.compile(r"\n+(?=(?:link|workload|faults|patches):)")


def template() -> str:
    return _TEMPLATE.read_text(encoding="utf-8")


def scenario_of(conversion: Conversion, overrides: Sequence[str]) -> Scenario:
    """What would keep it from running is added to the warnings, so that a file is still made."""
    scenario = load_scenario(nested(conversion.keys), overrides, validate=False)
    if not isinstance(scenario, Scenario):
        raise InputError("--set: `pdsim init` writes serving scenarios only")
    if any(re.match(r"\s*model(\.base)?\s*=", override) for override in overrides):
        conversion.unknown_model = None
        conversion.warnings = [w for w in conversion.warnings if not w.startswith("the model, ")]
    if conversion.unknown_model is None:
        try:
            scenario = _with_pools_that_fit(scenario, conversion)
        except InputError as error:
            conversion.warnings.append(f"it will not run until this is mended: {error}")
    return scenario


def written_out(conversion: Conversion, scenario: Scenario, folder: Path) -> str:
    """What the files said, then the template's blocks for what they cannot say."""
    keys = dump_scenario(scenario, folder, always=("model", "hardware"))
    if conversion.unknown_model is not None:
        # Not the default, so that no run can pass for one of the user's model.
        name = yaml.safe_dump(conversion.unknown_model, default_style='"', width=math.inf).strip()
        line = f"model: {name}  # not found here"
        keys = re.sub(r"(?m)^model:.*", lambda _: line, keys)
    blocks = _UNSTATED.split(template())[1:]
    rest = [block for block in blocks if f"\n{block.partition(':')[0]}:" not in keys]
    return (
        _comment("A pdsim scenario, written by `pdsim init`. Run it with `pdsim run FILE`.")
        + "".join(_comment(f"Warning: {warning}") for warning in conversion.warnings)
        + _listing("Not modelled, so expect these to make a difference:", conversion.unmodelled)
        + _listing("Left out, as they do not bear on scheduling:", conversion.plumbing)
        + keys
        + "\n"
        + _comment("Launch files do not give the hardware, the link or the load: set those.")
        + "\n\n".join(rest).rstrip()
        + "\n"
    )


def _with_pools_that_fit(scenario: Scenario, conversion: Conversion) -> Scenario:
    """SGLang lowers --max-total-tokens to what fits, and the file should state the real pool."""
    for role, capacity in resolve(scenario).capacities.items():
        side, fitting = scenario.side(role), capacity.pages * scenario.page_size
        given = conversion.keys.get(f"{role}.max_total_tokens", 0)
        if given == side.max_total_tokens and given >= fitting + scenario.page_size:
            scenario = replace(scenario, **{role: replace(side, max_total_tokens=fitting)})
            conversion.warnings.append(
                f"{role}.max_total_tokens was capped from {given:,} to the {fitting:,} that "
                f"fit on {scenario.hardware}, as SGLang does"
            )
    return scenario


def _listing(title: str, entries: list[str]) -> str:
    return _comment(f"{title} {', '.join(entries)}") if entries else ""


def _comment(text: str) -> str:
    escaped = text.encode("unicode_escape").decode()
    return "".join(f"# {line}\n" for line in wrap(escaped, 98, break_on_hyphens=False))
