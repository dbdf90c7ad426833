"""The small commands that scripts work their values out with."""

import posixpath
import re
import shlex

from pdsim.importers.launch.shell.arithmetic import calculate, whole_number
from pdsim.importers.launch.shell.variables import ARGUMENTS, MAX_WORDS, Variables, indexed
from pdsim.importers.launch.unknown import is_known, unknown

_PLACE = re.compile(r"%[sdq]")


def output_of(words: list[str], variables: Variables) -> str | None:
    """What it would print, where the words alone tell."""
    match words:
        case ["echo", "-n" | "-e" as flag, *rest]:
            return " ".join(rest) + "\n" * (flag == "-e")
        case ["echo", *rest]:
            return " ".join(rest) + "\n"
        case ["printf", layout, *rest] if len(_PLACE.findall(layout)) == layout.count("%"):
            return _formatted(layout.replace("\\n", "\n"), rest) if layout != "-v" else None
        case _ if not is_known("".join(words)):
            return None
        case ["seq", "-s", separator, *rest]:
            return _sequence(rest, separator)
        case ["seq", flag, *rest] if flag.startswith("-s"):
            return _sequence(rest, flag[2:])
        case ["seq", *rest]:
            return _sequence(rest, "\n")
        case ["expr", *rest] if (number := calculate(" ".join(rest), variables)) is not None:
            return f"{number}\n"
        case ["basename", path]:
            return posixpath.basename(path.rstrip("/"))
    return None


def set_variables(words: list[str], fed: str | None, variables: Variables) -> bool:
    """Does what `read` and its like do. False for any other command."""
    match words:
        case ["shift", *count]:
            if ARGUMENTS in variables.values:
                left = [*variables.array(ARGUMENTS).values()][whole_number("".join(count)) or 1 :]
                variables.set(ARGUMENTS, indexed(left))
        case ["set", "--", *arguments]:
            variables.set(ARGUMENTS, indexed(arguments))
        case ["let", *expressions]:
            for expression in expressions:
                calculate(expression, variables)
        case ["printf", "-v", name, *rest]:
            variables.set(name, output_of(["printf", *rest], variables) or unknown("$(printf)"))
        case ["read" | "mapfile" | "readarray" as command, *rest]:
            _read(command, rest, fed, variables)
        case _:
            return False
    return True


def _read(command: str, words: list[str], fed: str | None, variables: Variables) -> None:
    names = [word for word in words if word.isidentifier()]
    flags = "".join(word for word in words if word.startswith("-"))
    if fed is None or not is_known(fed):
        for name in names:
            variables.set(name, unknown(f"${name} (read as it runs)"))
        return
    separators = variables.text("IFS") if "IFS" in variables.values else " \t\n"
    line = fed if "d" in flags else fed.partition("\n")[0]
    if command != "read":
        items = fed.splitlines()
    elif separators and (len(names) > 1 or "a" in flags):
        items = [item for item in re.split(f"[{re.escape(separators)}]", line) if item]
    else:
        items = [line.strip()]
    if names and (command != "read" or "a" in flags):
        variables.set(names[-1], indexed(items))
        return
    for at, name in enumerate(names):
        variables.set(name, separators[:1].join(items[at : None if name == names[-1] else at + 1]))


def _formatted(layout: str, values: list[str]) -> str:
    plain = _PLACE.split(layout)
    if "%q" in layout:
        values = [shlex.quote(value) if is_known(value) else value for value in values]
    rounds = range(0, len(values), len(plain) - 1) if values and plain[1:] else [0]
    return "".join(
        plain[0]
        + "".join("".join(values[at : at + 1]) + text for at, text in enumerate(plain[1:], start))
        for start in rounds
    )


def _sequence(words: list[str], separator: str) -> str | None:
    numbers = [number for word in words if (number := whole_number(word)) is not None]
    if not 1 <= len(numbers) == len(words) <= 3 or numbers[1:-1] == [0]:
        return None
    first, step = numbers[0] if numbers[1:] else 1, numbers[1] if numbers[2:] else 1
    sequence = range(first, numbers[-1] + (1 if step > 0 else -1), step)
    return None if sequence[MAX_WORDS:] else separator.join(map(str, sequence)) + "\n"
