"""Rules for a process that ended: by an error of its own, or without one in the files."""

import re
from dataclasses import replace

from pdsim.importers.logs.evidence import EPISODE_S, Event
from pdsim.importers.logs.headers import rank_in_title
from pdsim.study.triage.finding import (
    TIMEOUTS,
    Case,
    Finding,
    cite,
    listed,
    may_be_same,
    nature_of,
    precedes,
    seconds_between,
    side_of,
)
from pdsim.study.triage.positions import described, position_of

_TOGETHER_S = 5.0  # ranks that raise the same error within this time did so in the same step
_SURVIVED_S = 60.0
LOOPBACK = ("127.", "::1", "localhost", "0.0.0.0")


def own_error(case: Case) -> Finding | None:
    """The earliest crash, leak or proven mismatch. Echoes never count, whenever they came."""
    errors = [
        event
        for event in case.of_nature("crash", "leak", "mismatch")
        if not _is_aftermath(case, event) and not _was_survived(case, event)
    ]
    if not errors:
        return None
    first = errors[0]
    if nature_of(first) == "mismatch":
        return _mismatch(case, first)
    raisers = _raisers(case, errors)
    first = next((event for event in raisers if event.frames), raisers[0])
    who, suspect, side = case.names(raisers), case.suspect_among(raisers), side_of(raisers)
    if nature_of(first) == "leak":
        what = "request slots" if first.kind == "slot_leak" else "KV memory"
        lost = _lost_slots(first.line.text)
        summary = f"With nothing to run, {who} found {lost or what} unaccounted for."
        unknown = "Which request lost them, and when, since the check runs only at idle."
        return Finding("leak", summary, unknown, cite(raisers), suspect, side, first)
    where = f" in {first.frames[0].function}" if first.frames else ""
    summary = f"{who} failed with {first.fields.get('error') or 'a fatal signal'}{where}."
    unknown = "Why the state that it met was wrong."
    if first.kind == "device_error":
        unknown = "Which kernel failed, since the GPU reports an error at some later call."
    return Finding("crash", summary, unknown, cite(raisers), suspect, side, first)


def _is_aftermath(case: Case, event: Event) -> bool:
    if nature_of(event) == "mismatch":  # the analyser's output comes after the timeout
        return False
    return any(_takes_down(earlier, event) for earlier in case.of_kind(*TIMEOUTS, "stopped")[-256:])


def _takes_down(earlier: Event, event: Event) -> bool:
    if not may_be_same(earlier.role, event.role) or not precedes(earlier.line, event.line):
        return False
    if any(precedes(earlier.line, s) and precedes(s, event.line) for s in event.stream.starts):
        return False
    # Another file may be another replica's, unless its error follows at once.
    within_s = EPISODE_S if earlier.stream is event.stream else _SURVIVED_S
    return seconds_between(earlier.line, event.line) < within_s


def _was_survived(case: Case, event: Event) -> bool:
    """Such as running out of memory while a kernel is tuned."""
    is_caught = event.kind == "device_error" and "fatal" not in event.fields
    return is_caught and case.worked_after(event, _SURVIVED_S)


def _raisers(case: Case, errors: list[Event]) -> list[Event]:
    first = errors[0]
    together = [
        event
        for event in errors
        if may_be_same(event.role, first.role)
        and nature_of(event) == nature_of(first)
        and seconds_between(first.line, event.line)
        <= (_TOGETHER_S if event.fields.get("error") == first.fields.get("error") else 0)
    ]
    # C++ and Python's fatal dump name no rank, but the parent may name the process that died.
    died = [
        replace(event, rank=_dead_rank(event))
        for event in case.of_kind("process_died")
        if event.stream is first.stream and _dead_rank(event)
    ]
    ranked = [event for event in together if event.rank is not None]
    if not ranked and len(died) == len(together) == 1:
        return [replace(first, rank=died[0].rank)]
    if not ranked:
        return together
    return [e for e in together if e.rank is not None or (e.frames and e.kind != "fatal_signal")]


