"""Moves for a search that gets a thousand executions, where the simulator gets a hundred thousand.

The usual moves favour aborts and short delays, and leave the rest to numbers. These give every kind
of fault the same chance, often let it outlast a timer, and send in a request that must reuse pages.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from random import Random
from typing import Any

from msgspec.structs import replace

from pdsim.core.events import FaultStarted, Moved
from pdsim.core.keys import ROLES
from pdsim.core.pages import round_up
from pdsim.scenario import faults
from pdsim.scenario.fuzz_keys import FuzzKeys
from pdsim.scenario.schema import Scenario, Timing
from pdsim.scenario.workload_schema import Scripted
from pdsim.search.execution import Execution
from pdsim.search.keys import with_keys
from pdsim.search.moves import Mover, allowed_kinds

_LENGTH_KEYS = ("for_ms", "by_ms")
_TIMER_FACTORS = (1.1, 1.1, 1.5, 2.2)
_SPARE_TOKENS = (1, 1, 8)  # engines keep a few back


class BoldMover:
    def __init__(self, keys: FuzzKeys, ranges: Mapping[str, Sequence[Any]], random: Random) -> None:
        self._keys, self._ranges, self._random = keys, ranges, random
        self._kinds = allowed_kinds(keys)
        self._tried: Counter[Hashable] = Counter()

    def move(self, parent: Execution) -> Scenario:
        scenario, random = parent.scenario, self._random
        has_room = self._kinds and len(scenario.faults) < self._keys.max_faults
        can_add = len(scenario.workload.script or ()) < self._keys.max_requests
        moves = {
            self._usual: 3,
            self._add_any_fault: 6 * bool(has_room),
            self._outlast_a_timer: 1 * bool(scenario.faults),
            self._force_reuse: (3 if scenario.faults else 0.5) * can_add,
            self._change_a_mode: 2 * bool(self._ranges),
        }
        return random.choices(list(moves), list(moves.values()))[0](parent)

    def _usual(self, parent: Execution) -> Scenario:
        return Mover(parent, self._random, self._tried).move(self._kinds, self._keys)

    def _add_any_fault(self, parent: Execution) -> Scenario:
        kind = self._random.choice(self._kinds)
        moved = Mover(parent, self._random, self._tried).add_fault((kind,))
        if len(moved.faults) > len(parent.scenario.faults) and self._random.random() < 0.6:
            return self._lengthened(moved, len(moved.faults) - 1)
        return moved

    def _outlast_a_timer(self, parent: Execution) -> Scenario:
        return self._lengthened(
            parent.scenario, self._random.randrange(len(parent.scenario.faults))
        )

    def _lengthened(self, scenario: Scenario, index: int) -> Scenario:
        fault, timeouts = scenario.faults[index], scenario.timeouts
        key = next((key for key in _LENGTH_KEYS if hasattr(fault, key)), None)
        if key is None or isinstance(fault, faults.TimeoutWrite):  # whose length has a bound
            return scenario
        timer_s = self._random.choice((timeouts.bootstrap_s, timeouts.waiting_s))
        longer = replace(
            fault, **{key: round(1000 * timer_s * self._random.choice(_TIMER_FACTORS))}
        )
        return replace(
            scenario, faults=(*scenario.faults[:index], longer, *scenario.faults[index + 1 :])
        )

    def _force_reuse(self, parent: Execution) -> Scenario:
        """A request as large as any, into a pool that holds one, as soon as a rank has let go."""
        scenario, random = parent.scenario, self._random
        script, timing = scenario.workload.script or (), scenario.timing or Timing()
        final_queues = parent.deployment.life_cycle.final_queues
        starts_ns = [at for at, _, event in parent.events if type(event) is FaultStarted]
        frees = [
            (at_ns, event.queue)
            for at_ns, _, event in parent.events
            if type(event) is Moved and event.queue in final_queues
            if at_ns >= min(starts_ns, default=0)
        ]
        at_ns, queue = random.choice(frees) if frees else (0, random.choice(ROLES))
        role = queue.partition(".")[0]
        # To be there in time, one for decode may have to go through prefill first.
        early_s = random.choice((0, 1.5 * timing.prefill_ms / 1000)) * (role == "decode")
        prompt = max(each.input_tokens for each in script)
        filler = Scripted(round(max(0, at_ns / 1e9 + 0.001 - early_s), 3), prompt, 2)
        changes: dict[str, Any] = {"workload.script": (*script, filler)}
        if (pool := f"{role}.max_total_tokens") not in self._ranges and random.random() < 0.7:
            answers = [each.max_new_tokens or each.output_tokens for each in (*script, filler)]
            tokens = prompt + max(answers) * (role == "decode") + random.choice(_SPARE_TOKENS)
            changes[pool] = round_up(tokens, scenario.page_size)
        return with_keys(scenario, changes)

    def _change_a_mode(self, parent: Execution) -> Scenario:
        key = self._random.choice(list(self._ranges))
        return with_keys(parent.scenario, {key: self._random.choice(self._ranges[key])})
