"""What a rule concludes, and the ways of ordering and naming that all rules share."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from pdsim.core.keys import Role
from pdsim.importers.logs.evidence import Event, Evidence, Line, Origin
from pdsim.importers.logs.headers import rank_parts
from pdsim.importers.logs.signs import BY_KIND, Nature
from pdsim.study.triage.result import Category, Wait

# After one of these the process is taken down, so later errors say nothing of the cause.
TIMEOUTS = ("watchdog", "nccl_timeout", "gloo_timeout", "expert_timeout", "rpc_timeout")
_NAMING_PARTS = ("DP", "PP", "TP", "rank")


class Support(NamedTuple):
    origin: Origin
    line: Line
    meaning: str
    repeats: int = 1


@dataclass
class Finding:
    category: Category
    summary: str
    cannot_tell: str
    support: list[Support]
    suspect: str | None = None
    side: Role | None = None
    first_error: Event | None = None
    waits: list[Wait] = field(default_factory=list)
    clues: set[str] = field(default_factory=set)  # for the table of known bugs


@dataclass
class Case:
    """The evidence, with the events that the rules are to consider, earliest first."""

    evidence: Evidence
    events: list[Event]
    _kinds: dict[tuple[str, ...], list[Event]] = field(default_factory=dict)
    _ranks: dict[Role | None, dict[str, dict[str, int]]] = field(default_factory=dict)

    def of_kind(self, *kinds: str) -> list[Event]:
        if kinds not in self._kinds:
            self._kinds[kinds] = [event for event in self.events if event.kind in kinds]
        return self._kinds[kinds]

    def of_nature(self, *natures: Nature) -> list[Event]:
        return [event for event in self.events if nature_of(event) in natures]

    def ranks(self, role: Role | None) -> dict[str, dict[str, int]]:
        """Every rank that may be of this side, with the parts of its name."""
        if role not in self._ranks:
            streams = [each for each in self.evidence.streams if may_be_same(each.role, role)]
            self._ranks[role] = {rank: rank_parts(rank) for s in streams for rank in s.ranks}
        return self._ranks[role]

    def worked_after(self, event: Event, margin_s: float) -> bool:
        """Whether its own server went on to run batches."""
        last_s = self._last_work_s.get((event.stream, event.role))
        return bool(last_s and event.last_s and last_s > event.last_s + margin_s)

    def has_restarted(self, role: Role | None) -> bool:
        """Whether a server logged its arguments after it had run batches."""
        return any(
            (series.stream.starts[-1].time_s or 0) > series.spells[0][0]
            for series in self.evidence.series
            if series.spells and series.stream.starts and may_be_same(series.role, role)
        )

    @cached_property
    def _last_work_s(self) -> dict[tuple[object, Role | None], float]:
        ends = [(s.spells[-1][1], s.stream, s.role) for s in self.evidence.series if s.spells]
        return {(stream, role): end_s for end_s, stream, role in sorted(ends, key=lambda e: e[0])}

    def local_name(self, origin: Origin) -> str:
        """Its rank as the engine's own lines name it, where torch's global rank allows that."""
        rank = origin.rank or ""
        if rank.startswith("rank"):
            return self.global_rank_name(int(rank.removeprefix("rank")), origin.role)
        if origin.stream.engine == "vllm" and rank == "DP0":  # so named even if it is the only one
            return (
                rank if any(parts.get("DP") for parts in self.ranks(origin.role).values()) else ""
            )
        return rank

    def global_rank_name(self, index: int, role: Role | None) -> str:
        ranks = self.ranks(role)
        known = {name for parts in ranks.values() for name in parts}
        # SGLang's DP attention numbers TP ranks across its DP ranks; replicas start again at 0.
        is_replicated = any(parts.get("DP", 0) > parts.get("TP", 0) for parts in ranks.values())
        if "TP" in known and "PP" not in known and not is_replicated:
            return next((rank for rank in ranks if ranks[rank].get("TP") == index), f"TP{index}")
        return f"PP{index}" if known == {"PP"} else f"rank{index}"

    def suspect_among(self, origins: Sequence[Origin]) -> str | None:
        """The part of a name that they all have and the fewest others do; else their side."""
        role = side_of(origins)
        if len({origin.role for origin in origins} - {None}) > 1:
            return None
        if any(origin.rank is None for origin in origins):
            return role
        return self.shared_part([self.local_name(origin) for origin in origins], role) or role

    def shared_part(self, ranks: Sequence[str], role: Role | None) -> str | None:
        first, *others = map(rank_parts, ranks)
        shared = [
            (name, first[name])
            for name in _NAMING_PARTS
            if name in first and all(other.get(name) == first[name] for other in others)
        ]
        known = self.ranks(role).values()
        sharing = {part: sum(k.get(part[0]) == part[1] for k in known) for part in shared}
        return "{}{}".format(*min(shared, key=sharing.__getitem__)) if shared else None

    def who(self, origin: Origin) -> str:
        return f"{origin.role or ''} {self.local_name(origin)}".strip()

    def names(self, origins: Iterable[Origin]) -> str:
        """For a sentence."""
        return listed(
            f"an unnamed {each.role or ''} rank".replace("  ", " ")
            if each.rank is None
            else self.who(each) or "the server"
            for each in origins
        )


def nature_of(event: Event) -> Nature:
    nature = BY_KIND[event.kind].nature
    is_fatal = "fatal" in event.fields
    return "crash" if is_fatal and nature in ("transfer", "expiry", "refusal") else nature


def in_order(events: Iterable[Event]) -> list[Event]:
    """By time. A line without one comes before its file's first time."""

    def key(event: Event) -> tuple[float, str, int]:
        time_s = event.line.time_s or event.stream.first_s or float("inf")
        return time_s, event.line.file, event.line.number

    return sorted(events, key=key)


def precedes(one: Line, other: Line) -> bool:
    if one.time_s and other.time_s and one.time_s != other.time_s:
        return one.time_s < other.time_s
    return one.file == other.file and one.number < other.number


def seconds_between(one: Line, other: Line) -> float:
    """0 where either has no time."""
    return other.time_s - one.time_s if one.time_s and other.time_s else 0.0


def may_be_same(role: Role | None, other: Role | None) -> bool:
    return role is None or other is None or role == other


def side_of(origins: Iterable[Origin]) -> Role | None:
    roles = {origin.role for origin in origins if origin.role}
    return roles.pop() if len(roles) == 1 else None


def cite(events: Iterable[Event]) -> list[Support]:
    return [Support(e, e.line, BY_KIND[e.kind].meaning, e.count) for e in events]


def listed(names: Iterable[str], most: int = 4) -> str:
    """`decode TP0` and `decode TP1` give `decode TP0 and TP1`."""
    unique = sorted(set(names), key=natural)
    side = unique[0].split(" ")[0] + " " if unique else ""
    if side in ("prefill ", "decode ") and all(name.startswith(side) for name in unique):
        unique[1:] = [name.removeprefix(side) for name in unique[1:]]
    if len(unique) > most:
        unique[most - 1 :] = [f"{len(unique) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(unique[:-1]), *unique[-1:]]))


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


def natural(name: str) -> str:
    """Sorts prefill before decode, and TP2 before TP10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name.replace("prefill", "a", 1))
