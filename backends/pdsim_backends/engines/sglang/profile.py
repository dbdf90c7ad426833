"""What each release of SGLang can be given on a CPU, and what a search varies on it."""

from collections.abc import Collection, Iterator, Mapping
from random import Random
from typing import Any

from pdsim.core.keys import ROLES, Role
from pdsim.core.life_cycle import LifeCycle
from pdsim.core.pages import pages_for
from pdsim.core.problems import suggestion
from pdsim.patches.sglang.constants import STARVED_POINT
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.engine_profile import EngineProfile, KeyValues
from pdsim.scenario.schema import Scenario
from pdsim_backends.engines.adapter import MEMORY
from pdsim_backends.engines.sglang.life_cycle import ANCHORS, LIFE_CYCLE

# The release that each of pdsim's two hand-made models stands for.
MODELLED_RELEASES = {"sglang-0.5.3": "0.5.3.post1", "sglang-0.5.23": "0.5.23"}
BACKENDS = ("mooncake", "nixl")

_MAX_RANKS = 16
MIN_POOL_TOKENS, _MAX_POOL_TOKENS = 8, 1 << 22
# SGLang turns away a prompt that leaves less of the pool. The reference's prefill wants 2.
_MARGIN_TOKENS = 7
_STAND_INS = ("router_leaves_other_leg",)
_FAULT_KINDS = (
    *("abort", "delay_leg", "lose_leg", "refuse_leg", "delay_message", "lose_message"),
    *("delay_write", "fail_write", "timeout_write", "fail_lookup", "pause", "slow"),
    *("clock_skew", "clock_drift", "partition", "crash", "flush_cache"),
)
FAULT_OBSTACLES: dict[type, str] = {
    faults.DuplicateMessage: "ZeroMQ never delivers a message twice",
    faults.FullSocket: "pdsim does not fill SGLang's sockets",
    faults.HealthCheck: "a health check is the work of SGLang's HTTP server, which does not run",
    faults.BlockingSends: "SGLang's own code decides which of its sends block",
    faults.FirePoint: "a patch's fault point does not exist in SGLang",
}

_BACKEND, _POLICY = "disaggregation_transfer_backend", "disaggregation_decode_allocation_policy"
_DECODE_CACHE = "disaggregation_decode_enable_radix_cache"
_ON_BOTH_SIDES = (_BACKEND, _POLICY)
# What pdsim must know, to draw and judge a run, and so takes from its own keys alone.
_OWN_KEYS = {
    **{name: name for name in ("page_size", "context_length")},
    **{
        name: "{role}." + name
        for name in (
            *("tp_size", "pp_size", "dp_size", "enable_dp_attention"),
            *("max_total_tokens", "disable_overlap_schedule"),
        )
    },
    "attn_dp_size": "{role}.dp_size",
    "num_reserved_decode_tokens": "decode.num_reserved_decode_tokens",
    "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "timeouts.bootstrap_s",
    "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "timeouts.waiting_s",
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "timeouts.heartbeat_interval_s",
}
_MODES: dict[str, tuple[Any, ...]] = {
    "link.socket_buffer_messages": (1000,),
    "page_size": (1,),
}
_SEARCH_MODES: dict[str, tuple[Any, ...]] = {
    "prefill.disable_overlap_schedule": (False, False, False, True),
    "decode.disable_overlap_schedule": (False, False, False, True),
    "prefill.disable_radix_cache": (False, False, False, False, True),
    "stand_ins.router_leaves_other_leg": (None, True),
}
_CURRENT_MODES: dict[str, tuple[Any, ...]] = {
    f"prefill.engine_args.{_BACKEND}": (None, None, None, "nixl"),
    f"prefill.engine_args.{_POLICY}": (*[None] * 7, "prefill_complete"),
    "prefill.engine_args.optimistic_prefill_attempts": (*[None] * 5, 2),
    f"decode.engine_args.{_DECODE_CACHE}": (*[None] * 5, True),
    "decode.engine_args.SGLANG_ENABLE_DISAGG_DECODE_DEFERRED_PUBLISH": (*[None] * 9, False),
}
_FEATURES: dict[str, KeyValues] = {
    "TP 2": {"prefill.tp_size": 2, "decode.tp_size": 2},
    "prefill TP above decode's": {"prefill.tp_size": 2, "decode.tp_size": 1},
    "decode TP above prefill's": {"prefill.tp_size": 1, "decode.tp_size": 2},
    "two replicas a side": {"prefill.replicas": 2, "decode.replicas": 2},
}
_CURRENT_FEATURES: dict[str, KeyValues] = {
    "pipelined prefill": {"prefill.pp_size": 2},
    **{
        f"DP attention on {role}": {
            f"{role}.tp_size": 2,
            f"{role}.dp_size": 2,
            f"{role}.enable_dp_attention": True,
        }
        for role in ROLES
    },
    "the older wire format": {"prefill.engine_args.SGLANG_DISAGGREGATION_MAX_HEADER_VER": 0},
    "decode polls less often": {"decode.engine_args.disaggregation_decode_polling_interval": 2},
    "no retraction backup": {"decode.engine_args.disaggregation_decode_retraction_backup": "none"},
    "the Python radix tree": {
        "prefill.engine_args.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"
    },
    "prefill polls during a pass": {
        "prefill.engine_args.SGLANG_ENABLE_DISAGG_PREFILL_CONTINUOUS_INPUT_POLLING": True,
        "prefill.engine_args.SGLANG_DISAGG_PREFILL_POLL_TRANSFERS_WHILE_WAITING": True,
    },
}


