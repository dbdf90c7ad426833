"""Gives generated and traced requests an adapter and a priority."""

from collections.abc import Iterator
from random import Random

from msgspec.structs import replace

from pdsim.scenario.schema import Scenario
from pdsim.workloads.clients import Conversation, Turn


def tagged(conversations: Iterator[Conversation], scenario: Scenario) -> Iterator[Conversation]:
    """A conversation keeps both. Each has its own stream, so that no prompt or time changes."""
    lora, priority = scenario.lora, scenario.priority
    adapters, levels = Random(f"{scenario.seed}/adapters"), Random(f"{scenario.seed}/priorities")
    for at_ns, turns in conversations:
        adapter = adapters.randint(1, lora.adapters) if lora else 0
        [level] = levels.choices(range(len(priority.shares)), priority.shares) if priority else [0]
        yield at_ns, _with(turns, adapter, level)


def _with(turns: Iterator[Turn], adapter: int, priority: int) -> Iterator[Turn]:
    for turn in turns:
        yield Turn(replace(turn.request, adapter=adapter, priority=priority), turn.pause_ns)
