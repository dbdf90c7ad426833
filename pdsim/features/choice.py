"""The mixins of the features that are on."""

from collections.abc import Collection

from pdsim.engine.parts import Part
from pdsim.features import (
    adapters,
    decode_cache,
    host_tier,
    hybrid,
    memory,
    priorities,
    speculation,
)
from pdsim.scenario.features import Feature

# An earlier one is asked first. So adapters get their slots in order of urgency, and a checkpoint
# limits a match before the host tier loads it.
_MIXINS: tuple[tuple[set[Feature], tuple[type[Part], ...]], ...] = (
    ({"speculation", "window", "state", "host_tier", "lora"}, memory.MIXINS),
    ({"lora"}, adapters.MIXINS),
    ({"priority"}, priorities.MIXINS),
    ({"window", "state"}, hybrid.MIXINS),
    ({"decode_cache"}, decode_cache.MIXINS),
    ({"host_tier"}, host_tier.MIXINS),
    ({"speculation"}, speculation.MIXINS),
)


def mixins_for(features: Collection[Feature]) -> list[type[Part]]:
    return [
        mixin for users, mixins in _MIXINS if not users.isdisjoint(features) for mixin in mixins
    ]
