"""The first release's functions, whose successors take other arguments. See core/aliases.py."""

from pathlib import Path

from pdsim.core.keys import Role
from pdsim.importers.launch.conversion import Conversion
from pdsim.importers.launch.launch import Launch
from pdsim.importers.launch.read import launches_in, read_command
from pdsim.importers.launch.scenario_text import scenario_of, written_out


def find_launches(text: str, name: str) -> list[Launch]:
    return launches_in(text, name, {}, lambda path: None).launches


def server_launch(command: str, role: Role) -> Launch:
    return read_command(command, role, {}).launches[0]


def converted(conversion: Conversion, hardware: str, folder: Path) -> str:
    conversion.keys["hardware"] = hardware
    return written_out(conversion, scenario_of(conversion, ()), folder)
