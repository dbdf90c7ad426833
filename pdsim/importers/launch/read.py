"""Finds the launches in a file, of whichever kind its content shows it to be."""

import re
import shlex
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from io import StringIO
from itertools import chain, islice
from pathlib import Path

from pdsim.core.errors import InputError
from pdsim.core.keys import ROLES, Role
from pdsim.core.limits import MAX_DOCUMENT_BYTES, MAX_LINE_CHARACTERS
from pdsim.core.problems import shown
from pdsim.core.text import open_text, read_text
from pdsim.importers.launch.launch import Found, Launch
from pdsim.importers.launch.logged import MARKS, logged_launch
from pdsim.importers.launch.manifests import is_manifest, read_manifest
from pdsim.importers.launch.programs import NAMES_A_SERVER, FindFile
from pdsim.importers.launch.shell.script import Script
from pdsim.importers.launch.shell.syntax import as_typed, parse
from pdsim.importers.launch.shell.variables import ARGUMENTS, Variables, indexed
from pdsim.importers.launch.unknown import is_known
from pdsim.importers.logs.prefixes import undecorated, unwrap

_FENCE = re.compile(r"^[ \t]*```[^\n`]*\n(.*?)^[ \t]*```", re.MULTILINE | re.DOTALL)
# A target of make or just, whose recipe is shell.
_RECIPE = re.compile(r"^[\w.-]+:[\w .-]*\n(?=\t[\w@]| +(?!\S+: )[\w@].*\\$)", re.MULTILINE)
_MAX_PICKERS = 4


def read_file(path: Path, given: dict[str, str]) -> Found:
    """`given` are variables that the file leaves to whoever runs it."""
    with open_text(path) as file:
        text = file.read(MAX_DOCUMENT_BYTES + 1)
        if len(text) > MAX_DOCUMENT_BYTES or MARKS.search(text):
            rest = iter(partial(file.readline, MAX_LINE_CHARACTERS), "")
            found = _read_log(chain(StringIO(text + next(rest, "")), rest), str(path))
        else:
            with _naming(str(path)):
                found = launches_in(text, str(path), given, partial(_beside, path.parent))
    if not found.launches:
        causes = "".join(f"; {warning}" for warning in found.warnings[:3])
        raise InputError(
            f"{path}: found no command of an SGLang or vLLM server, and no line in which one logs "
            f"its arguments{causes}"
        )
    return found


def read_command(command: str, role: Role, given: dict[str, str]) -> Found:
    """One server's command, or SGLang's flags alone."""
    name = f"--{role}"
    if command.lstrip().startswith("--"):
        command = f"sglang serve {command.lstrip()}"
    if parse(as_typed(command)).has_error:
        try:
            shlex.split(command, comments=True)
        except ValueError as error:
            raise InputError(f"{name}: {str(error).lower()}") from None
    script = Script(Variables(given, assumes_unset=True), partial(_beside, Path()))
    with _naming(name):
        script.read_inner(command, name)
    launches = script.found.launches
    if len(launches) != 1 or launches[0].is_router:
        raise InputError(f"{name}: expected the command of one SGLang or vLLM server, in quotes")
    if launches[0].role not in (None, role):
        raise InputError(f"{name}: its role is {shown(launches[0].role)}; are they swapped?")
    launches[0].role = role
    return Found(launches, script.found.warnings, [*script.variables.defaulted])


def launches_in(text: str, name: str, given: dict[str, str], find_file: FindFile) -> Found:
    text = undecorated(text)
    found, blocks = Found(), list(_FENCE.finditer(text))
    starts: list[int] = []  # the first line of each block
    if blocks and not is_manifest(text) and not text.startswith("#!"):
        # Markdown. Its shell blocks are one script, and every block keeps its line numbers.
        page, text = text, ""
        for block in blocks:
            above = page.count("\n", 0, block.start(1))
            starts.append(above + 1)
            if not is_manifest(block[1]):
                text += "\n" * (above - text.count("\n")) + block[1]
            elif NAMES_A_SERVER.search(block[1]):
                found.extend(read_manifest("\n" * above + block[1], name, given, find_file))
    elif _RECIPE.search(text) and not re.search(r"(?m)^(kind|services):", text):
        text = re.sub(r"(?m)^\t[@-]", "\t", _RECIPE.sub(lambda target: f"# {target[0]}", text))
    elif is_manifest(text):
        return read_manifest(text, name, given, find_file)
    found.extend(_read_script(text, name, given, find_file))
    found.warnings += _repeats_on_a_page(found.launches, name, starts)
    return found


