"""The operators of `${name...}` that cut or change a value."""

import re
from fnmatch import fnmatchcase, translate

_MAX_CHARACTERS = 4096
_MAX_WILDCARDS = 4


def edited(text: str, operator: str, operands: list[str]) -> str | None:
    """None for one that is not understood."""
    pattern = operands[0] if operands else ""
    if len(text) > _MAX_CHARACTERS or pattern.count("*") > _MAX_WILDCARDS:
        return None
    cuts = range(len(text) + 1)
    match operator:
        case "#" | "##":
            ends = [end for end in cuts if fnmatchcase(text[:end], pattern)] or [0]
            return text[ends[0 if operator == "#" else -1] :]
        case "%" | "%%":
            starts = [start for start in cuts if fnmatchcase(text[start:], pattern)] or [len(text)]
            return text[: starts[-1 if operator == "%" else 0]]
        case "/" | "//" | "/#" | "/%":
            glob = translate(pattern)[:-2]  # without the anchor at its end
            regex = {"/#": f"^{glob}", "/%": f"{glob}$"}.get(operator, glob if pattern else "(?!)")
            return re.sub(regex, lambda _: "".join(operands[1:]), text, count=operator != "//")
        case ",,":
            return text.lower()
        case "^^":
            return text.upper()
        case "^":
            return text[:1].upper() + text[1:]
    return None
