"""Turns the launches of a deployment into a scenario's keys, and says what it could not."""

import re
from typing import Any, get_args

from msgspec import Struct

from pdsim.core.errors import InputError
from pdsim.core.keys import ROLES, Role
from pdsim.core.problems import shown
from pdsim.importers.launch import sglang_flags, vllm_flags
from pdsim.importers.launch.flags import Flags
from pdsim.importers.launch.launch import Launch
from pdsim.importers.launch.model_names import find_model, has_experts
from pdsim.importers.launch.replicas import count_replicas, nodes_of, without_alternatives
from pdsim.importers.launch.roles import addresses_of, sides_of
from pdsim.importers.launch.unknown import described
from pdsim.scenario.models.hub import is_hub_name
from pdsim.scenario.schema import RouterPolicy

# These say where a server runs and what it logs, not how it schedules.
_PLUMBING = re.compile(
    r"--(.*hosts?|.*ports?|.*-addr(ess)?|nnodes|.*-rank|base-gpu-id|gpu-id-step|.*-?log-.*|.*api-key"
    r"|served-model-name|trust-remote-code|enable-metrics.*|.*tokenizer(-path|-init)?|download-dir"
    r"|disaggregation-(ib-device|mode)|(random-)?seed|.*pd-disaggregation|prefill|decode|headless"
    r"|is-\w+-worker|data-parallel-size-local|.*-parser|chat-template|.*selector|namespace"
    r"|service-discovery.*|(watchdog|dist)-timeout|load-format|enable-auto-tool-choice)"
    r"|(SGLANG|VLLM)_\w*(HOST|_IP|PORT|LOGGING_LEVEL|API_KEY|_DIR|_ROOT)|program"
)
# What a side has when no flag says. Any other key that one side alone sets is taken for both.
_DEFAULTS = {"page_size": 1, "kv_cache_dtype": "auto", "dtype": "bf16", "quantization": "auto"}
# What a feature needs to know of the load, which no launch file says.
_ASSUMED = {
    "speculative.num_draft_tokens": "set speculative.accept_length to the `accept len` that your "
    "server logs; until then it is assumed",
    "lora.max_loras_per_batch": "set lora.adapters to the number that your requests use; until "
    "then it is assumed",
}
_DYNAMO_POLICIES = {"round-robin": "round_robin", "random": "random", "kv": "cache_aware"}


class Conversion(Struct):
    keys: dict[str, Any] = {}  # dotted
    warnings: list[str] = []
    unmodelled: list[str] = []  # each as "prefill: --flag"; values may be secret, so they stay out
    plumbing: list[str] = []
    unknown_model: str | None = None  # as the commands name it


def convert_launches(launches: list[Launch], model: str | None = None) -> Conversion:
    """Equal servers of one role count as replicas. `model` takes the place of their own."""
    launches = [*{launch.identity or at: launch for at, launch in enumerate(launches)}.values()]
    servers = [launch for launch in launches if not launch.is_router]
    if not servers:
        raise InputError("found a router, but no command of an SGLang or vLLM server")
    conversion = Conversion()
    warnings = conversion.warnings
    if len({server.engine for server in servers}) > 1:
        warnings.append("the servers are both SGLang's and vLLM's, and a scenario has one engine")
    sides = sides_of(launches, warnings)
    if sides is None:
        sides, conversion.keys["colocated"] = {"decode": servers}, True
        warnings.append("no server is disaggregated, so the scenario has `colocated: true`")
    keys: dict[Role, dict[str, Any]] = {}
    for role, side in sides.items():
        if side:
            keys[role] = _convert_side(role, side, model, conversion)
        else:
            warnings.append(f"found no {role} server, so that side has pdsim's defaults")
    conversion.keys |= _agreed(keys, warnings)
    warnings += [hint for key, hint in _ASSUMED.items() if key in conversion.keys]
    for router in [launch for launch in launches if launch.is_router][:1]:
        _convert_router(router, conversion)
    if "model" in conversion.keys:
        conversion.unknown_model = None
    conversion.warnings = list(dict.fromkeys(warnings))
    return conversion


def _convert_side(
    role: Role, launches: list[Launch], model: str | None, conversion: Conversion
) -> dict[str, Any]:
    warnings = conversion.warnings
    kinds: dict[str, list[Launch]] = {}
    flags: dict[str, Flags] = {}
    for launch in without_alternatives(launches, warnings):
        converted = _convert_server(launch, role, model, conversion)
        kinds.setdefault(kind := repr(sorted(converted.keys.items())), []).append(launch)
        flags.setdefault(kind, converted)
        warnings += [f"{launch.where}: {each}" for each in launch.doubts + converted.problems]
        for name in converted.left:
            _leave_out(role, name, conversion)
    counts = {kind: count_replicas(alike, warnings) for kind, alike in kinds.items()}
    chosen = max(counts, key=counts.__getitem__)
    keys, first = flags[chosen].keys, kinds[chosen][0]
    for kind in (kind for kind in kinds if kind != chosen):
        other = flags[kind].keys
        names = ", ".join(key for key in keys | other if keys.get(key) != other.get(key))
        warnings.append(
            f"{kinds[kind][0].where}: left out, since replicas must be alike, and it differs from "
            f"{first.where} in {names}"
        )
    _check_gpus(first, role, keys, warnings)
    return keys | {f"{role}.replicas": counts[chosen]}


