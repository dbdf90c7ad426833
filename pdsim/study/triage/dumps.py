"""The rule that compares the stacks of one server's ranks."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pdsim.core.keys import Role
from pdsim.importers.logs.evidence import Stack
from pdsim.importers.logs.headers import rank_parts
from pdsim.study.triage.finding import (
    TIMEOUTS,
    Case,
    Finding,
    Support,
    duration,
    may_be_same,
    side_of,
)
from pdsim.study.triage.positions import EVERY_TURN, Position, described, position_of
from pdsim.study.triage.result import Wait
from pdsim.study.triage.stalls import SILENCE_S, silence_s, stall_signs

_PASSED_IDLE = ("host", "idle", "send", "receive")
_NOT_RANKS = ("tokenizer", "controller", "apiserver", "coordinator", "launch_server", "router")


class Standing(NamedTuple):
    stack: Stack  # its latest
    position: Position
    has_moved: bool | None  # since the dump before; None if there is only one


def standings(stacks: Iterable[Stack]) -> list[Standing]:
    by_process: dict[object, list[Stack]] = defaultdict(list)
    for stack in stacks:
        if not any(name in stack.process.lower() for name in _NOT_RANKS):
            where = (stack.stream.source, stack.pid) if stack.pid else stack.stream.file
            by_process[stack.role, stack.rank, stack.process, where].append(stack)
    found = []
    for dumps in by_process.values():
        *before, last = (position_of(stack.frames) for stack in dumps[-2:])
        found.append(Standing(dumps[-1], last, before[0][:2] != last[:2] if before else None))
    return found


def compared_stacks(case: Case) -> Finding | None:
    findings = [_compare(case, server) for server in _servers(standings(case.evidence.stacks))]
    return min(filter(None, findings), key=lambda f: f.category == "unknown", default=None)


def _servers(ranks: list[Standing]) -> list[list[Standing]]:
    """One side's ranks are one server, unless a rank is there twice: then each file is."""
    sides: dict[object, list[Standing]] = defaultdict(list)
    for rank in ranks:
        if rank.position.stand != "idle" or rank.stack.stream.engine != "vllm":
            sides[rank.stack.role].append(rank)
    servers: dict[object, dict[object, Standing]] = defaultdict(dict)
    for role, members in sides.items():
        names = [member.stack.rank or member.stack for member in members]
        is_one = len(set(names)) == len(names) and all(m.stack.rank != "" for m in members)
        for name, member in zip(names, members, strict=True):
            servers[role if is_one else (role, member.stack.stream)][name] = member
    return [list(server.values()) for server in servers.values()]


def _compare(case: Case, ranks: list[Standing]) -> Finding | None:
    finding = _awaited(case, ranks) or _mismatched(case, ranks)
    if not finding:
        return None
    finding.side = side_of(rank.stack for rank in ranks)
    finding.clues |= {frame.function for rank in ranks for frame in rank.stack.frames[:8]}
    signs = stall_signs(case, finding.side) or _silent_while_busy(case, ranks, finding.side)
    has_moved = any(rank.has_moved for rank in ranks)
    if has_moved and not case.of_kind(*TIMEOUTS):
        return None
    # Healthy ranks pass through the same frames, but are hardly ever caught on a full socket.
    is_caught = len(ranks) > 1 and "blocked" in finding.clues
    if not (signs or is_caught or all(rank.has_moved is False for rank in ranks)):
        finding.category, finding.suspect, finding.waits = "unknown", None, []
        finding.summary += " But healthy ranks pass there too, and nothing shows a stall."
        finding.cannot_tell = "Whether they stay there: take a second dump."
    finding.support += signs[:2]
    return finding


def _silent_while_busy(case: Case, ranks: list[Standing], side: Role | None) -> list[Support]:
    """An idle server logs no batch either, but its ranks only go round their loop."""
    if all(rank.position in EVERY_TURN or rank.position.stand in _PASSED_IDLE for rank in ranks):
        return []
    return [
        Support(series, series.loads[-1].line, f"no batch for {duration(silent_s)} after this")
        for series in case.evidence.series
        if may_be_same(series.role, side) and (silent_s := silence_s(case, series)) >= SILENCE_S
    ]


