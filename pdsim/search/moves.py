"""A move adds one disturbance to a run, aimed at something that the run was seen to do.

Anchors therefore always name a point that is reached, a patch's own points included, and a second
fault can strike in a state that only the first brings about.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from random import Random
from typing import Any, get_args

from msgspec.structs import replace

from pdsim.core.events import FaultStarted
from pdsim.core.keys import ROLES, Role, ns_from_ms
from pdsim.core.pages import pages_for
from pdsim.core.points import FAULT_POINT, NOTE
from pdsim.core.problems import BadKey, suggestion
from pdsim.core.request import request_of
from pdsim.scenario import faults
from pdsim.scenario.colocated import can_strike
from pdsim.scenario.fuzz_keys import FuzzKeys
from pdsim.scenario.schema import Scenario, Timing
from pdsim.search.execution import Execution, Visit
from pdsim.search.keys import get_key, with_keys

KINDS: dict[str, type[faults.Fault]] = {
    str(kind.__struct_config__.tag): kind for kind in get_args(faults.Fault)
}
# Aborts and late writes reach the most states, and matter most in combination.
_WEIGHTS = {
    "abort": 6,
    "delay_write": 4,
    "delay_message": 3,
    "crash": 2,
    "pause": 2,
    "clock_skew": 2,
    "lose_message": 2,
}
# Timers are what mostly reads the clock, and a scheduler that is not running shows little else.
_OUTLASTS_A_TIMER: dict[type, float] = {faults.ClockSkew: 0.9, faults.Pause: 0.5}


def allowed_kinds(keys: FuzzKeys) -> tuple[str, ...]:
    for index, kind in enumerate(keys.fault_kinds or ()):
        if kind not in KINDS:
            cause = f"there is no such fault; {suggestion(kind, KINDS)}"
            raise BadKey(("fuzz", "fault_kinds", index), cause)
    return tuple(KINDS) if keys.fault_kinds is None else keys.fault_kinds


class Mover:
    """`tried` lasts for the whole search, which favours what it has tried least."""

    def __init__(self, parent: Execution, random: Random, tried: Counter[Hashable]) -> None:
        self._tried = tried
        self._parent = parent
        self._scenario = parent.scenario
        self._timing = parent.scenario.timing or Timing()
        self._roles = ROLES[1:] if parent.scenario.colocated else ROLES
        self._script = parent.scenario.workload.script or ()
        self._random = random
        visits = self._aftermath() if random.random() < 0.6 else {}
        # By name first, so that a rare point is a likelier target than a common one. A stay in a
        # queue counts apart from a passage through it, which is over before a fault can act.
        aims: dict[tuple[str, bool], list[Visit]] = {}
        points = parent.deployment.life_cycle.points
        is_patched = self._scenario.patches or self._scenario.scheduler != "reference"
        for point, alike in (visits if points & visits.keys() else parent.visits).items():
            for visit in alike if is_patched or point in points else ():
                aims.setdefault((point, (point, visit) in parent.stays), []).append(visit)
        [self._aim] = random.choices(list(aims), [1 / (4 + tried[each]) for each in aims])
        tried[self._aim] += 1
        self._point, self._visit = self._aim[0], random.choice(aims[self._aim])
        request = self._visit[2]
        is_about_another = request < 0 or random.random() < 0.15
        self._request = random.randrange(len(self._script)) if is_about_another else request

    def move(self, kinds: tuple[str, ...], keys: FuzzKeys) -> Scenario:
        scenario, random = self._scenario, self._random
        kinds = tuple(filter(self._applies, kinds))
        has_room = len(scenario.faults) < keys.max_faults
        moves: dict[Callable[[], Scenario], int] = {
            lambda: self.add_fault(kinds): 12 * bool(kinds and has_room),
            self._add_request: (4 if scenario.faults else 1)
            * (len(self._script) < keys.max_requests),
            self._mirror_fault: 1 * bool(self._mirror_images() and has_room),
            self._retime_fault: 3 * bool(self._lasting_faults()),
            self._add_request_after_recovery: 2
            * bool(scenario.faults)
            * (len(self._script) < keys.max_requests),
            self._change_request: 1,
            lambda: self._resize_pool(keys): 1,
        }
        return random.choices(list(moves), list(moves.values()))[0]()

    def _aftermath(self) -> dict[str, list[Visit]]:
        """What happened around the latest fault: to its request, or to any in the time it took."""
        latest = len(self._scenario.faults) - 1
        for at_ns, _, event in self._parent.events:
            if type(event) is FaultStarted and event.index == latest:
                end_ns = at_ns + event.for_ns + ns_from_ms(self._timing.prefill_ms)
                request = request_of(event.rid) if event.rid >= 0 else None
                request = request if self._random.random() < 0.7 else None
                near = {
                    point: [
                        visit
                        for visit in visits
                        if at_ns <= visit[0] <= end_ns and request in (None, visit[2])
                    ]
                    for point, visits in self._parent.visits.items()
                }
                return {point: visits for point, visits in near.items() if visits}
        return {}

    def add_fault(self, kinds: tuple[str, ...]) -> Scenario:
        tried, aim, kinds = self._tried, self._aim, tuple(filter(self._applies, kinds))
        if not kinds:
            return self._scenario
        weights = [_WEIGHTS.get(kind, 1) ** 2 / (1 + tried[kind, aim]) for kind in kinds]
        if aim[1] and "clock_skew" in kinds:  # a clock matters where something waits
            weights[kinds.index("clock_skew")] *= 4
        [kind] = self._random.choices(kinds, weights)
        tried[kind, aim] += 1
        return replace(self._scenario, faults=(*self._scenario.faults, self._fault(KINDS[kind])))

    def _mirror_images(self) -> list[faults.Fault]:
        """For each fault that strikes one side alone, the same on the other side."""
        own, mirrored = self._scenario.faults, list[faults.Fault]()
        for fault in own:
            if isinstance(
                fault, faults.DelayLeg | faults.LoseLeg | faults.RefuseLeg | faults.ReplicaFault
            ):
                plainest = {"replica": 0, "rank": None}
                keys = {key: each for key, each in plainest.items() if hasattr(fault, key)}
                mirrored.append(replace(fault, role=ROLES[1 - ROLES.index(fault.role)], **keys))
        return [fault for fault in mirrored if fault not in own]

    def _mirror_fault(self) -> Scenario:
        """Each side recovers with the other's help, so take that away too."""
        fault = self._random.choice(self._mirror_images())
        return replace(self._scenario, faults=(*self._scenario.faults, fault))

    def _lasting_faults(self) -> list[tuple[int, int, str]]:
        """The index, start and length key of each fault that took effect and lasts a while."""
        return [
            (event.index, at_ns, key)
            for at_ns, _, event in self._parent.events
            if type(event) is FaultStarted and event.for_ns
            for fault in [self._scenario.faults[event.index]]
            if not isinstance(fault, faults.TimeoutWrite)  # whose length has a bound
            for key in ["for_ms" if hasattr(fault, "for_ms") else "by_ms"]
        ]

    def _retime_fault(self) -> Scenario:
        """Let a fault end just after some later step, to reverse the order of the two."""
        index, start_ns, key = self._random.choice(self._lasting_faults())
        later = [
            times
            for visits in self._parent.visits.values()
            if (times := [visit[0] for visit in visits if visit[0] > start_ns])
        ]
        end_ns = self._random.choice(self._random.choice(later)) if later else start_ns
        changed = list(self._scenario.faults)
        length_ms = round((end_ns - start_ns) / 1e6 + self._timing.decode_ms / 2)
        changed[index] = replace(changed[index], **{key: max(1, length_ms)})
        return replace(self._scenario, faults=tuple(changed))

    def _resize_pool(self, keys: FuzzKeys) -> Scenario:
        key = self._random.choice(("decode", "decode", self._roles[0])) + ".max_total_tokens"
        if key in (keys.ranges or ()):
            return self._change_request()
        size = self._scenario.page_size
        pages = sum(
            pages_for(each.input_tokens + each.output_tokens, size) for each in self._script
        )
        pages = min(get_key(self._scenario, key) // size, pages)
        pages = max(1, pages + self._random.choice((-4, -2, -1, 1)))
        return with_keys(self._scenario, {key: pages * size})

    def _applies(self, kind: str) -> bool:
        if self._scenario.colocated and not can_strike(KINDS[kind]):
            return False
        if kind == "blocking_sends":
            is_on = any(isinstance(each, faults.BlockingSends) for each in self._scenario.faults)
            return self._scenario.prefill.pp_size > 1 and not is_on
        if issubclass(KINDS[kind], faults.MessageFault):
            return bool(self._messages(KINDS[kind]))
        return kind != "fire_point" or bool(self._named(FAULT_POINT))

    def _add_request(self) -> Scenario:
        """Like one that fits, and often longer-lived, so that it is there to suffer any damage."""
        like = self._random.choice(self._script)
        like = replace(like, at_s=self._arrival_s(), samples=1, reject_first_token=False)
        if self._random.random() < 0.6:
            tokens = self._random.randint(1, like.input_tokens)
            like = replace(
                like,
                input_tokens=tokens,
                output_tokens=min(
                    like.output_tokens + like.input_tokens - tokens, max(12, like.output_tokens)
                ),
                max_new_tokens=None,
                prefix_tokens=min(like.prefix_tokens, tokens),
            )
        return with_keys(self._scenario, {"workload.script": (*self._script, like)})

    def _add_request_after_recovery(self) -> Scenario:
        """Once every fault is over, none excuses anything: damage that outlasts it then shows."""
        ends_ns = [at + e.for_ns for at, _, e in self._parent.events if type(e) is FaultStarted]
        longer_s = max(self._scenario.prefill_timeout_s, self._scenario.timeouts.waiting_s)
        wait_s = self._random.choice((0.3, 1, 3)) * longer_s
        at_s = round(max(ends_ns, default=0) / 1e9 + wait_s, 3)
        like = replace(self._random.choice(self._script), at_s=at_s, reject_first_token=False)
        return with_keys(self._scenario, {"workload.script": (*self._script, like)})

    def _change_request(self) -> Scenario:
        script = list(self._script)
        index = self._random.randrange(len(script))
        if self._random.random() < 0.5:
            script[index] = replace(script[index], at_s=self._arrival_s())
        else:
            tokens = script[index].output_tokens + self._random.choice(
                (1, 2, 4, 6, self._scenario.page_size)
            )
            script[index] = replace(script[index], output_tokens=tokens, max_new_tokens=None)
        return with_keys(self._scenario, {"workload.script": tuple(script)})

    def _arrival_s(self) -> float:
        at_ns = self._parent.events[-1][0] if self._random.random() < 0.2 else self._visit[0]
        return round(at_ns / 1e9 + self._random.choice((0.002, 0.01, 0.01, 0.1, 0.5)), 3)

    def _fault(self, kind: type[faults.Fault]) -> faults.Fault:
        random, request = self._random, self._request
        life_cycle = self._parent.deployment.life_cycle
        keys: dict[str, Any] = {}
        if issubclass(kind, faults.ReplicaFault):
            keys = self._moment() | self._target(kind)
        elif kind is faults.Abort:
            keys = self._moment() | {"request": request}
        elif issubclass(kind, faults.WriteFault):
            keys = {"request": request, "part": random.choice(("kv", "kv", "metadata"))}
            keys |= {"rank": self._some_rank("prefill"), "to_rank": self._some_rank("decode")}
            last_chunk = life_cycle.last_chunk_queue
            may_be_to_host = kind is faults.DelayWrite and "host_write" in self._parent.visits
            if may_be_to_host and random.random() < 0.5:
                keys |= {"part": "host", "to_rank": None}
            elif last_chunk and "prefill.chunk" in self._parent.visits and random.random() < 0.3:
                keys["when"] = faults.Anchor(last_chunk, request)
            elif kind is faults.DelayWrite and "prefill.chunk" in self._parent.visits:
                keys |= random.choice(({}, {"part": "kv", "chunk": 1}, {"part": "kv", "chunk": 2}))
        elif issubclass(kind, faults.MessageFault):
            message = random.choice(self._messages(kind))
            is_declared, receiver = message in life_cycle.messages, life_cycle.messages.get(message)
            keys = {"message": message, "request": request if is_declared else None}
            keys["rank"] = receiver and self._some_rank(receiver)
        elif kind in (faults.DelayLeg, faults.LoseLeg, faults.RefuseLeg):
            keys = {"request": request, "role": random.choice(self._roles)}
        elif kind is faults.FailLookup:
            keys = {"times": random.choice((1, 1, 3)), "rank": self._some_rank("decode")}
        elif kind is faults.FirePoint:
            point = random.choice(self._named(FAULT_POINT))
            _, node, about = random.choice(self._parent.visits[FAULT_POINT + point])
            keys = {"point": point, "request": about if about >= 0 else None}
            keys["rank"] = random.choice((None, self._parent.deployment.place(node).rank))
        for key in ("by_ms", "for_ms"):
            if key in kind.__struct_fields__:
                keys[key] = self._duration_ms(_OUTLASTS_A_TIMER.get(kind, 0.2))
        if kind is faults.TimeoutWrite:
            keys["by_ms"] = min(
                self._duration_ms(0), round(900 * self._scenario.timeouts.late_write_s)
            )
        elif kind is faults.ClockDrift:
            keys["percent"] = random.choice((1, 10, 100, -10, -50))
        elif kind is faults.Crash and random.random() < 0.8:
            keys["restart_after_ms"] = random.choice((5, 5, self._duration_ms(0.2)))
        return kind(**keys)

    def _moment(self) -> dict[str, Any]:
        random, (_, node, request) = self._random, self._visit
        alike: list[Visit] = [
            visit
            for visit in self._parent.visits[self._point]
            if visit[1] == node and request in (visit[2], -1)
        ]
        anchor = faults.Anchor(
            self._point, request if request >= 0 else None, visit=1 + alike.index(self._visit)
        )
        if node and random.random() < 0.2:
            anchor = replace(anchor, rank=self._parent.deployment.place(node).rank)
        halves = (self._timing.decode_ms / 2, self._timing.prefill_ms / 2)
        return {"when": anchor, "after_ms": random.choice((0, 0, 0, 0, 2, *halves))}

    def _target(self, kind: type[faults.Fault]) -> dict[str, Any]:
        deployment, node = self._parent.deployment, self._visit[1]
        role = self._random.choice(self._roles)
        replica = self._random.randrange(deployment.layouts[role].replicas)
        is_local = self._random.random() < (
            0.9 if kind in (faults.ClockSkew, faults.ClockDrift) else 0.4
        )
        if node and is_local:  # where the point was reached
            role, replica = deployment.place(node).role, deployment.place(node).replica
        with_rank = issubclass(kind, faults.RankFault)
        rank = {"rank": self._some_rank(role, share=0.8)} if with_rank else {}
        return {"role": role, "replica": replica, **rank}

    def _some_rank(self, role: Role, share: float = 0.5) -> int | None:
        size = self._parent.deployment.layouts[role].world_size
        return self._random.randrange(size) if size > 1 and self._random.random() < share else None

    def _duration_ms(self, long_share: float) -> float:
        """Just longer than something else that takes time."""
        step, prefill, timeouts = (
            self._timing.decode_ms,
            self._timing.prefill_ms,
            self._scenario.timeouts,
        )
        heartbeat_s = timeouts.heartbeat_interval_s * (timeouts.heartbeat_max_failures + 2)
        short = (
            step / 2,
            1.5 * step,
            prefill + step / 2,
            prefill + 2.5 * step,
            2 * prefill + 4.5 * step,
        )
        prefill_s = self._scenario.prefill_timeout_s
        long = (1100 * prefill_s, 1100 * timeouts.waiting_s, 1000 * heartbeat_s)
        return round(self._random.choice(long if self._random.random() < long_share else short), 1)

    def _messages(self, kind: type[faults.Fault]) -> tuple[str, ...]:
        """The router's abort is an HTTP call, which may be late but is never lost unnoticed."""
        messages = self._parent.deployment.life_cycle.messages
        between = tuple(name for name, receiver in messages.items() if receiver)
        return (
            *between,
            *between,
            *(name for name in messages if name == "abort" and kind is faults.DelayMessage),
            *self._named(NOTE),
        )

    def _named(self, prefix: str) -> tuple[str, ...]:
        points = self._parent.visits
        return tuple(point.removeprefix(prefix) for point in points if point.startswith(prefix))
