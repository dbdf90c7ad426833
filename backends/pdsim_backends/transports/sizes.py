"""How much memory a rank's transport must hold. Imports no torch."""

from typing import Literal

from pdsim.core.metadata import SlotLayout
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place

Space = Literal["kv", "slots"]


def slot_layout(deployment: Deployment) -> SlotLayout:
    model = deployment.model
    return SlotLayout(model.hidden_size * model.activation_element_bytes)


def kv_bytes_per_token(deployment: Deployment, place: Place) -> int:
    return len(place.shard.layers) * len(place.shard.kv_heads) * deployment.model.kv_head_bytes


def sizes_bytes(deployment: Deployment, place: Place) -> dict[Space, int]:
    capacity = deployment.capacities[place.role]
    tokens = capacity.space.device_pages * deployment.scenario.page_size
    return {
        "kv": tokens * kv_bytes_per_token(deployment, place),
        "slots": capacity.slots * slot_layout(deployment).slot_bytes,
    }
