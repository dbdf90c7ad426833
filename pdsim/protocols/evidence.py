"""Reads the finding off a machine that has stopped."""

import re
from collections.abc import Callable
from itertools import pairwise

from pdsim.core.findings import Finding, Moment, Wait
from pdsim.protocols.cursor import Step
from pdsim.protocols.machine import Landing, Machine, Taken
from pdsim.protocols.ops import WORD_BYTES, Await, Choose, Load, Poll, Update, number

TIMELINE_LIMIT = 400


class Examiner:
    """A protocol that looks at a whole run once it has ended."""

    def examine_run(self, machine: Machine, finding: Finding | None) -> Finding | None:
        """May add to the finding, or make one where there is none."""
        raise NotImplementedError


def finding_of(machine: Machine, *, timed: bool) -> Finding | None:
    """Call this when nothing can move: any actor with a step left is then spinning for ever."""
    names = machine.model.names
    finding = None
    if machine.failure:
        actor, fail = machine.failure
        summary = f"{names[actor]}: {fail.what}"
        finding = Finding(verdict=fail.verdict, summary=summary, mechanism=fail.mechanism)
    elif stuck := _stuck(machine):
        finding = _deadlock(machine, stuck)
    if finding:
        finding.timeline = timeline_of(machine, timed)[-TIMELINE_LIMIT:]
    protocol = machine.model.protocol
    return protocol.examine_run(machine, finding) if isinstance(protocol, Examiner) else finding


def stopped_badly(machine: Machine) -> bool:
    return bool(machine.failure or _stuck(machine))


def _stuck(machine: Machine) -> dict[int, Step]:
    if "deadlock" in machine.model.keys.ignore:
        return {}
    steps = {actor: machine.next_step(actor) for actor in range(len(machine.taken))}
    return {actor: step for actor, step in steps.items() if step and not step.idle}


def _deadlock(machine: Machine, stuck: dict[int, Step]) -> Finding:
    names = machine.model.names
    # Whoever has had its awaited value overwritten is the cause; the others queue up behind it.
    culprit = max(stuck, key=lambda actor: _writes_since_last_read(machine, actor, stuck[actor]))
    what = stuck[culprit].op.what
    waits = []
    details = []
    for actor, step in stuck.items():
        assert isinstance(step.op, Load | Poll | Update | Await)
        stack = machine.cursors[actor].stack()
        waits.append(Wait(names[actor], step.op.waits_for, step.op.what, stack))
        if not isinstance(step.op, Await):
            contents = _words(machine.read(step))
            details.append(
                f"{names[actor]} spins on {step.op.address}, which holds {contents}: "
                + _history(machine, step)
            )
    return Finding(
        verdict="deadlock",
        summary=f"{names[culprit]} waits for ever in {what!r}",
        mechanism="hang in " + re.sub(r"\d+", "N", what),
        waits=waits,
        details=details,
    )


def _writers(machine: Machine, step: Step) -> list[Taken]:
    """The history of the most written cell that the step reads."""
    return max((machine.writers.get(span.cell, []) for span in step.reads), key=len)


def _writes_since_last_read(machine: Machine, actor: int, step: Step) -> int:
    seen = {store for taken in machine.taken[actor] for store in taken.saw}
    unseen = [store for store in _writers(machine, step) if store not in seen]
    return -1 if isinstance(step.op, Await) else sum(store.actor != actor for store in unseen)


def _history(machine: Machine, step: Step) -> str:
    last = [_credit(machine, store) for store in _writers(machine, step)[-2:]]
    if not last:
        return "nobody has written it"
    return "written by " + ", then by ".join(last)


def _credit(machine: Machine, store: Taken | None) -> str:
    if store is None:
        return "the allocator's contents"
    return f"{machine.model.names[store.actor]} ({store.step.op.what})"


def _words(data: bytes) -> str:
    starts = range(0, len(data), WORD_BYTES)
    chunks = [data[start : start + WORD_BYTES] for start in starts]
    return " ".join(f"{number(chunk):0{2 * len(chunk)}x}" for chunk in chunks)


def timeline_of(
    machine: Machine, timed: bool, matters: Callable[[Taken], bool] = lambda step: True
) -> list[Moment]:
    moments = []
    trace = machine.trace
    at_once = {
        event
        for event, following in pairwise(trace)
        if isinstance(event, Taken)
        and isinstance(following, Landing)
        and following.store is event
        and len(following.parts) == len(event.step.parts)
    }
    for event in trace:
        if not matters(event.store if isinstance(event, Landing) else event):
            continue
        if isinstance(event, Landing):
            if event.store in at_once:
                continue
            actor, what = event.store.actor, _landing(event)
        else:
            actor, what = event.actor, _step(machine, event, event in at_once)
        at_ms = event.at_ns / 1e6 if timed else None
        moments.append(Moment(at_ms, machine.model.names[actor], what))
    return moments


def _landing(landing: Landing) -> str:
    step = landing.store.step
    if len(landing.parts) == len(step.parts):
        return f"lands: {step.op.what}"
    return f"lands in part ({len(landing.parts)} of {len(step.parts)}): {step.op.what}"


def _step(machine: Machine, taken: Taken, landed_at_once: bool) -> str:
    op = taken.step.op
    if isinstance(op, Load | Poll):
        return f"{op.what} <- " + " and ".join(_credit(machine, store) for store in taken.saw)
    if isinstance(op, Choose):
        return f"{op.what}: {taken.choice}"
    return op.what if landed_at_once or not taken.step.parts else f"{op.what} (in flight)"