def _repeats_on_a_page(launches: list[Launch], name: str, starts: list[int]) -> list[str]:
    """A page often shows one server in several ways, and nothing marks them as alternatives."""
    blocks: dict[Role | None, set[int]] = defaultdict(set)
    for launch in launches:
        if not launch.is_router and (line := re.match(rf"{re.escape(name)}:(\d+)", launch.where)):
            blocks[launch.role].add(bisect(starts, int(line[1])))
    return [
        f"{name}: {len(own)} of its code blocks start {role or 'a'} server{'s' * bool(role)}, and "
        "all were counted; if they are alternatives, give one alone"
        for role, own in blocks.items()
        if len(own) > 1
    ]


def _read_script(text: str, name: str, given: dict[str, str], find_file: FindFile) -> Found:
    def manifest(text: str, where: str) -> Found | None:
        return read_manifest(text, where, {}, find_file) if is_manifest(text) else None

    def follow(values: dict[str, str], assumes_unset: bool = True) -> Script:
        script = Script(Variables(values, assumes_unset), find_file, manifest)
        if "1" in given or values.get("1", "").startswith("-"):
            last = max(int(name) for name in values if name.isdecimal())
            arguments = (values.get(str(number), "") for number in range(1, last + 1))
            script.variables.set(ARGUMENTS, indexed(arguments))
        script.read_file(text, name)
        if not assumes_unset:
            script.call_unreached()
        elif not any(not launch.is_router for launch in script.found.launches):
            return follow(values, assumes_unset=False)
        script.found.unset = [*script.variables.defaulted]
        return script

    script = follow(given)
    pickers, launches = script.variables.role_pickers, script.found.launches
    if not {launch.role for launch in launches if not launch.arms} >= set(ROLES):
        pickers = pickers | follow(given, assumes_unset=False).variables.role_pickers
    for picker, words in islice(pickers.items(), _MAX_PICKERS):
        scripts = {role: follow(given | {picker: words.get(role, role)}) for role in ROLES}
        if found := _one_role_each(scripts, launches):
            found.warnings.append(
                f"{name}: ${picker} picks the role, so it was read once for each; "
                "the file does not say how many times each is started"
            )
            return found
    script.found.warnings += script.missed()
    return script.found


def _one_role_each(scripts: dict[Role, Script], undecided: list[Launch]) -> Found | None:
    found = Found([launch for launch in undecided if launch.is_router])
    for role, script in scripts.items():
        servers = [launch for launch in script.found.launches if not launch.is_router]
        if not servers or any(launch.role not in (role, None) for launch in servers):
            return None
        for launch in servers:
            launch.role = role
        found.extend(Found(servers, script.found.warnings, script.found.unset))
    return found


def _read_log(lines: Iterable[str], name: str) -> Found:
    launches: dict[str, Launch] = {}
    warnings = []
    for number, line in enumerate(lines, 1):
        if "args" in line and MARKS.search(line):
            unwrapped = unwrap(line)
            if launch := logged_launch(unwrapped.text):
                launch.where, launch.names = f"{name}:{number}", [unwrapped.source, Path(name).name]
                launch.identity = f"{name} {unwrapped.source} {launch.identity}"
                if earlier := launches.get(launch.identity):
                    warnings.append(f"{earlier.where}: left out, as a later line has its address")
                launches[launch.identity] = launch
    return Found([*launches.values()], warnings[-3:])


def _beside(folder: Path, path: str) -> str | None:
    """A file that a script names. Its folder is seldom known, so each tail of the path is tried."""
    parts = [part for part in Path(path).parts if part != "/"]
    for start in range(len(parts)):
        tail = "/".join(parts[start:])
        if is_known(tail) and "\0" not in tail and len(tail) < 255 and (folder / tail).is_file():
            return read_text(folder / tail)
    return None


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InputError(f"{name}: its functions or brackets nest too deeply to follow") from None
    except InputError as error:
        raise InputError(
            str(error) if str(error).startswith(name) else f"{name}: {error}"
        ) from None
