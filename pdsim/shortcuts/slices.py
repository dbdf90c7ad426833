"""Without faults, the ranks of a TP group do the same things at the same times.

So it is enough to simulate a slice of each: a narrower model on fewer ranks, at the full
deployment's costs. A property test holds the result equal to simulating every rank.
"""

from collections.abc import Sequence
from math import gcd

from msgspec.structs import replace

from pdsim.core.events import Event, Observer, WriteEnded, WriteStarted
from pdsim.core.keys import ROLES
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import ROUTER, Layout, place_ranks


def slice_of(deployment: Deployment) -> Deployment:
    """The deployment itself, where its ranks may differ. The caller answers for any patch."""
    scenario, model = deployment.scenario, deployment.model
    copies = gcd(*(layout.attn_tp_size for layout in deployment.layouts.values()))
    if copies == 1 or scenario.faults or model.is_toy or scenario.shared_card:
        return deployment
    scenario = replace(
        scenario,
        prefill=replace(scenario.prefill, tp_size=scenario.prefill.tp_size // copies),
        decode=replace(scenario.decode, tp_size=scenario.decode.tp_size // copies),
    )
    model = replace(
        model,
        attention_heads=model.attention_heads // copies,
        kv_heads=max(1, model.kv_heads // copies),
    )
    layouts = {role: Layout.of(scenario.side(role)) for role in ROLES}
    places = place_ranks(scenario, model)
    return replace(deployment, scenario=scenario, model=model, places=places, layouts=layouts)


def in_whole(observers: Sequence[Observer], part: Deployment, whole: Deployment) -> list[Observer]:
    """Observers that see the slice's ranks under their numbers in the whole deployment."""
    if part is whole or not observers:
        return list(observers)
    nodes = [ROUTER]
    for place in part.places:
        rank = whole.layouts[place.role].rank_at(place.pp_rank, place.dp_rank, place.attn_tp_rank)
        nodes.append(whole.replica(place.role, place.replica)[rank].node)

    def observe(at_ns: int, node: int, event: Event) -> None:
        if isinstance(event, WriteStarted | WriteEnded):
            event = replace(event, to=nodes[event.to])
        for observer in observers:
            observer(at_ns, nodes[node], event)

    return [observe]
