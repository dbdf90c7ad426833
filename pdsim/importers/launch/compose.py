"""The text of a first scenario."""

from pathlib import Path
from textwrap import wrap
from typing import Any

from pdsim.importers.launch.sglang_flags import Conversion
from pdsim.scenario.load import dump_scenario, load_scenario

_TEMPLATE = Path(__file__).with_name("template.yaml")


def template() -> str:
    return _TEMPLATE.read_text(encoding="utf-8")


def converted(conversion: Conversion, hardware: str, folder: Path) -> str:
    """What the commands said, then the template's blocks for what they cannot say."""
    data: dict[str, Any] = {"hardware": hardware}
    for key, value in conversion.keys.items():
        block, _, name = key.rpartition(".")
        (data.setdefault(block, {}) if block else data)[name] = value
    keys = dump_scenario(load_scenario(data), folder, always=("model", "hardware"))
    rest = template()
    return (
        _comment("A pdsim scenario, from SGLang's command lines. Run it with `pdsim run FILE`.")
        + _listing("Not modelled, so expect these to make a difference:", conversion.unmodelled)
        + _listing("Left out, as they do not bear on scheduling:", conversion.plumbing)
        + keys
        + "\n"
        + _comment("Command lines do not give the hardware, the link or the load: set those.")
        + rest[rest.index("link:") :]
    )


def _listing(title: str, entries: list[str]) -> str:
    return _comment(f"{title} {', '.join(entries)}") if entries else ""


def _comment(text: str) -> str:
    lines = wrap(ascii(text)[1:-1], 98, break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines)
