"""The rules that tie one key of a serving scenario to another."""

from collections.abc import Iterator

from pdsim.core.keys import ROLES, Role
from pdsim.core.limits import MAX_RANKS
from pdsim.core.problems import BadKey, KeyPath
from pdsim.scenario import faults
from pdsim.scenario.model import Model
from pdsim.scenario.schema import Scenario, Side
from pdsim.scenario.topology import Layout
from pdsim.scenario.workload_schema import WorkloadKeys

_GENERATED_KEYS = (
    "input_tokens",
    "output_tokens",
    "prefix_tokens",
    "prefixes",
    "turns",
    "turn_input_tokens",
)
_TRACE_KEYS = ("start_s", "end_s", "speedup", "date_order", "time_unit", "block_size")
_NOT_SCRIPT_KEYS = tuple(key for key in WorkloadKeys.__struct_fields__ if key != "script")
_DEFAULT_WORKLOAD = WorkloadKeys()


def check_layouts(scenario: Scenario, model: Model, layouts: dict[Role, Layout]) -> None:
    ranks = {role: layout.replicas * layout.world_size for role, layout in layouts.items()}
    if sum(ranks.values()) > MAX_RANKS:
        raise BadKey(
            (max(ROLES, key=ranks.__getitem__),),
            f"{sum(ranks.values()):,} ranks in all are past the limit of {MAX_RANKS:,}; "
            "lower replicas, tp_size, pp_size or dp_size",
        )
    for role in ROLES:
        _check_pipeline(role, scenario.side(role), model)
        _check_heads(role, layouts[role], model)
        _check_experts(role, layouts[role], model)
        if model.is_toy and scenario.side(role).all_reduce == "quick":
            raise BadKey(
                (role, "all_reduce"),
                "quick rounds its sums, and a toy model's tokens need exact ones; "
                "use custom, or a real model",
            )
    prefill, decode = layouts["prefill"].attn_tp_size, layouts["decode"].attn_tp_size
    if prefill % decode and decode % prefill:
        raise BadKey(
            ("decode", "tp_size"),
            f"KV cannot be mapped from attention TP {prefill} on prefill to {decode} on decode; "
            "make one a multiple of the other",
        )
    chunk, page = scenario.prefill.chunked_prefill_size, scenario.page_size
    if chunk != -1 and (chunk == 0 or chunk % page):
        raise BadKey(
            ("prefill", "chunked_prefill_size"),
            f"{chunk} is not a positive multiple of page_size {page}; "
            f"use {max(1, chunk // page) * page}, or -1 for no chunking",
        )


def _check_pipeline(role: Role, side: Side, model: Model) -> None:
    if side.pp_size == 1:
        return
    if role == "decode":
        problem = "only prefill can be pipelined; set it to 1"
    elif side.enable_dp_attention:
        problem = "a pipeline cannot be combined with enable_dp_attention; drop one of them"
    elif side.pp_size > model.layers:
        problem = f"{side.pp_size} stages are more than the {model.layers} layers of {model.name}"
    else:
        return
    raise BadKey((role, "pp_size"), problem)


def _check_heads(role: Role, layout: Layout, model: Model) -> None:
    if layout.tp_size % layout.dp_size:
        raise BadKey(
            (role, "dp_size"),
            f"under enable_dp_attention, dp_size {layout.dp_size} must divide "
            f"tp_size {layout.tp_size}",
        )
    size = layout.attn_tp_size
    cause = _head_misfit(model, size)
    if cause:
        sizes = [n for n in range(1, model.attention_heads + 1) if not _head_misfit(model, n)]
        subject = str(size) if layout.dp_size == 1 else f"attention TP {size} (tp_size / dp_size)"
        raise BadKey(
            (role, "tp_size"),
            f"{subject} {cause} of {model.name}; use one of "
            + ", ".join(str(n * layout.dp_size) for n in sizes),
        )


def _head_misfit(model: Model, size: int) -> str | None:
    if model.attention_heads % size:
        return f"does not divide the {model.attention_heads} attention heads"
    if model.kv_heads % size and size % model.kv_heads:
        return f"neither divides nor is a multiple of the {model.kv_heads} KV heads"
    return None


