"""`pdsim init`."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pdsim.cli.options import Overrides
from pdsim.cli.output import say, show
from pdsim.core.errors import InputError
from pdsim.core.files import write_new
from pdsim.core.keys import ROLES, Role
from pdsim.core.problems import shown
from pdsim.importers.launch.conversion import Conversion, convert_launches
from pdsim.importers.launch.launch import Found
from pdsim.importers.launch.read import read_command, read_file
from pdsim.importers.launch.scenario_text import scenario_of, template, written_out
from pdsim.report.text import printable
from pdsim.scenario.document import parse
from pdsim.scenario.hardware import load_hardware


def init(
    file: Annotated[
        Path, Argument(metavar="FILE", help="Where to write; - prints it. Never overwritten.")
    ] = Path("scenario.yaml"),
    prefill: Annotated[
        str | None, Option(metavar="COMMAND", help="Prefill's SGLang or vLLM command, quoted.")
    ] = None,
    decode: Annotated[
        str | None, Option(metavar="COMMAND", help="Decode's command, quoted.")
    ] = None,
    script: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="A shell script, manifest, compose file or server log. It is read, "
            "and never run. Repeatable.",
        ),
    ] = None,
    variables: Annotated[
        list[str] | None,
        Option(
            "--var",
            metavar="NAME=VALUE",
            help="Give a value to a variable that the script uses but does not set. Repeatable.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="Use this model in place of the commands' --model-path."),
    ] = None,
    hardware: Annotated[
        str | None, Option(metavar="NAME", help="The GPU that the servers run on.")
    ] = None,
    overrides: Overrides = None,
    as_json: Annotated[bool, Option("--json", help="Print what was read, as JSON.")] = False,
) -> None:
    """Write a scenario, from your launch files if you have them."""
    is_printed = str(file) == "-"
    if not is_printed and (not file.name or os.path.isdir(file)):
        raise InputError(f"{file} is a folder; name a file in it")
    found = _read(script or [], dict(zip(ROLES, (prefill, decode), strict=True)), variables or [])
    if not found.launches and (model or hardware or variables):
        raise InputError(
            "--model, --hardware and --var go with --script, or --prefill and --decode"
        )
    conversion = convert_launches(found.launches, model) if found.launches else Conversion()
    conversion.warnings[:0] = dict.fromkeys(found.warnings)
    if hardware:
        load_hardware(hardware)
        conversion.keys["hardware"] = hardware
    text = template()
    if found.launches or overrides:
        text = written_out(conversion, scenario_of(conversion, overrides or ()), file.parent)
    written = None if is_printed else write_new(file, text)
    unset = [f"${name}" for name in dict.fromkeys(found.unset)]
    lines = [f"warning: {warning}" for warning in conversion.warnings]
    lines += [f"not modelled: {entry}" for entry in conversion.unmodelled]
    lines += [f"taken as unset (--var sets one): {', '.join(unset)}"] * bool(unset)
    if as_json:
        account = {
            "file": written and str(written),
            "scenario": parse(text, "the scenario")[0],
            "warnings": conversion.warnings,
            "not_modelled": conversion.unmodelled,
            "unset": unset,
        }
        show(json.dumps(account, indent=2))
    elif written is None:
        show(text)
        for line in lines:
            say(line)
    else:
        lines += [f"{file} is there already, and was left as it is"] * (written != file)
        lines.append(f"wrote {written}; run it with: pdsim run {shlex.quote(str(written))}")
        show(printable("\n".join(lines)))


def _read(scripts: list[Path], commands: dict[Role, str | None], variables: list[str]) -> Found:
    given, found = {}, Found()
    for variable in variables:
        match = re.fullmatch(r"([A-Za-z_]\w*|[1-9][0-9]?)=(.*)", variable, re.DOTALL)
        if not match:
            raise InputError(f"--var {shown(variable)}: expected NAME=VALUE, or 1=VALUE for $1")
        given[match[1]] = match[2]
    for script in scripts:
        found.extend(read_file(script, given))
    for role, command in commands.items():
        if command is not None:
            found.extend(read_command(command, role, given))
    return found