def _awaited(case: Case, ranks: list[Standing]) -> Finding | None:
    """A rank outside every collective is the one that the others wait for."""

    def standing(*stands: str) -> list[Standing]:
        return [rank for rank in ranks if rank.position.stand in stands]

    waiters = standing("collective", "send", "receive", "gpu")
    outside = standing("blocked") or standing("host")
    if not outside and 0 < len(standing("gpu")) <= len(standing("collective")):
        outside, waiters = standing("gpu"), standing("collective")
    is_blocked = bool(standing("blocked"))
    if not outside or not (waiters or is_blocked):
        return None
    stacks = [rank.stack for rank in outside]
    names = [case.local_name(stack) for stack in stacks]
    if not is_blocked and len(outside) > 1 and not case.shared_part(names, stacks[0].role):
        return None
    waits = [
        Wait([_name(case, r) for r in group], [_name(case, r) for r in outside], where)
        for where, group in _by_position(waiters).items()
    ]
    summary = "; ".join(
        f"{case.names(r.stack for r in group)} {_is(group)} {where}"
        for where, group in _by_position([*outside, *waiters]).items()
    )
    unknown = {
        "blocked": "Why the other end of that call does not answer.",
        "gpu": "Which kernel is stuck, and whether it is a collective that the others left out.",
    }.get(outside[0].position.stand, "Why it stays in that function.")
    suspect = case.suspect_among(stacks)
    clues = {"blocked"} if is_blocked else set()
    support = _support([*outside, *waiters])
    return Finding(
        "blocked_peer", f"{summary}.", unknown, support, suspect, waits=waits, clues=clues
    )


def _mismatched(case: Case, ranks: list[Standing]) -> Finding | None:
    stages: dict[int, list[Standing]] = defaultdict(list)
    for rank in ranks:
        stages[rank_parts(rank.stack.rank).get("PP", 0)].append(rank)
    for members in stages.values():
        if finding := _in_different_collectives(case, members):
            return finding
    sending = [[r for r in members if r.position.stand == "send"] for members in stages.values()]
    known = {parts.get("PP", 0) for parts in case.ranks(ranks[0].stack.role).values()}
    if len(stages) > 1 and all(sending) and set(stages) == known | set(range(len(stages))):
        senders = [rank for members in sending for rank in members]
        waits = [Wait([_name(case, r) for r in senders], [], "sending to the next stage")]
        summary = "Every pipeline stage is sending to the next, so none receives."
        unknown = "Which stage should have received first."
        return Finding(
            "collective_mismatch", summary, unknown, _support(senders), waits=waits, clues={"ring"}
        )
    return None


def _in_different_collectives(case: Case, ranks: list[Standing]) -> Finding | None:
    inside = [rank for rank in ranks if rank.position.stand == "collective"]
    if not all(rank.position.caller for rank in inside if "vote on" in rank.position.where):
        inside = [r._replace(position=r.position._replace(caller="")) for r in inside]  # cut short
    groups = _by_position(inside)
    if len(groups) < 2:
        return None
    summary = "; ".join(
        f"{case.names(r.stack for r in group)} {_is(group)} {where}"
        for where, group in groups.items()
    )
    indices = {rank_parts(rank.stack.rank).get("TP") for rank in ranks}
    known = {parts.get("TP") for parts in case.ranks(ranks[0].stack.role).values()}
    is_whole = indices == {None} or indices >= (known - {None}) | set(range(len(indices)))
    if not is_whole or len(inside) < len(ranks):
        unknown = "Whether they wait for each other, or for a rank that is not among them."
        return Finding("unknown", f"{summary}.", unknown, _support(ranks))
    fewest, *others = sorted(groups.values(), key=len)
    is_odd = len(others) == 1 and len(fewest) < len(others[0])
    names = [case.local_name(rank.stack) for rank in fewest]
    suspect = case.shared_part(names, fewest[0].stack.role) if is_odd else None
    waits = [
        Wait(
            [_name(case, r) for r in group], [_name(case, r) for r in inside if r not in group], at
        )
        for at, group in groups.items()
    ]
    unknown = "Which of them took the wrong turn, and why."
    return Finding(
        "collective_mismatch", f"{summary}.", unknown, _support(inside), suspect, waits=waits
    )


def _by_position(ranks: list[Standing]) -> dict[str, list[Standing]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[described(rank.position)].append(rank)
    return groups


def _support(ranks: list[Standing]) -> list[Support]:
    return [
        Support(group[0].stack, group[0].stack.line, where, len(group))
        for where, group in _by_position(ranks).items()
    ]


def _name(case: Case, rank: Standing) -> str:
    return case.who(rank.stack) or rank.stack.process or rank.stack.line.file


def _is(group: list[Standing]) -> str:
    return "is" if len(group) == 1 else "are"
