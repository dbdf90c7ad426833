"""`pdsim init`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pdsim.cli.output import show
from pdsim.core.errors import InputError
from pdsim.core.files import write_new
from pdsim.core.keys import ROLES
from pdsim.core.text import read_text
from pdsim.importers.launch.compose import converted, template
from pdsim.importers.launch.sglang_flags import convert_launches
from pdsim.importers.launch.shell import Launch, find_launches, server_launch
from pdsim.report.text import printable
from pdsim.scenario.schema import Scenario


def init(
    file: Annotated[
        Path, Argument(metavar="FILE", help="Where to write; - prints it. Never overwritten.")
    ] = Path("scenario.yaml"),
    prefill: Annotated[
        str | None, Option(metavar="COMMAND", help="Prefill's sglang.launch_server line, quoted.")
    ] = None,
    decode: Annotated[str | None, Option(metavar="COMMAND", help="Decode's, likewise.")] = None,
    script: Annotated[
        Path | None, Option(metavar="FILE", help="A shell script with both; it is not run.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Use this in place of their --model-path.")
    ] = None,
    hardware: Annotated[
        str | None, Option(metavar="NAME", help="The GPU that they run on.")
    ] = None,
) -> None:
    """Write a commented scenario, or convert SGLang's command lines into one."""
    launches: list[Launch] = find_launches(read_text(script), str(script)) if script else []
    for role, command in zip(ROLES, (prefill, decode), strict=True):
        if command is not None:
            launches.append(server_launch(command, role))
    unmodelled = []
    if script or launches:
        conversion = convert_launches(launches, model)
        text = converted(conversion, hardware or Scenario().hardware, file.parent)
        unmodelled = conversion.unmodelled
    elif model or hardware:
        raise InputError("--model and --hardware go with --script, or --prefill and --decode")
    else:
        text = template()
    if str(file) == "-":
        show(text)
        return
    if not file.name or os.path.isdir(file):
        raise InputError(f"{file} is a folder; name a file in it")
    written = write_new(file, text)
    lines = [f"not modelled: {entry}" for entry in unmodelled]
    if written != file:
        lines.append(f"{file} is there already, and was left as it is")
    lines.append(f"wrote {written}; run it with: pdsim run {shlex.quote(str(written))}")
    show(printable("\n".join(lines)))
