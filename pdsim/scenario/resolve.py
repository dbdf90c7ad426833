"""Turns a scenario into a deployment, or says why it cannot be one."""

from msgspec.structs import replace

from pdsim.core.keys import ROLES, Role
from pdsim.core.limits import MAX_TOY_POOL_TOKENS
from pdsim.core.problems import BadKey
from pdsim.scenario.calibration import check_model
from pdsim.scenario.colocated import as_one_side
from pdsim.scenario.deployment import Capacity, Deployment
from pdsim.scenario.features import check_features, features_of, idle_keys, with_rare_states
from pdsim.scenario.footprint import adapter_bytes, footprint_of
from pdsim.scenario.hardware import Hardware, load_hardware
from pdsim.scenario.model import Model
from pdsim.scenario.model_config import load_model
from pdsim.scenario.pools import (
    Pools,
    divide,
    draft_weight_bytes,
    page_space,
    pool_notes,
    toy_pools,
)
from pdsim.scenario.rules import check_faults, check_layouts, check_workload
from pdsim.scenario.schema import Scenario
from pdsim.scenario.topology import Layout, place_ranks
from pdsim.scenario.transfer import life_cycle_of

TOY_POOL_TOKENS = 262_144  # small enough for a real process to allocate
_CONTEXT_BYTES = 2**30
_TOY_SPACES = 8  # all of a toy rank's memory, in its largest pools


class DoesNotFit(BadKey):
    """The weights leave no room on the GPU."""


def resolve(scenario: Scenario) -> Deployment:
    if scenario.colocated:
        with as_one_side(scenario) as one_sided:
            return _resolve(one_sided)
    if scenario.prefill.enable_mixed_chunk:
        problem = "needs colocated: true, since a prefill worker has no decode steps to mix in"
        raise BadKey(("prefill", "enable_mixed_chunk"), problem)
    return _resolve(scenario)


def _resolve(scenario: Scenario) -> Deployment:
    model, hardware = load_model(scenario), load_hardware(scenario.hardware)
    if hardware.calibration:
        check_model(hardware.calibration, hardware.name, model)
    layouts = {role: Layout.of(scenario.side(role)) for role in ROLES}
    check_layouts(scenario, model, layouts)
    check_workload(scenario.workload, model)
    check_faults(scenario, layouts)
    check_features(scenario, features := features_of(scenario, model))
    has_one_pool = scenario.scheduler != "reference"
    notes = [*model.notes, *pool_notes(model, has_one_pool), *idle_keys(scenario, features)]
    capacities = {role: capacity_of(scenario, role, model, hardware, notes) for role in ROLES}
    places, life_cycle = place_ranks(scenario, model), life_cycle_of(scenario, notes)
    life_cycle = with_rare_states(life_cycle, features)
    return Deployment(
        scenario, model, hardware, places, layouts, capacities, life_cycle, tuple(notes), features
    )


