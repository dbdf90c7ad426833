"""Names a hang, from who is blocked and what is stuck."""

from collections.abc import Iterable

from pdsim.core.findings import Finding, Stuck, Verdict, Wait
from pdsim.core.request import rid_label
from pdsim.scenario.topology import Place

STUCK_SHOWN = 24


def blocked(waits: list[Wait], stuck: list[Stuck]) -> Finding:
    told = [
        f"{wait.waiter} waits in {wait.operation}"
        + (f" for {', '.join(wait.waits_for)}" if wait.waits_for else "")
        for wait in waits
    ]
    places = {
        f"{wait.operation} in {wait.stack[-1].rpartition(' ')[2]}" if wait.stack else wait.operation
        for wait in waits
    }
    return Finding(
        verdict="deadlock",
        summary="; ".join(told[:3]) + (f"; and {len(told) - 3} more" if len(told) > 3 else ""),
        mechanism="blocked: " + ", ".join(sorted(places)),
        requests=_rids(each.request for each in stuck),
        waits=waits,
        stuck=stuck[:STUCK_SHOWN],
    )


def starved(stuck: list[Stuck], unresolved: set[int], is_spinning: bool, controls: int) -> Finding:
    """Every loop still turns, but nothing comes of it."""
    waiting = [each for each in stuck if each.request in unresolved]
    verdict: Verdict = "livelock" if is_spinning else "deadlock"
    how = "the ranks keep busy" if is_spinning else "every rank is idle"
    if waiting:
        first = waiting[0]
        summary = (
            f"{how}, yet {rid_label(first.request)} stays in {first.queue} on {first.rank}, "
            f"needing {first.needs}"
        )
        mechanism = "stuck in: " + ", ".join(sorted({each.queue for each in waiting}))
    elif unresolved:
        summary = f"{how}, yet {rid_label(min(unresolved))} has no answer and no rank knows it"
        mechanism = "a request is lost"
    elif stuck:
        first, verdict = stuck[0], "leak"
        summary = (
            f"{rid_label(first.request)} has ended for its client, but stays in {first.queue} on "
            f"{first.rank}, holding {first.holds}"
        )
        mechanism = "ended, but left in: " + ", ".join(sorted({each.queue for each in stuck}))
    elif controls:
        summary, mechanism = f"{how}, yet a control request has no answer", "control request lost"
    else:
        verdict, mechanism = "leak", "ended, but not forgotten"
        summary = "every request has ended, but a rank has not let go of one"
    return Finding(
        verdict=verdict,
        summary=summary,
        mechanism=mechanism,
        requests=_rids(each.request for each in waiting or stuck) or _rids(sorted(unresolved)),
        stuck=stuck[:STUCK_SHOWN],
    )


def clients_stuck(submitted: int) -> Finding:
    return Finding(
        verdict="deadlock",
        summary=f"every rank is idle after {submitted} requests, yet the clients have not "
        "finished: the router has not taken a request in, or has not told its client of its end",
        mechanism="the clients wait for the router",
    )


def hammering(place: Place, calls: int) -> Finding:
    return Finding(
        verdict="livelock",
        summary=f"{place.name} called prefill's bootstrap server {calls:,} times without a pause, "
        "while nothing else progressed",
        mechanism=f"{place.role} calls the bootstrap server in a tight loop",
    )


def _rids(rids: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(rids))[:8]
