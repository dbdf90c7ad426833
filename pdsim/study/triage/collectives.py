"""Rules that compare what ranks logged: NCCL's counts, held batches and pipeline stages."""

import re
from collections import defaultdict
from itertools import pairwise

from pdsim.importers.logs.evidence import Event, Load, Series
from pdsim.importers.logs.headers import rank_parts
from pdsim.study.triage.finding import Case, Finding, Support, cite, listed, side_of
from pdsim.study.triage.result import Wait
from pdsim.study.triage.stalls import stall_signs

_SAME_SIZE_EVERYWHERE = ("ALLREDUCE", "BROADCAST", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")
_COMPARED_BATCHES = 32
_MOST_LAG = 8  # batches by which one stage's log may be ahead of the next one's


def flight_record(case: Case) -> Finding | None:
    reports, named = case.of_kind("not_joined"), case.of_kind("missing_ranks")
    indices = re.findall(r"\d{1,9}", named[0].fields["ranks"]) if reports and named else []
    if not indices:
        return None
    role = reports[0].role
    ranks = [case.global_rank_name(int(index), role) for index in indices]
    return Finding(
        "blocked_peer",
        f"By the flight recorder, {listed(ranks)} never joined a collective that others wait in.",
        "What held it back, and whether only its dump is missing.",
        cite([reports[0], named[0]]),
        case.shared_part(ranks, role),
        role,
        waits=[Wait(["the rest of the group"], ranks, "in an NCCL collective")],
    )


def nccl_counts(case: Case) -> Finding | None:
    """Numbers are comparable within one process group only."""
    timeouts = {(event.stream, event.rank): event for event in case.of_kind("nccl_timeout")[::-1]}
    groups: dict[object, list[Event]] = defaultdict(list)
    for event in case.of_kind("nccl_progress"):
        groups[event.role, event.fields["group"]].append(event)
    for members in groups.values():
        ranks = [event.rank for event in members]
        if None in ranks or len(set(ranks)) < len(ranks):  # of several servers, or several runs
            continue
        waiting = [timeouts[e.stream, e.rank] for e in members if (e.stream, e.rank) in timeouts]
        waiting = [e for e in waiting if e.fields["operation"] not in _POINT_TO_POINT]
        if waiting and (finding := _differing(case, waiting) or _late(case, members, waiting)):
            finding.first_error, finding.side = waiting[0], side_of(members)
            return finding
    return None


def _differing(case: Case, waiting: list[Event]) -> Finding | None:
    calls: dict[str, list[Event]] = defaultdict(list)
    for event in waiting:
        if event.fields["sequence"] == waiting[0].fields["sequence"]:
            call, size = event.fields["operation"], event.fields.get("size")
            calls[f"{call} of {size}" if call in _SAME_SIZE_EVERYWHERE else call].append(event)
    if len(calls) < 2:
        return None
    parts = "; ".join(f"{call} on {case.names(events)}" for call, events in calls.items())
    summary = f"Collective {waiting[0].fields['sequence']} of one group differs by rank: {parts}."
    support = cite(events[0] for events in calls.values())
    suspect = _odd_one(case, list(calls.values()))
    return Finding("collective_mismatch", summary, "Why they differ.", support, suspect)


def _late(case: Case, members: list[Event], waiting: list[Event]) -> Finding | None:
    sequence, role = min(int(event.fields["sequence"]) for event in waiting), waiting[0].role
    behind = [event for event in members if int(event.fields["enqueued"]) < sequence]
    late, how = [case.local_name(event) for event in behind], "had not issued"
    if not late:
        # Only where the group is all ranks can a silent one be told from one outside the group.
        indices = {int(event.fields["group_rank"]) for event in members}
        is_world = all(event.rank == f"rank{event.fields['group_rank']}" for event in members)
        size = max(indices) + 1
        absent = set(range(size)) - indices
        if not is_world or len(absent) != 1 or size < 4 or size & (size - 1):
            return None
        late, how = [case.global_rank_name(absent.pop(), role)], "alone reports no wait in"
    return Finding(
        "blocked_peer",
        f"{listed(late)} {how} collective {sequence}, in which {case.names(waiting)} timed out.",
        "What held it back; and a paste that lacks its lines would look the same.",
        cite([*behind, *waiting]),
        case.shared_part(late, role),
        waits=[Wait([case.who(event) for event in waiting], late, "in an NCCL collective")],
    )


def held_batches(case: Case) -> Finding | None:
    """The TP ranks of one DP rank and stage run the same requests; other ranks do not."""
    groups: dict[object, dict[str, list[Event]]] = defaultdict(lambda: defaultdict(list))
    for event in {(e.stream, e.rank): e for e in case.of_kind("held_batch")}.values():
        parts = rank_parts(event.rank)
        if "TP" in parts:
            requests = event.fields.get("requests", "")
            groups[event.stream, parts.get("DP"), parts.get("PP")][requests].append(event)
    for batches in groups.values():
        # A paste may cut a list short, so a list that begins another is no proof.
        if not all(max(batches, key=len).startswith(each) for each in batches):
            firsts = [events[0] for events in batches.values()]
            return Finding(
                "collective_mismatch",
                f"{case.names(firsts)} hold different batches, though they run each step together.",
                "Which batch is right, and when their queues began to differ.",
                cite(firsts),
                _odd_one(case, list(batches.values())),
                side_of(firsts),
                clues={"batches_differ"},
            )
    return None


def _odd_one(case: Case, camps: list[list[Event]]) -> str | None:
    fewest, *others = sorted(camps, key=len)
    if len(others) > 1 or len(fewest) == len(others[0]):
        return None
    return case.shared_part([case.local_name(event) for event in fewest], fewest[0].role)


def pipeline_stages(case: Case) -> Finding | None:
    """Every stage runs the same batches in the same order."""
    stages = [s for s in case.evidence.series if "PP" in rank_parts(s.rank) and s.loads[-1].batch]
    pipelines: dict[object, dict[int, Series]] = defaultdict(dict)
    for series in stages:
        parts = rank_parts(series.rank)
        is_unique = sum((s.rank, s.role) == (series.rank, series.role) for s in stages) == 1
        server = None if is_unique else series.stream
        pipelines[server, series.role, parts.get("DP")][parts["PP"]] = series
    for pipeline in pipelines.values():
        for before, after in pairwise(series for _, series in sorted(pipeline.items())):
            if finding := _diverged(case, before, after):
                return finding
    return None


def _diverged(case: Case, before: Series, after: Series) -> Finding | None:
    if not (signs := stall_signs(case, after.role)):
        return None
    ours, theirs = before.loads[-_COMPARED_BATCHES:], after.loads[-_COMPARED_BATCHES:]
    lag = _lag(ours, theirs)
    dropped = _dropped_by_one(case, before, after)
    if lag is None:
        how = "ran different batches"
    elif lag and dropped:
        how = f"dropped different requests, and {(before if lag > 0 else after).rank} ran on"
    else:
        return None
    support = cite(dropped[:2]) + [
        Support(series, series.loads[-1].line, "its last batch") for series in (before, after)
    ]
    return Finding(
        "collective_mismatch",
        f"Stages {case.names([before, after])} are the first to disagree: they {how}.",
        "Which of the two is right. The suspect is only the later one.",
        support + signs[:1],
        f"PP{rank_parts(after.rank)['PP']}",
        after.role,
        clues={"stages_differ"},
    )


def _lag(ours: list[Load], theirs: list[Load]) -> int | None:
    """By how many batches `theirs` ends earlier; None if they disagree however they are aligned."""
    one, other = ([load.batch for load in reversed(loads)] for loads in (ours, theirs))
    for lag in sorted(range(-_MOST_LAG, _MOST_LAG + 1), key=abs):
        pairs = list(zip(one[max(lag, 0) :], other[max(-lag, 0) :], strict=False))
        if pairs and all(a == b for a, b in pairs):
            return lag
    return None if set(one) & set(other) else 0  # nothing in common: excerpts of different times


def _dropped_by_one(case: Case, before: Series, after: Series) -> list[Event]:
    stages = [rank_parts(series.rank)["PP"] for series in (before, after)]
    streams = (before.stream, after.stream)
    dropped = []
    for reports in case.evidence.rooms.values():
        own = [e for e in reports if e.stream in streams and rank_parts(e.rank).get("PP") in stages]
        if len({rank_parts(event.rank)["PP"] for event in own}) == 1:
            dropped.append(own[0])
    return dropped[::-1]