def _convert_server(launch: Launch, role: Role, model: str | None, conversion: Conversion) -> Flags:
    path, served = (
        launch.settings.get(flag, "") for flag in ("--model-path", "--served-model-name")
    )
    found = find_model(model or path) if model or path else {}
    if not found and model and is_hub_name(model):
        found = {"model": model}  # asked for by name, so it may be fetched
    if not found and model:
        raise InputError(
            f"--model {shown(model)} is no bundled model, local file or cached download"
        )
    if not found and served and (found := find_model(served)):
        conversion.warnings.append(
            f"{launch.where}: the model {described(path)} was taken for its served name, {served}"
        )
    if not found:
        conversion.unknown_model = name = described(path or served) or "unnamed"
        fetched = "`pdsim run` will fetch its config, or else " * is_hub_name(name)
        conversion.warnings.append(
            f"the model, {name}, is no bundled one, local folder or cached download, so the layout "
            f"was not checked; {fetched}give its config.json or a bundled name with --model"
        )
    is_colocated = "colocated" in conversion.keys
    if launch.engine == "sglang":
        flags = sglang_flags.convert_server(launch, role, is_colocated)
    else:
        is_sparse = bool(found) and has_experts(found["model"])
        flags = vllm_flags.convert_server(launch, role, is_colocated, is_sparse)
    flags.left.pop("--model-path", None)
    if flags.keys.get(f"{role}.ep_size", 1) > 1 and "--init-expert-location" not in flags.left:
        flags.keys.setdefault(f"{role}.enable_eplb", False)  # no engine balances unless asked
    flags.keys = found | flags.keys
    return flags


def _check_gpus(launch: Launch, role: Role, keys: dict[str, Any], warnings: list[str]) -> None:
    """The GPUs that a command is given expose a flag that was missed, whatever the cause."""
    nodes = launch.pods or nodes_of(launch)
    tp, pp, dp = (keys.get(f"{role}.{name}_size", 1) for name in ("tp", "pp", "dp"))
    used = tp * pp * (1 if keys.get(f"{role}.enable_dp_attention") else dp)
    if launch.gpus and nodes and launch.gpus * nodes != used:
        warnings.append(
            f"{launch.where}: the server is given {launch.gpus * nodes} GPUs, "
            f"and the flags that were read use {used}"
        )


def _agreed(sides: dict[Role, dict[str, Any]], warnings: list[str]) -> dict[str, Any]:
    keys = {key: value for side in sides.values() for key, value in side.items()}
    for key, value in keys.items():
        if not key.startswith(ROLES) and len(sides) > 1:
            prefill, decode = (sides[role].get(key, _DEFAULTS.get(key, value)) for role in ROLES)
            if prefill != decode:
                warnings.append(
                    f"{key} is {shown(prefill)} on prefill and {shown(decode)} on decode; "
                    f"a scenario has one for both, and this has {shown(value)}"
                )
    return keys


def _convert_router(router: Launch, conversion: Conversion) -> None:
    settings = dict(router.settings)
    program = settings["program"]
    policies: dict[str, str] = {policy: policy for policy in get_args(RouterPolicy)}
    if program.endswith("_lb") or settings.pop("--mini-lb", ""):
        conversion.keys["router.policy"] = "random"
    elif not re.search("dynamo|proxy", program):
        conversion.keys["router.policy"] = "cache_aware"  # the router's own default
    for name, value in settings.items():
        is_dynamos = name in ("--router-mode", "DYN_ROUTER_MODE")
        choices = _DYNAMO_POLICIES if is_dynamos else policies if name == "--policy" else {}
        if value in choices:
            conversion.keys["router.policy"] = choices[value]
        elif name:
            _leave_out("router", name, conversion)
    for role in ROLES:
        listed, counted = len(addresses_of(router, role)), conversion.keys.get(f"{role}.replicas")
        if listed and counted and listed != counted:
            conversion.warnings.append(
                f"{router.where}: the router lists {listed} {role} servers, and {counted} "
                f"{'was' if counted == 1 else 'were'} found; set {role}.replicas if it is right"
            )


def _leave_out(who: str, name: str, conversion: Conversion) -> None:
    is_plumbing = _PLUMBING.fullmatch(name)
    listed = conversion.plumbing if is_plumbing else conversion.unmodelled
    entry = described(name if is_plumbing else f"{who}: {name}")
    if entry not in listed and name != "program":
        listed.append(entry)
