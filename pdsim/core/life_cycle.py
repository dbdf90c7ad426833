"""What an engine declares of the life of a request. All else reads it, and names no queue."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import cast

from pdsim.core.keys import ROLES, Role
from pdsim.core.points import STEPS, TIMEOUT


@dataclass(frozen=True)
class Queue:
    """Somewhere that a request stands on a rank. One that leads nowhere means it is forgotten."""

    name: str  # `prefill.` or `decode.`, and then the engine's own word
    meaning: str
    leads_to: tuple[str, ...] = ()
    _: KW_ONLY
    is_entry: bool = False
    is_unbounded: bool = False
    is_abortable: bool = False  # an abort that finds a request here has work to do
    is_retraction: bool = False
    is_rare: bool = False

    @cached_property
    def role(self) -> Role:
        return cast(Role, self.name.partition(".")[0])


@dataclass(frozen=True)
class Stage:
    """A timed part of a request's life. It begins where the one before it on its side ends."""

    name: str
    role: Role
    ends_in: str  # the queue whose first entry ends it
    coming_from: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class LifeCycle:
    queues: tuple[Queue, ...]
    stages: tuple[Stage, ...] = ()
    # Each step on the path to the first token, and the stage that closes it. The token itself
    # closes the last, whose stage is None.
    ttft_path: Mapping[str, str | None] = field(default_factory=dict)
    timers: Mapping[str, str] = field(default_factory=dict)  # by name: what each waits for
    # The timers that decode renews for as long as it has the request, by the stage after which
    # it does. Work in progress is then no reason for one to run out.
    renewed_after: Mapping[str, str] = field(default_factory=dict)
    # The control messages that faults can name, and the side that gets each; None is either.
    messages: Mapping[str, Role | None] = field(default_factory=dict)
    rare_points: tuple[str, ...] = ()
    # The stages at whose ends prefill has handed all KV over, and decode has taken it up.
    handed_over: str | None = None
    collected: str | None = None
    last_chunk_queue: str | None = None  # entered just before the last chunk is written
    # If so, a move that it lacks is a finding. If not, such a move is only noted.
    lists_every_move: bool = True

    def __post_init__(self) -> None:
        names, stages = self.by_name.keys(), {stage.name for stage in self.stages}
        named_queues = {
            *(name for queue in self.queues for name in queue.leads_to),
            *(name for stage in self.stages for name in (stage.ends_in, stage.coming_from)),
            self.last_chunk_queue,
        }
        named_stages = {*self.ttft_path.values(), self.handed_over, self.collected}
        named_stages.update(self.renewed_after.values())
        if unknown := (named_queues - names | named_stages - stages) - {None}:
            raise ValueError(f"the life cycle names {sorted(map(str, unknown))} but lacks them")
        if strays := [queue.name for queue in self.queues if queue.role not in ROLES]:
            raise ValueError(f"a queue's name begins with prefill. or decode., unlike {strays}")

    @cached_property
    def by_name(self) -> dict[str, Queue]:
        return {queue.name: queue for queue in self.queues}

    @cached_property
    def moves(self) -> frozenset[tuple[str, str]]:
        """A request that has just arrived comes from the empty name."""
        entries = [("", queue.name) for queue in self.queues if queue.is_entry]
        return frozenset(entries + [(q.name, to) for q in self.queues for to in q.leads_to])

    @cached_property
    def final_queues(self) -> frozenset[str]:
        return frozenset(queue.name for queue in self.queues if not queue.leads_to)

    @cached_property
    def stage_index(self) -> dict[str, int]:
        """Into a record's `stage_ends_ns`."""
        return {stage.name: index for index, stage in enumerate(self.stages)}

    @cached_property
    def rare_states(self) -> tuple[str, ...]:
        """A search that never reached one of these has not tested what follows from it."""
        queues = [queue.name for queue in self.queues if queue.is_rare]
        return tuple(sorted([*self.rare_points, *queues, *(TIMEOUT + t for t in self.timers)]))

    @cached_property
    def points(self) -> frozenset[str]:
        """All that a fault can anchor on."""
        return frozenset((*self.by_name, *STEPS, *self.rare_states))


@dataclass(frozen=True)
class LifeCycleChanges:
    """What patches add to the life cycle of the engine that they change."""

    queues: tuple[Queue, ...] = ()
    moves: tuple[tuple[str, str], ...] = ()
    rare_points: tuple[str, ...] = ()
    lists_every_move: bool = False

    def applied_to(self, base: LifeCycle) -> LifeCycle:
        queues = base.by_name | {queue.name: queue for queue in self.queues}
        for origin, to in self.moves:
            if origin not in queues:
                raise ValueError(f"the life cycle names {origin!r} but lacks it")
            queues[origin] = replace(queues[origin], leads_to=(*queues[origin].leads_to, to))
        return replace(
            base,
            queues=tuple(queues.values()),
            rare_points=base.rare_points + self.rare_points,
            lists_every_move=base.lists_every_move and self.lists_every_move,
        )