def _lost_slots(text: str) -> str:
    sizes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d{1,18})\b", text)}
    total = sizes.pop("max_total_num_tokens", None) or sizes.pop("total", None)
    parts = ("available", "evictable", "protected", "session_held", "uncached")
    if not total or text.count("available") != 1:
        return ""
    lost = total - sum(size for name, size in sizes.items() if name.startswith(parts))
    return f"{lost:,} KV slots" if lost > 0 else ""


def _mismatch(case: Case, first: Event) -> Finding:
    # The dump that follows the abort shows the collective.
    dumps = [event for event in case.of_kind("aborted_process") if event.stream is first.stream]
    frames = first.frames or (dumps[0].frames if dumps else ())
    own = [frame.function for frame in frames if "torch/" not in frame.path]
    where = f" {described(position_of(frames))}" if frames else ""
    named = case.of_kind("culprit_ranks")[:1]
    culprits = re.findall(r"Culprit rank (\d{1,9})", named[0].fields["ranks"]) if named else []
    ranks = [case.global_rank_name(int(index), first.role) for index in culprits]
    summary = f"Ranks of one group issued different collectives{where}."
    if "sent" in first.fields:
        sizes = f"{first.fields['sent']} bytes came where {first.fields['expected']} were expected"
        summary = f"Ranks gave one collective different sizes{where}: {sizes}."
    if ranks:
        summary += f" The flight recorder's analyser names {listed(ranks)}."
    return Finding(
        "collective_mismatch",
        summary,
        "Why the ranks came to differ." if ranks else "Which rank is the odd one, and why.",
        cite([first, *named]),
        case.shared_part(ranks, first.role) if ranks else None,
        first.role,
        first,
        clues=set(own),
    )


def dead_process(case: Case) -> Finding | None:
    deaths = [
        event
        for event in case.of_kind("process_died", "aborted_process", "peer_closed")
        if not _is_aftermath(case, event)
    ]
    if not deaths:
        return None
    unknown = "Why it went. Look in its own log, and in the kernel's for an out-of-memory kill."
    if reported := [event for event in deaths if event.kind == "process_died"]:
        first = reported[0]
        closed = [event for event in deaths if event.kind == "peer_closed"]
        is_victim = closed and first.fields.get("code") != "-9"
        if not (is_victim and precedes(closed[0].line, first.line) and _is_remote(closed[0])):
            rank = _dead_rank(first)
            who = case.names([replace(first, rank=rank)]) if rank else "A process"
            name = f" ({first.fields['process']})" if "process" in first.fields else ""
            code = f" with exit code {first.fields['code']}" if "code" in first.fields else ""
            summary = f"{who}{name} ended{code}, and no error of its own is in the files."
            suspect = case.suspect_among([replace(first, rank=rank)]) if rank else None
            return Finding("peer_died", summary, unknown, cite([first]), suspect, first.role, first)
    closed = [event for event in deaths if event.kind == "peer_closed"]
    if not closed:
        return None
    first = closed[0]
    earliest = [event for event in closed if seconds_between(first.line, event.line) == 0]
    hosts = {event.fields.get("host") for event in earliest} - {None}
    host = hosts.pop() if len(hosts) == 1 else None
    suspect = None if not host or host.startswith(LOOPBACK) else host
    summary = (
        f"{case.names(closed)} lost the connection to a peer{f' at {host}' if host else ''} in a "
        "collective. That peer's own error is not in the files."
    )
    unknown = "Which rank went, and why. Those that report it are its victims."
    return Finding("peer_died", summary, unknown, cite(closed), suspect, first.role, first)


def _is_remote(closed: Event) -> bool:
    host = closed.fields.get("host", "127.")
    return not host.startswith(LOOPBACK) and host != closed.stream.host


def _dead_rank(event: Event) -> str | None:
    """SGLang's `scheduler_3` counts the node's processes, so only its pid tells the rank."""
    by_pid = event.stream.rank_of_pid.get(event.fields.get("pid", ""))
    return by_pid or rank_in_title(event.fields.get("process", "")) or None
