"""Bad input that is tied to a key, so that whoever read the file can add its name and line."""

from collections.abc import Iterable

from pdsim.core.errors import InputError

KeyPath = tuple[str | int, ...]


class BadKey(InputError):
    def __init__(self, key: KeyPath, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{dotted(self.key)}: {self.problem}" if self.key else self.problem


def dotted(key: KeyPath) -> str:
    return ".".join(shorten(str(part)) for part in key)


def shorten(text: str, length: int = 60) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def shown(value: object) -> str:
    """A user's value, short and with control characters escaped."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return shorten(repr(value))


def closest(word: str, choices: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    folded = {choice.lower(): choice for choice in choices}
    word = word[:100].lower()
    completions = [choice for choice in folded if len(word) > 1 and choice.startswith(word)]
    matches = (
        [choice for choice in completions if choice.partition("-")[0] == word]
        or get_close_matches(word, folded, n=1, cutoff=0.7)
        or sorted(completions, key=len)
    )
    return folded[matches[0]] if matches else None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The likely fix for a name that is not among the choices."""
    choices = list(choices)
    match = closest(word, choices)
    return f"did you mean {match}?" if match else f"use one of {', '.join(choices)}"