def _check_experts(role: Role, layout: Layout, model: Model) -> None:
    if layout.ep_size == 1 and not layout.redundant_experts:
        return
    key = "ep_size" if layout.ep_size > 1 else "ep_num_redundant_experts"
    if not model.experts:
        raise BadKey((role, key), f"{model.name} has no experts; remove it")
    if layout.ep_size == 1:
        raise BadKey((role, key), "copies of experts need ranks of their own; set ep_size too")
    if layout.tp_size % layout.ep_size:
        raise BadKey(
            (role, key),
            f"{layout.ep_size} must divide tp_size {layout.tp_size}, which counts all the ranks of "
            "a stage; for DP attention, also set dp_size and enable_dp_attention",
        )
    if layout.ep_size > (experts := model.experts.routed + layout.redundant_experts):
        raise BadKey(
            (role, key),
            f"{layout.ep_size} ranks are more than the {experts} experts of {model.name}; "
            "lower it, or raise ep_num_redundant_experts",
        )


def check_workload(keys: WorkloadKeys, model: Model) -> None:
    """A key that would have no effect is refused rather than ignored."""
    if keys.script is not None:
        _refuse(keys, _NOT_SCRIPT_KEYS, "does not go with script, which lists every request")
        for index, entry in enumerate(keys.script):
            if entry.input_ids and max(entry.input_ids) >= model.vocab_size:
                raise BadKey(
                    ("workload", "script", index, "input_ids"),
                    f"token {max(entry.input_ids)} is outside the vocabulary of {model.name}, "
                    f"which has {model.vocab_size}",
                )
    elif keys.trace is not None:
        _refuse(keys, _GENERATED_KEYS, "does not go with trace, which gives the prompts")
        if keys.end_s is not None and keys.end_s <= keys.start_s:
            raise BadKey(("workload", "end_s"), f"must be later than start_s, {keys.start_s}")
        if keys.rate_per_s:
            _refuse(keys, ("speedup",), "does not go with rate_per_s, which replaces the times")
    else:
        _refuse(keys, _TRACE_KEYS, "applies to a trace only")


def _refuse(keys: WorkloadKeys, names: tuple[str, ...], cause: str) -> None:
    for name in names:
        if getattr(keys, name) != getattr(_DEFAULT_WORKLOAD, name):
            raise BadKey(("workload", name), f"{cause}; remove it")


def check_faults(scenario: Scenario, layouts: dict[Role, Layout]) -> None:
    requests = scenario.workload.request_count
    for index, fault in enumerate(scenario.faults):
        for key, named, count, what in _references(fault, layouts, requests):
            if named is not None and count is not None and named >= count:
                raise BadKey(
                    ("faults", index, *key),
                    f"there is no {what} {named}: there are {count}, numbered from 0",
                )


def _references(
    fault: faults.Fault, layouts: dict[Role, Layout], requests: int | None
) -> Iterator[tuple[KeyPath, int | None, int | None, str]]:
    """Each number that a fault names: its key, its value, how many exist, and of what."""

    def rank(key: KeyPath, named: int | None, side: str) -> tuple[KeyPath, int | None, int, str]:
        for role in ROLES:
            if side == role:
                return key, named, layouts[role].world_size, f"{role} rank"
        return key, named, max(layout.world_size for layout in layouts.values()), "rank"

    yield ("request",), getattr(fault, "request", None), requests, "request"
    if fault.when:
        yield ("when", "request"), fault.when.request, requests, "request"
        yield rank(("when", "rank"), fault.when.rank, fault.when.point.partition(".")[0])
    if isinstance(fault, faults.ReplicaFault):
        yield ("replica",), fault.replica, layouts[fault.role].replicas, f"{fault.role} replica"
    if isinstance(fault, faults.RankFault):
        yield rank(("rank",), fault.rank, fault.role)
    elif isinstance(fault, faults.WriteFault):
        yield rank(("rank",), fault.rank, "prefill")
        yield rank(("to_rank",), fault.to_rank, "decode")
    elif isinstance(fault, faults.FailLookup):
        yield rank(("rank",), fault.rank, "decode")
    elif isinstance(fault, faults.MessageFault | faults.FirePoint):
        yield rank(("rank",), fault.rank, "either")
