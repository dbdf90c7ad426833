"""Values that a file does not give, such as `$1` or the output of `hostname`.

One stands inside a text as a token without spaces or quotes, so that it passes through quoting
and splitting as any word does, and can still be named in a warning at the end.
"""

import re

from pdsim.core.problems import shorten

_START, _END = "\ue000", "\ue001"  # from Unicode's private use area
_TOKEN = re.compile(f"{_START}((?:[0-9a-f]{{2}})*){_END}")
_INPUT = re.compile(r"\$(\w+)")


def unknown(description: str) -> str:
    return f"{_START}{description.encode(errors='replace').hex()}{_END}"


def is_known(text: str) -> bool:
    return _START not in text


def is_wholly_unknown(text: str) -> bool:
    return bool(text) and not _TOKEN.sub("", text)


def described(text: str) -> str:
    return _TOKEN.sub(lambda token: bytes.fromhex(token[1]).decode(errors="replace"), text)


def unknowns_in(*texts: str) -> str:
    """Their names alone, since the known text beside them may be a secret."""
    tokens = (token[0] for text in texts for token in _TOKEN.finditer(text))
    return shorten(", ".join(dict.fromkeys(map(described, tokens))), 200)


def input_name(text: str) -> str | None:
    """The variable's name, if the text is just one that the caller of the script may set."""
    match = _INPUT.fullmatch(described(text)) if _TOKEN.fullmatch(text) else None
    return match[1] if match else None
