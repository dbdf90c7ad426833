"""A script's variables."""

from collections.abc import Iterable
from itertools import takewhile

from pdsim.core.errors import InputError
from pdsim.core.keys import Role
from pdsim.importers.launch.launch import role_named
from pdsim.importers.launch.unknown import input_name, unknown

ARGUMENTS = "@"  # the array of $1, $2 and so on
MAX_WORDS = 2**14
MAX_CHARACTERS = 2**20

# An array maps each index or key to its item. It is replaced, and never changed in place.
Value = str | dict[str, str]


class Variables:
    def __init__(self, values: dict[str, str], assumes_unset: bool) -> None:
        self.values: dict[str, Value] = dict(values)
        # Whether a test of a variable that nothing sets finds it empty, or cannot be decided.
        self.assumes_unset = assumes_unset
        self.associative: set[str] = set()
        self.defaulted: dict[str, None] = {}
        # Inputs that were held against a word that names a role, such as `prefiller`.
        self.role_pickers: dict[str, dict[Role, str]] = {}

    def text(self, name: str) -> str:
        if name.isdecimal() and name != "0" and ARGUMENTS in self.values:
            return self.array(ARGUMENTS).get(str(int(name) - 1), "")
        value = self.values.get(name, unknown(f"${name}"))
        return value if isinstance(value, str) else value.get("0", "")

    def array(self, name: str) -> dict[str, str]:
        value = self.values.get(name, unknown(f"${name}"))
        return value if isinstance(value, dict) else {"0": value}

    def set(self, name: str, value: Value) -> None:
        items = [value] if isinstance(value, str) else value.values()
        check_size(len(items), sum(map(len, items)))
        self.values[name] = value

    def is_empty(self, text: str) -> bool:
        """An input that nothing sets is, and the user is told of it."""
        if name := input_name(text):
            self.defaulted[name] = None
        return bool(name) or not text

    def note_choice(self, text: str, word: str) -> None:
        if (name := input_name(text)) and (role := role_named(word)) and len(word.split()) == 1:
            self.role_pickers.setdefault(name, {}).setdefault(role, word.replace("*", ""))

    def merge(self, outcomes: list[dict[str, Value]], cause: str) -> None:
        """Keeps what all the ways through a condition agree on."""
        self.values = dict(outcomes[0])
        for name in dict.fromkeys(name for outcome in outcomes for name in outcome):
            values = [outcome.get(name, "") for outcome in outcomes]
            if any(value != values[0] for value in values):
                self.values[name] = _agreed(values, unknown(f"${name} ({cause})"))


def indexed(items: Iterable[str]) -> dict[str, str]:
    return {str(index): item for index, item in enumerate(items)}


def check_size(words: int, characters: int = 0) -> None:
    if words > MAX_WORDS or characters > MAX_CHARACTERS:
        raise InputError(
            f"a value is past the limit of {MAX_WORDS:,} words or {MAX_CHARACTERS:,} characters"
        )


def _agreed(values: list[Value], rest: str) -> Value:
    """Flags that some ways add to leave the earlier ones known."""
    lists = [value.split() if isinstance(value, str) else [*value.values()] for value in values]
    alike = takewhile(lambda words: set(words) == {words[0]} != {rest}, zip(*lists, strict=False))
    common = [*(words[0] for words in alike), rest]
    return " ".join(common) if all(isinstance(value, str) for value in values) else indexed(common)
