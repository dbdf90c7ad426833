"""One server's or router's command, whichever kind of file it stood in."""

import re
from typing import Literal

from msgspec import Struct

from pdsim.core.keys import ROLES, Role

Program = Literal["sglang", "vllm", "router"]


class Launch(Struct):
    engine: Program
    # Flags by their full names, then environment variables. A flag without a value has "true".
    settings: dict[str, str]
    role: Role | None = None  # as the command itself states it
    where: str = ""  # the file and line
    copies: int = 1
    # The names around it, nearest first. They are all that tells some vLLM servers' roles.
    names: list[str] = []
    doubts: list[str] = []  # each ends a sentence that begins with `where`
    # The arm that it stands in, of each condition that could not be decided.
    arms: dict[int, int] = {}
    gpus: int | None = None  # that its container or its command is given
    pods: int | None = None  # of one server, where a manifest says
    identity: str | None = None  # of a logged one; the same again is a restart

    @property
    def is_router(self) -> bool:
        return self.engine == "router"


class Found(Struct):
    launches: list[Launch] = []
    warnings: list[str] = []
    unset: list[str] = []  # variables whose defaults were taken

    def extend(self, other: "Found") -> None:
        self.launches += other.launches
        self.warnings += other.warnings
        self.unset += other.unset


def role_named(text: str) -> Role | None:
    named = [role for role in ROLES if re.search(role, text, re.IGNORECASE)]
    return named[0] if len(named) == 1 else None
