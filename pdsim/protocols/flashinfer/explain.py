"""Ties a finding on real kernels to the lines and threads that it came from."""

from itertools import chain

from msgspec.structs import replace

from pdsim.core.findings import Finding
from pdsim.protocols.evidence import timeline_of
from pdsim.protocols.flashinfer.source import Source
from pdsim.protocols.history import History
from pdsim.protocols.kernels import Tag
from pdsim.protocols.machine import Machine, Taken
from pdsim.protocols.ops import Await, Load, Poll, Signal
from pdsim.protocols.ptx.thread import Origin
from pdsim.protocols.ptx.visibility import StaleRead, first_stale_read, origin_of

_MOST_LISTED = 6
_MOST_MOMENTS = 40


def explained(machine: Machine, finding: Finding | None, source: Source) -> Finding | None:
    """A run that ended well may still have had a load that a card could serve stale."""
    if finding is None:
        judged = "corruption" not in machine.model.keys.ignore
        stale = first_stale_read(History(machine)) if judged else None
        if stale is None:
            return None
        finding, cited = _stale(machine, stale), [stale.load, stale.store]
        actors = {step.actor for step in cited}
    elif machine.failure and finding.verdict == "corruption":
        cited = _explain_sum(machine, finding, machine.taken[machine.failure[0]][-1], source)
        actors = {step.actor for step in cited}
    else:
        actor = machine.failure[0] if machine.failure else _order_waits(machine, finding, source)
        cited = _note_strays(machine, finding, [(actor, len(machine.taken[actor]))])
        actors = {actor, *(step.actor for step in cited), *_last_writers(machine, actor)}
    frames = (source.own(origin.frames) for step in cited if (origin := origin_of(step)))
    finding.details += map(source.quote, dict.fromkeys(chain.from_iterable(frames)))

    def matters(step: Taken) -> bool:
        is_access = not isinstance(step.step.op, Signal | Await)
        is_fill = step.step.op.what == "fill"
        return (
            is_fill
            or step in cited
            or (step.actor in actors and is_access and bool(origin_of(step)))
        )

    is_timed = bool(finding.timeline) and finding.timeline[0].at_ms is not None
    finding.timeline = timeline_of(machine, is_timed, matters)[-_MOST_MOMENTS:]
    return finding


def _stale(machine: Machine, stale: StaleRead) -> Finding:
    load, store = _credit(machine, stale.load), _credit(machine, stale.store)
    scope = f".{stale.needed.name.lower()}"
    if stale.is_plain:
        why = f"no release and acquire at {scope} scope, and no barrier, orders it after"
    else:
        why = f"the scope of one of them is narrower than the {scope} that it needs to see"
    return Finding(
        verdict="corruption",
        summary=f"{load} may read a stale value: {why} {store}",
        mechanism="data race" if stale.is_plain else "scope too narrow",
        details=["This run's sums were right. PTX's memory model does not promise that they are."],
    )


def _order_waits(machine: Machine, finding: Finding, source: Source) -> int:
    """Puts the culprit first, and gives it. Threads at a barrier only wait for those that spin."""
    ranked = []
    for wait in finding.waits:
        actor = machine.model.names.index(wait.waiter)
        step = machine.next_step(actor)
        assert step
        if isinstance(origin := getattr(step.op, "tag", None), Origin):
            wait = replace(wait, stack=tuple(map(source.quote, source.own(origin.frames))))
        is_culprit = finding.summary.startswith(f"{wait.waiter} waits")
        ranked.append((not is_culprit, isinstance(step.op, Await), actor, wait))
    ranked.sort()
    finding.waits = [wait for *_, wait in ranked[:_MOST_LISTED]]
    shown = tuple(f"{wait.waiter} spins" for wait in finding.waits)
    finding.details = [line for line in finding.details if line.startswith(shown)]
    if len(ranked) > _MOST_LISTED:
        finding.details.append(f"{len(ranked) - _MOST_LISTED} more threads are waiting.")
    return ranked[0][2]


def _last_writers(machine: Machine, actor: int) -> list[int]:
    """Of what the actor spins on."""
    step = machine.next_step(actor)
    spans = step.reads if step and not isinstance(step.op, Await) else ()
    return [store.actor for span in spans for store in machine.writers.get(span.cell, [])[-2:]]


def _explain_sum(machine: Machine, finding: Finding, judged: Taken, source: Source) -> list[Taken]:
    store = next(filter(None, judged.saw), None)
    if store is None or None in judged.saw:
        origins = (
            origin_of(event) for event in reversed(machine.trace) if isinstance(event, Taken)
        )
        last = next((source.describe(o.frames[:1]) for o in origins if o and o.frames), "no line")
        finding.summary += f"; the kernel never stored it, and its last step was at {last}"
        return [judged]
    finding.summary += f"; it is from {_credit(machine, store)}"
    return [*_note_strays(machine, finding, [(store.actor, store.number)]), store, judged]


def _note_strays(machine: Machine, finding: Finding, ends: list[tuple[int, int]]) -> list[Taken]:
    """Follows loads back from these steps of these actors, to those that read another call's."""
    strays: dict[Taken, Taken | None] = {}
    for actor, number in ends:  # grows as it goes
        for load in machine.taken[actor][:number]:
            origin = origin_of(load)
            for writer in load.saw if origin and isinstance(load.step.op, Load | Poll) else ():
                if _is_stray(machine, load, writer):
                    strays.setdefault(load, writer)
                elif writer and _call(writer) == _call(load):
                    ends += {(writer.actor, writer.number)}.difference(ends)
    causes = [f"{_credit(machine, r)} read {_credit(machine, w)}" for r, w in strays.items()]
    if causes:
        finding.summary += f", after {causes[0]}"
        finding.details += causes[1:_MOST_LISTED]
    return [step for step in next(iter(strays.items()), ()) if step]


def _is_stray(machine: Machine, load: Taken, writer: Taken | None) -> bool:
    """Data must come from the same call, and control words from an earlier one."""
    region = machine.model.locate(load.step.reads[0].cell).region.name
    if "flags" in region or "shared" in region:
        return False
    if "control" in region:
        return isinstance(load.step.op, Load) and _call(writer) >= _call(load)
    return _call(writer) != _call(load)


def _call(step: Taken | None) -> int:
    tag = getattr(step and step.step.op, "tag", None)
    is_of_a_call = isinstance(tag, Origin) or (isinstance(tag, Tag) and tag.kind == "input")
    return tag.call if tag and is_of_a_call else -1


def _credit(machine: Machine, step: Taken | None) -> str:
    if step is None:
        return "what the allocator left"
    return f"the {step.step.op.what} by {machine.model.names[step.actor]}"
