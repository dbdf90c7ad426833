"""`pdsim describe`: what was read from a scenario, without running it."""

from contextlib import nullcontext
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from pdsim.core.keys import ROLES, Role
from pdsim.scenario.colocated import as_one_side
from pdsim.scenario.footprint import WHOLE, LayerShare, footprint_of, parameters_of
from pdsim.scenario.hardware import Hardware, load_hardware
from pdsim.scenario.model import Model
from pdsim.scenario.model_config import load_model
from pdsim.scenario.models.layers import Layer, Matrix
from pdsim.scenario.pools import pool_notes
from pdsim.scenario.resolve import DoesNotFit, capacity_of, resolve, usable_bytes
from pdsim.scenario.schema import Scenario
from pdsim.scenario.topology import Layout


class LayerKind(Struct, frozen=True, kw_only=True):
    """Layers that are alike. Sizes are those of one of them, in the whole model."""

    count: int
    mixer: str
    mlp: str
    parameters: int
    precisions: list[str]
    kv_bytes_per_token: float
    attended_tokens_at_most: int | None  # None: it grows with the context


class SideSizes(Struct, frozen=True, kw_only=True):
    """Of one GPU, the fullest. Pools are 0 where the weights do not fit."""

    gpus: int  # of the whole side
    fits: bool
    usable_gb: float
    weights_gb: float
    kv_bytes_per_token: int
    max_total_tokens: int = 0
    max_running_requests: int = 0
    window_tokens: int = 0
    state_slots: int = 0


class Description(Struct, kw_only=True):
    """Sizes are those of the whole model, but under `prefill` and `decode`."""

    schema: int = 1
    kind: Literal["description"] = "description"
    model: str
    hardware: str
    parameters: int
    active_parameters: int
    weights_gb: float
    kv_bytes_per_token: int  # of the layers whose KV grows without bound
    window_bytes_per_token: int  # of those that keep only the last `window_tokens`
    window_tokens: int
    state_bytes_per_request: int
    attended_tokens_at_most: int | None  # in any layer; None if one reads the whole context
    experts: int
    experts_per_token: int
    context_length: int
    layers: list[LayerKind]
    fits: bool
    prefill: SideSizes | None  # None if colocated
    decode: SideSizes
    notes: list[str]


def describe(scenario: Scenario) -> Description:
    model, hardware = load_model(scenario), load_hardware(scenario.hardware)
    try:
        notes = list(resolve(scenario).notes)
    except DoesNotFit:
        notes = [*model.notes, *pool_notes(model)]
    with as_one_side(scenario) if scenario.colocated else nullcontext(scenario) as both:
        roles = ROLES[1:] if scenario.colocated else ROLES
        sides = {role: _side(both, role, model, hardware, notes) for role in roles}
    whole, (parameters, active) = footprint_of(model, WHOLE), parameters_of(model)
    limits = [_attended(share.layer) for share in whole.shares]
    return Description(
        model=model.name,
        hardware=hardware.name,
        parameters=parameters,
        active_parameters=active,
        weights_gb=whole.weight_bytes / 1e9,
        kv_bytes_per_token=whole.kv_bytes_per_token,
        window_bytes_per_token=whole.window_bytes_per_token,
        window_tokens=whole.window_tokens,
        state_bytes_per_request=whole.state_bytes_per_request,
        attended_tokens_at_most=None if None in limits else max(each or 0 for each in limits),
        experts=model.experts.routed if model.experts else 0,
        experts_per_token=model.experts.per_token if model.experts else 0,
        context_length=model.context_length,
        layers=list(map(_kind, whole.shares)),
        fits=all(side.fits for side in sides.values()),
        prefill=sides.get("prefill"),
        decode=sides["decode"],
        notes=list(dict.fromkeys(notes)),
    )


def _side(
    scenario: Scenario, role: Role, model: Model, hardware: Hardware, notes: list[str]
) -> SideSizes:
    layout = Layout.of(scenario.side(role))
    footprint = footprint_of(model, layout)
    sizes = SideSizes(
        gpus=layout.replicas * layout.world_size,
        fits=False,
        usable_gb=usable_bytes(scenario, role, hardware) / 1e9,
        weights_gb=footprint.weight_bytes / 1e9,
        kv_bytes_per_token=footprint.kv_bytes_per_token,
    )
    try:
        capacity = capacity_of(scenario, role, model, hardware, notes)
    except DoesNotFit as error:
        notes.append(str(error))
        return sizes
    return replace(
        sizes,
        fits=True,
        max_total_tokens=capacity.pages * scenario.page_size,
        max_running_requests=capacity.max_running,
        window_tokens=capacity.window_tokens,
        state_slots=capacity.state_slots,
    )


def _kind(share: LayerShare) -> LayerKind:
    layer, moe = share.layer, share.layer.moe
    always = sum(each.parameters for each in share.mixer + share.mlp)
    parts: dict[str, tuple[Matrix, ...]] = {
        "mixer": layer.mixer_matrices,
        "MLP": layer.mlp.matrices if layer.mlp else (),
        "experts": moe.expert.matrices if moe else (),
    }
    return LayerKind(
        count=round(share.count),
        mixer=_mixer_of(layer),
        mlp=_mlp_of(layer),
        parameters=round(always + share.experts * sum(each.parameters for each in share.expert)),
        precisions=[
            f"{part} {'+'.join(dict.fromkeys(matrix.precision.name for matrix in matrices))}"
            for part, matrices in parts.items()
            if matrices
        ],
        kv_bytes_per_token=share.kv_bytes_per_token,
        attended_tokens_at_most=_attended(layer),
    )


def _attended(layer: Layer) -> int | None:
    attention = layer.attention
    if not attention:
        return 0
    return None if attention.stride and not attention.top_k else attention.window + attention.top_k


def _mixer_of(layer: Layer) -> str:
    parts = []
    if attention := layer.attention:
        traits = (
            f"{attention.kind}, {attention.heads}/{attention.kv_heads} heads",
            attention.window and f"window {attention.window:,}",
            attention.stride > 1 and f"1 in {attention.stride}",
            attention.top_k and f"top {attention.top_k:,}",
            not attention.owns_kv and "shared KV",
        )
        parts.append(", ".join(trait for trait in traits if trait))
    if layer.recurrent:
        parts.append(layer.recurrent.kind)
    return " + ".join(parts) or "none"


def _mlp_of(layer: Layer) -> str:
    parts = [f"dense {layer.mlp.intermediate_size:,}"] if layer.mlp else []
    if moe := layer.moe:
        parts.append(f"{moe.per_token} of {moe.routed} experts of {moe.expert.intermediate_size:,}")
        if moe.shared:
            parts.append(f"shared {moe.shared.intermediate_size:,}")
    return " + ".join(parts) or "none"
