"""Finds SGLang's launch commands in shell text. Nothing in the text is run."""

import re
import shlex
from collections.abc import Iterable, Iterator

from msgspec import Struct

from pdsim.core.errors import InputError
from pdsim.core.problems import shown

_SERVER = "sglang.launch_server"
_ROUTERS = ("sglang_router.launch_router", "sglang-router")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")
_COMMENT = re.compile(r"""("(?:[^"\\]|\\.)*"|'[^']*')|(?<!\S)#.*""")
_MENTIONS = frozenset(("echo", "printf", "grep", "pgrep", "pkill"))  # name a server, start none
_MORE_FLAGS = re.compile(r"\$\{?(@|\*|\w*(ARGS|FLAGS|OPTS|OPTIONS|EXTRA))", re.IGNORECASE)
_MAX_WORD_CHARACTERS = 2**16
_MAX_QUOTING = 3


class Launch(Struct):
    is_router: bool
    # Flags, then environment variables. A flag without a value has "true".
    settings: dict[str, str]


def find_launches(text: str, name: str) -> list[Launch]:
    launches = []
    variables: dict[str, str] = {}
    for command in _unwrapped(_commands(text, name), variables, name, _MAX_QUOTING):
        words = [_expand(word, variables) for word in command]
        assigned = {match[1]: match[2] for match in map(_ASSIGNMENT.fullmatch, words) if match}
        start = next((index + 1 for index in range(len(words)) if _starts(words, index)), None)
        if start is None:
            variables |= assigned
            continue
        environment = {k: v for k, v in (variables | assigned).items() if k.startswith("SGLANG_")}
        # An unquoted variable often holds several flags.
        arguments = [
            part
            for written, word in zip(command[start:], words[start:], strict=True)
            for part in (word.split() if written != word and word.startswith("--") else [word])
        ]
        launches.append(Launch(words[start - 1] in _ROUTERS, _flags_of(arguments) | environment))
    return launches


def server_launch(command: str, role: str) -> Launch:
    """One server's command, or its flags alone."""
    name = f"--{role}"
    if command.lstrip().startswith("--"):
        command = f"{_SERVER} {command}"
    launches = find_launches(command, name)
    if len(launches) != 1 or launches[0].is_router:
        raise InputError(f"{name}: expected one {_SERVER} command, in quotes")
    mode = launches[0].settings.setdefault("--disaggregation-mode", role)
    if mode != role:
        raise InputError(f"{name}: its --disaggregation-mode is {shown(mode)}; are they swapped?")
    return launches[0]


def _flags_of(words: list[str]) -> dict[str, str]:
    flags: dict[str, list[str]] = {}
    values = flags.setdefault("--model-path", [])  # `sglang serve MODEL` needs no flag for it
    for word in words:
        if word.startswith("$") and (values or _MORE_FLAGS.match(word)):
            flags[word] = []  # it may hold any flags, so it is listed with those not modelled
        elif word.startswith("--"):
            flag, equals, value = word.partition("=")
            values = flags[flag.replace("_", "-")] = [value] if equals else []
        elif word:
            values.append(word)
    if not flags["--model-path"]:
        del flags["--model-path"]
    return {flag: " ".join(values) or "true" for flag, values in flags.items()}


def _starts(words: list[str], index: int) -> bool:
    is_serve = index > 0 and words[index] == "serve" and words[index - 1].endswith("sglang")
    return is_serve or words[index] in (_SERVER, *_ROUTERS)


def _unwrapped(
    commands: Iterable[list[str]], variables: dict[str, str], name: str, depth: int
) -> Iterator[list[str]]:
    """Opens a launch that is held in one word, as by `bash -c`, `ssh` or a variable."""
    for command in commands:
        if command and command[0] in _MENTIONS:
            continue
        words = [_expand(word, variables) for word in command]
        at = next((index for index, word in enumerate(words) if _holds_launch(word)), None)
        if at is None or not depth or _is_assignment(command[: at + 1]):
            yield command
            continue
        inner = list(_commands(words[at].strip(), name))
        inner[0][:0] = command[:at]
        inner[-1] += command[at + 1 :]
        yield from _unwrapped(inner, variables, name, depth - 1)


def _holds_launch(word: str) -> bool:
    parts = word.split()
    return len(parts) > 1 and any(_starts(parts, index) for index in range(len(parts)))


def _is_assignment(command: list[str]) -> bool:
    return all(word in ("export", "local") or _ASSIGNMENT.fullmatch(word) for word in command)


def _as_typed(text: str) -> str:
    """Undoes what a web page or a chat does to a pasted command."""
    text = re.sub(r"(?<!\S)[\u2013\u2014]-?(?=[a-z])", "--", text.replace("\u00a0", " "))
    return re.sub(r"\\[ \t]*\n|\\[ \t]+(?=--)", " ", text)


def _commands(text: str, name: str) -> Iterator[list[str]]:
    text = _COMMENT.sub(lambda match: match[1] or "", _as_typed(text))
    text = re.sub(r"(?<!\S)\d+(?=>)", "", text)  # the 2 of 2>&1 is no flag's value
    lexer = shlex.shlex(text, posix=True, punctuation_chars="&|;<>\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    command: list[str] = []
    try:
        for word in lexer:
            if word and not word.strip(lexer.punctuation_chars):
                yield command
                command = []
            else:
                command.append(word)
    except ValueError as error:
        raise InputError(
            f"{name}: {str(error).lower()}, after {shown(' '.join(command))}"
        ) from None
    yield command


def _expand(word: str, variables: dict[str, str]) -> str:
    """Only the text's own variables: the environment here is not the server's."""

    def value_of(match: re.Match[str]) -> str:
        return variables.get(match[1] or match[2], match[0] if match[3] is None else match[3])

    return _VARIABLE.sub(value_of, word, count=64)[:_MAX_WORD_CHARACTERS]
