"""`pdsim list`."""

from itertools import groupby
from shutil import get_terminal_size
from textwrap import wrap

from pdsim.cli import options
from pdsim.cli.output import show
from pdsim.report.store import to_json
from pdsim.report.text import printable, table
from pdsim.scenario.bundled import bundled_folder, bundled_scenarios
from pdsim.scenario.bundled_models import BUNDLED_MODELS
from pdsim.scenario.document import read_document
from pdsim.scenario.hardware import bundled_hardware, load_hardware


def list_scenarios(json: options.Json = False) -> None:
    """List the bundled scenarios, models and hardware."""
    scenarios = []
    for name, path in bundled_scenarios().items():
        data = read_document(path).data
        scenarios.append(
            {
                "name": name,
                "group": path.relative_to(bundled_folder()).parts[0],
                "kind": data.get("kind", "serving"),
                "description": " ".join(data.get("description", "").split()),
                "path": str(path),
            }
        )
    hardware = {name: load_hardware(name).origin for name in bundled_hardware()}
    if json:
        show(to_json({"scenarios": scenarios, "models": [*BUNDLED_MODELS], "hardware": hardware}))
        return
    lines = []
    room = max(40, get_terminal_size().columns - max(map(len, bundled_scenarios()), default=0) - 15)
    scenarios.sort(key=lambda scenario: scenario["group"] != "examples")
    for group, members in groupby(scenarios, key=lambda scenario: scenario["group"]):
        rows = []
        for member in members:
            first, *rest = wrap(member["description"], room) or [""]
            rows += [(f"  {member['name']}", member["kind"], first), *(("", "", r) for r in rest)]
        lines += [group, *table(rows, "<<<"), ""]
    lines.append("H1 to H11 are known hazards of SGLang 0.5.3; docs/architecture.md lists them.")
    lines.append(f"models: {', '.join(BUNDLED_MODELS)}")
    lines.append("hardware: " + ", ".join(f"{name} ({how})" for name, how in hardware.items()))
    show(printable("\n".join(lines)))