def is_current(version: str) -> bool:
    """A version that is no release is somebody's branch, and most likely of the newest."""
    return not version.startswith("0.5.")


def engine_args(scenario: Scenario, role: Role) -> dict[str, Any]:
    """With those that the two sides must agree on, if only the other has them."""
    given = {**(scenario.prefill.engine_args or {}), **(scenario.decode.engine_args or {})}
    agreed = {name: given[name] for name in _ON_BOTH_SIDES if name in given}
    return agreed | (scenario.side(role).engine_args or {})


def transfer_backend(scenario: Scenario, transport: str | None) -> str:
    """A counterexample names its backend, so that it replays in memory and for real alike."""
    named = engine_args(scenario, "prefill").get(_BACKEND)
    return str(named or (transport if transport in BACKENDS else BACKENDS[0]))


class SglangProfile(EngineProfile):
    title = "SGLang"
    fault_kinds = _FAULT_KINDS

    def __init__(self, version: str, transport: str) -> None:
        self._version, self._transport = version, transport
        if transport != MEMORY or not is_current(version):
            self.most_shrink_executions = 60  # each starts its schedulers anew
        self._is_current = is_current(version)
        self._has_pages = not version.startswith("0.5.3")

    def life_cycle(self, scenario: Scenario) -> LifeCycle:
        return LIFE_CYCLE

    def obstacles(self, deployment: Deployment) -> list[str]:
        scenario = deployment.scenario
        return [
            *(["transfer.mode: SGLang only pushes; remove it"] if scenario.transfer.pulls else []),
            *self._layout_obstacles(deployment),
            *self._argument_obstacles(scenario),
            *(
                f"workload.script[{index}].reject_first_token: no grammar backend runs"
                for index, request in enumerate(scenario.workload.script or ())
                if request.reject_first_token
            ),
            *(
                f"faults[{index}]: {reason}"
                for index, fault in enumerate(scenario.faults)
                if (reason := _fault_obstacle(fault))
            ),
        ]

    def modes(self, base: Scenario) -> Mapping[str, tuple[Any, ...]]:
        modes = _MODES | _SEARCH_MODES
        if self._has_pages:
            modes["page_size"] = (1, 1, 1, 1, 2, 4, 4, 16)
        if self._is_current:
            modes |= _CURRENT_MODES
            if self._transport != MEMORY:
                del modes[f"prefill.engine_args.{_BACKEND}"]
        return modes

    def features(self, base: Scenario) -> Mapping[str, KeyValues]:
        return _FEATURES | (_CURRENT_FEATURES if self._is_current else {})

    def fit(self, plan: Scenario, pinned: Collection[str], random: Random) -> KeyValues:
        """Pools that are as tight for SGLang as they were drawn for the reference scheduler."""
        longest = max(request.input_tokens for request in plan.workload.script or ())
        prefill, decode = plan.prefill.max_total_tokens or 0, plan.decode.max_total_tokens or 0
        size = plan.page_size
        spare = size * (size > 1)  # it keeps a page back from each request
        pools = {
            "prefill.max_total_tokens": prefill + _MARGIN_TOKENS - 2 + spare,
            "decode.max_total_tokens": max(decode, min(decode, longest) + _MARGIN_TOKENS) + spare,
        }
        values = {
            key: size * pages_for(max(tokens, MIN_POOL_TOKENS), size)
            for key, tokens in pools.items()
        }
        if plan.prefill.enable_dp_attention and (chunk := plan.prefill.chunked_prefill_size) > 0:
            values["prefill.chunked_prefill_size"] = chunk * plan.prefill.dp_size
        return {key: value for key, value in values.items() if key not in pinned}

    def _layout_obstacles(self, deployment: Deployment) -> Iterator[str]:
        scenario = deployment.scenario
        if not deployment.model.is_toy or deployment.model.is_mla:
            yield "model: the forward pass is the toy's; use toy, toy-mha or toy-gqa"
        if scenario.colocated:
            yield "colocated: only SGLang's prefill and decode schedulers run"
        if scenario.page_size != 1 and not self._has_pages:
            yield f"page_size: on {self._version}, larger pages need GPU kernels; use 1"
        if len(deployment.places) > _MAX_RANKS:
            yield f"tp_size and replicas: each rank is a scheduler; use at most {_MAX_RANKS}"
        chunk, groups = scenario.prefill.chunked_prefill_size, deployment.layouts["prefill"].dp_size
        if chunk > 0 and chunk % (groups * scenario.page_size):
            yield "prefill.chunked_prefill_size: each attention group's share must be whole pages"
        for role in ROLES:
            layout, side = deployment.layouts[role], scenario.side(role)
            if layout.pp_size > 1 and not self._is_current:
                yield f"{role}.pp_size: pipeline stages run on SGLang 1.0 and later; use 1"
            if layout.dp_size > 1 and not self._is_current:
                yield f"{role}.enable_dp_attention: it runs on SGLang 1.0 and later"
            if (side.max_running_requests or layout.dp_size) < layout.dp_size:
                yield f"{role}.max_running_requests: each attention group needs at least one"
            tokens = deployment.capacities[role].pages * scenario.page_size
            if not max(MIN_POOL_TOKENS, 2 * scenario.page_size) <= tokens <= _MAX_POOL_TOKENS:
                yield (
                    f"{role}.max_total_tokens: use {MIN_POOL_TOKENS} to {_MAX_POOL_TOKENS}, "
                    "and at least two pages"
                )

    def _argument_obstacles(self, scenario: Scenario) -> Iterator[str]:
        for name in (scenario.stand_ins or {}).keys() - set(_STAND_INS):
            yield f"stand_ins.{name}: there is no such setting; {suggestion(name, _STAND_INS)}"
        for role in ROLES:
            for name in sorted((scenario.side(role).engine_args or {}).keys() & _OWN_KEYS):
                yield f"{role}.engine_args.{name}: set {_OWN_KEYS[name].format(role=role)} instead"
        backend = transfer_backend(scenario, self._transport)
        if backend not in BACKENDS:
            yield f"engine_args.{_BACKEND}: use {' or '.join(BACKENDS)}"
        elif backend == "nixl" and not self._is_current:
            yield "transport: NIXL runs on SGLang 1.0 and later"
        decode = engine_args(scenario, "decode")
        if decode.get(_POLICY) == "prefill_complete" and decode.get(_DECODE_CACHE):
            yield f"engine_args.{_POLICY}: SGLang refuses it beside the decode radix cache"
        for name in _ON_BOTH_SIDES:
            if len({engine_args(scenario, role).get(name) for role in ROLES}) > 1:
                yield f"engine_args.{name}: the two sides must agree"


class ModelledProfile(SglangProfile):
    """For a search in the simulator, whose findings the oldest release is to confirm."""

    def __init__(self) -> None:
        super().__init__(MODELLED_RELEASES["sglang-0.5.3"], BACKENDS[0])

    def modes(self, base: Scenario) -> Mapping[str, tuple[Any, ...]]:
        return _MODES

    def voids(self, points: Collection[str]) -> bool:
        return STARVED_POINT in points  # SGLang would not have come this far


def obstacles(deployment: Deployment) -> list[str]:
    """With none, every release can run it."""
    return ModelledProfile().obstacles(deployment)


def _fault_obstacle(fault: faults.Fault) -> str | None:
    if isinstance(fault, faults.MessageFault) and fault.message not in LIFE_CYCLE.messages:
        return f"SGLang sends no {fault.message} message"
    if fault.when and fault.when.point not in ANCHORS:
        return f"{fault.when.point} cannot be seen from outside SGLang; anchor it on a queue"
    if fault.__struct_config__.tag in _FAULT_KINDS:
        return None
    return FAULT_OBSTACLES.get(type(fault), "pdsim cannot do this to SGLang")
