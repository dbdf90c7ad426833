"""One server's flags, as they are turned into a scenario's keys."""

import re
from collections.abc import Mapping
from typing import Any

from pdsim.core.keys import Role
from pdsim.core.problems import BadKey, shown
from pdsim.importers.launch.launch import Launch
from pdsim.importers.launch.unknown import is_known, unknowns_in
from pdsim.scenario.convert import convert
from pdsim.scenario.document import plain_scalar
from pdsim.scenario.schema import Scenario

DTYPES = {
    **dict.fromkeys(("auto", "bfloat16"), "bf16"),
    **dict.fromkeys(("half", "float16"), "fp16"),
    **dict.fromkeys(("float", "float32"), "fp32"),
}
KV_CACHE_DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("bf16", "bfloat16", "float16"), "bf16"),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2"), "fp8"),
}
QUANTIZATIONS = {
    **dict.fromkeys(("fp8", "w8a8_fp8", "modelopt_fp8", "fbgemm_fp8"), "fp8"),
    **dict.fromkeys(("modelopt_fp4", "mxfp4", "petit_nvfp4"), "fp4"),
}
_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


class Flags:
    """Each is taken out as it is read, so those that are left are not modelled."""

    def __init__(self, launch: Launch, role: Role, suffixes: Mapping[str, int] = _SUFFIXES) -> None:
        self.left, self.role = dict(launch.settings), role
        self.keys: dict[str, Any] = {}  # dotted
        self.problems: list[str] = []
        self._suffixes = suffixes

    def take(self, flag: str) -> Any:
        """None if it is absent or unknown."""
        text = self.left.pop(flag, None)
        if text is None:
            return None
        if not is_known(text):
            self.problems.append(f"{flag} was left out, since {unknowns_in(text)} is not known")
            return None
        sized = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?)(\w\w?)", text)
        if sized and sized[2] in self._suffixes:
            return round(float(sized[1]) * self._suffixes[sized[2]])
        return plain_scalar(text)

    def count(self, flag: str) -> int | None:
        value = self.take(flag)
        if value is None or (type(value) is int and value > 0):
            return value
        self.problems.append(f"{flag} was left out: {shown(value)} is not a count")
        return None

    def copy(self, flag: str, key: str, choices: Mapping[str, str] | None = None) -> None:
        """A value that is not among the choices stays with those not modelled."""
        text = self.left.get(flag, "")
        if choices is None or not is_known(text):
            self.put(key, self.take(flag), flag)
        elif text in choices:
            self.put(key, choices[self.left.pop(flag)], flag)

    def put(self, key: str, value: Any, flag: str) -> None:
        """A key that starts with a dot is this side's own."""
        key = self.role + key if key.startswith(".") else key
        if value is None:
            return
        try:
            convert(nested({key: value}), Scenario)
            self.keys[key] = value
        except BadKey as error:
            self.problems.append(f"{flag} was left out: {error.problem.partition(';')[0]}")


def nested(keys: dict[str, Any]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in keys.items():
        block, _, name = key.rpartition(".")
        (data.setdefault(block, {}) if block else data)[name] = value
    return data


def unabbreviated(name: str, known: set[str], aliases: dict[str, str]) -> str:
    """Both engines take any start of a flag that fits no other."""
    if name.startswith("--") and name not in known and name not in aliases:
        fitting = {aliases.get(flag, flag) for flag in (*known, *aliases) if flag.startswith(name)}
        if len(fitting) == 1:
            return fitting.pop()
    return aliases.get(name, name)
