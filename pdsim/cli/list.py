"""`pdsim list`."""

from itertools import groupby
from shutil import get_terminal_size
from textwrap import shorten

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
    for group, members in groupby(scenarios, key=lambda scenario: scenario["group"]):
        rows = [
            (f"  {m['name']}", m["kind"], shorten(m["description"], room, placeholder=" ..."))
            for m in members
        ]
        lines += [group, *table(rows, "<<<"), ""]
    lines.append(f"models: {', '.join(BUNDLED_MODELS)}")
    lines.append("hardware: " + ", ".join(f"{name} ({how})" for name, how in hardware.items()))
    show(printable("\n".join(lines)))