def capacity_of(
    scenario: Scenario, role: Role, model: Model, hardware: Hardware, notes: list[str]
) -> Capacity:
    """The sizes that SGLang derives from the same flags. It may add to `notes`."""
    side, page_size = scenario.side(role), scenario.page_size
    layout = Layout.of(side)
    pools = _pools(scenario, role, model, hardware, layout, notes)
    tokens = pools.kv_tokens
    if tokens < page_size:
        raise BadKey(
            (role, "max_total_tokens"),
            f"a pool of {tokens} tokens holds no page of {page_size}; raise it or lower page_size",
        )
    pages, features = tokens // page_size, features_of(scenario, model)
    if "window" in features and pools.window_tokens < page_size:
        raise BadKey(
            (role, "max_window_tokens"),
            f"a window pool of {pools.window_tokens} tokens holds no page of {page_size}",
        )
    if side.max_running_requests:
        rows = max_running = max(1, side.max_running_requests // layout.dp_size)
    else:
        rows = min(max(pages * page_size * 512 // model.context_length, 2048), 4096)
        max_running = max(1, min(pages * page_size // 2, rows))
    if pools.state_slots:
        max_running = min(max_running, pools.state_slots)
        rows = rows if "state" in features else min(rows, pools.state_slots)
    space = page_space(scenario, role, model, pools, features) if features else None
    if (
        space
        and model.is_toy
        and space.host_draft.end * page_size > _TOY_SPACES * MAX_TOY_POOL_TOKENS
    ):
        problem = (
            "its pools and host tier together are too large for a toy model, whose KV takes memory"
        )
        raise BadKey((role, "max_total_tokens"), problem)
    set_aside = pools.window_tokens, pools.state_slots, space
    if role == "prefill":
        return Capacity(pages, max_running, rows, 2 * max_running, *set_aside)
    # A small decode table gets spare rows, so that transfers can go on while the batch is full.
    return Capacity(pages, max_running, 3 * rows if rows <= 32 else rows, 2 * rows, *set_aside)


def usable_bytes(scenario: Scenario, role: Role, hardware: Hardware) -> int:
    """What one GPU has for weights and pools."""
    return int(hardware.memory_gb * 1e9 * scenario.side(role).mem_fraction_static)


def _pools(
    scenario: Scenario,
    role: Role,
    model: Model,
    hardware: Hardware,
    layout: Layout,
    notes: list[str],
) -> Pools:
    side, footprint = scenario.side(role), footprint_of(model, layout)
    usable, asked = usable_bytes(scenario, role, hardware), side.max_total_tokens
    weight_bytes = footprint.weight_bytes + _added_weight_bytes(scenario, model, layout)
    if weight_bytes + footprint.state_bytes_per_request >= usable:
        smaller = "fp8" if model.weight_element_bytes > 1 else "fp4"
        raise DoesNotFit(
            (role, "tp_size"),
            f"the weights of {model.name} do not fit: {weight_bytes / 1e9:,.1f} GB a GPU "
            f"at tp_size {layout.tp_size}, and {hardware.name} has {usable / 1e9:,.1f} GB at "
            f"mem_fraction_static {side.mem_fraction_static}; raise tp_size"
            + (f", set quantization: {smaller}" if model.weight_element_bytes >= 1 else "")
            + " or choose larger hardware",
        )
    if model.is_toy and (asked or 0) > MAX_TOY_POOL_TOKENS:
        raise BadKey(
            (role, "max_total_tokens"),
            f"past the limit of {MAX_TOY_POOL_TOKENS:,} for a toy model, whose KV takes memory",
        )
    if model.is_toy or (asked and scenario.shared_card):
        return toy_pools(scenario, role, model, asked or TOY_POOL_TOKENS)
    free_bytes = usable - weight_bytes
    if scenario.shared_card:
        free_bytes = _share_of_card(scenario, model, usable)
    pools = divide(scenario, role, model, layout, free_bytes)
    if asked and asked > pools.kv_tokens and layout.replicas:
        notes.append(
            f"{role}.max_total_tokens is {pools.kv_tokens:,}, which is all that fits, not {asked:,}"
        )
    return replace(pools, kv_tokens=min(asked or pools.kv_tokens, pools.kv_tokens))


def _added_weight_bytes(scenario: Scenario, model: Model, layout: Layout) -> int:
    """The draft model, and the slots for adapters."""
    added = draft_weight_bytes(model, layout) if scenario.speculative else 0
    if lora := scenario.lora:
        added += lora.max_loras_per_batch * adapter_bytes(model, layout, lora.max_lora_rank)
    return added


def _share_of_card(scenario: Scenario, model: Model, free_bytes: int) -> int:
    """What is left for each rank's KV, once all have their weights and a CUDA context."""
    ranks = 0
    for layout in (Layout.of(scenario.side(role)) for role in ROLES):
        count = layout.replicas * layout.world_size
        free_bytes -= count * (footprint_of(model, layout).weight_bytes + _CONTEXT_BYTES)
        ranks += count
    if free_bytes <= 0:
        raise DoesNotFit(
            ("shared_card",),
            f"the weights of {ranks} ranks of {model.name} do not fit on one card; "
            "use fewer replicas, a smaller model or larger hardware",
        )
    return free_bytes // ranks
