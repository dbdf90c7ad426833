"""Turns the settings of SGLang's servers into a scenario's keys."""

import os
import re
from pathlib import Path
from typing import Any, get_args

from msgspec import Struct

from pdsim.core.errors import InputError
from pdsim.core.keys import ROLES, Role
from pdsim.core.problems import shown
from pdsim.importers.launch.shell import Launch
from pdsim.scenario.bundled_models import BUNDLED_MODELS
from pdsim.scenario.document import plain_scalar
from pdsim.scenario.schema import Decode, Prefill, RouterPolicy

_ALIASES = {
    "--model": "--model-path",
    "--tp": "--tp-size",
    "--tensor-parallel-size": "--tp-size",
    "--pp": "--pp-size",
    "--pipeline-parallel-size": "--pp-size",
    "--dp": "--dp-size",
    "--data-parallel-size": "--dp-size",
    "--mem-fraction": "--mem-fraction-static",
    "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "--clip-max-new-tokens",
}
# A side's own keys have the names of their flags. These are the keys that both sides share.
_SHARED_KEYS = {
    "--model-path": "model",
    "--page-size": "page_size",
    "--context-length": "context_length",
    "--quantization": "quantization",
    "--kv-cache-dtype": "kv_cache_dtype",
    "--dtype": "dtype",
    "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "timeouts.bootstrap_s",
    "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "timeouts.waiting_s",
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "timeouts.heartbeat_interval_s",
    "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE": "timeouts.heartbeat_max_failures",
}
_VALUES = {
    "quantization": {"fp8": "fp8", "w8a8_fp8": "fp8", "modelopt_fp8": "fp8"},
    "kv_cache_dtype": {"auto": "auto", "bf16": "bf16", "bfloat16": "bf16"}
    | {"fp8_e4m3": "fp8", "fp8_e5m2": "fp8"},
    "dtype": {"auto": "bf16", "bfloat16": "bf16", "half": "fp16", "float16": "fp16"}
    | {"float": "fp32", "float32": "fp32"},
}
_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
_ALL_REDUCE_FLAGS = {"--enable-symm-mem": "nccl-window", "--disable-custom-all-reduce": "nccl"}
# These say where a server runs and what it logs, not how it schedules.
_PLUMBING = re.compile(
    r"--(host|.*port|.*-addr|nnodes|node-rank|base-gpu-id|log-.*|api-key|served-model-name"
    r"|trust-remote-code|enable-metrics|tokenizer-path|disaggregation-ib-device|random-seed"
    r"|pd-disaggregation|prefill|decode)|SGLANG_HOST_IP"
)


class Conversion(Struct):
    keys: dict[str, Any] = {}  # dotted
    unmodelled: list[str] = []  # each as "prefill: --flag"; values may be secret, so they stay out
    plumbing: list[str] = []


def convert_launches(launches: list[Launch], model: str | None = None) -> Conversion:
    """Equal servers of one role count as replicas. `model` takes the place of their own."""
    conversion = Conversion()
    servers: dict[Role, list[dict[str, Any]]] = {role: [] for role in ROLES}
    for launch in launches:
        settings = {_full_name(name): value for name, value in launch.settings.items()}
        if launch.is_router:
            _convert_router(launch.settings, conversion)
        elif settings.get("--node-rank", "0") == "0" or "$" in settings["--node-rank"]:
            if model:
                settings["--model-path"] = model
            role = _role_of(settings.pop("--disaggregation-mode", None))
            servers[role].append(_convert_server(role, settings, conversion))
    for role, keys in servers.items():
        if not keys:
            raise InputError(
                f"found no sglang.launch_server command with --disaggregation-mode {role}"
            )
        if any(other != keys[0] for other in keys):
            raise InputError(
                f"the {role} servers differ, and replicas must be alike; keep one kind"
            )
    prefill, decode = (servers[role][0] for role in ROLES)
    _check_agreement(prefill, decode)
    replicas = {f"{role}.replicas": len(servers[role]) for role in ROLES}
    conversion.keys |= prefill | decode | replicas
    return conversion


def _full_name(name: str) -> str:
    """SGLang takes any start of a flag that fits no other."""
    fields = (*Prefill.__struct_fields__, *Decode.__struct_fields__)
    known = {*_SHARED_KEYS, *_ALIASES, *_ALL_REDUCE_FLAGS, "--disaggregation-mode", "--node-rank"}
    known |= {"--" + field.replace("_", "-") for field in fields}
    if name.startswith("--") and name not in known:
        fitting = {_ALIASES.get(flag, flag) for flag in known if flag.startswith(name)}
        if len(fitting) == 1:
            return fitting.pop()
    return _ALIASES.get(name, name)


def _value_of(text: str) -> Any:
    if match := re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?)(Ki|Mi|Gi|k|M|G)", text):
        return round(float(match[1]) * _SUFFIXES[match[2]])
    return plain_scalar(text)


def _role_of(mode: str | None) -> Role:
    for role in ROLES:
        if mode == role:
            return role
    raise InputError("each server's command needs --disaggregation-mode prefill or decode")


def _convert_router(settings: dict[str, str], conversion: Conversion) -> None:
    conversion.keys["router.policy"] = "cache_aware"  # the router's own default
    for name, value in settings.items():
        if name == "--policy" and value in get_args(RouterPolicy):
            conversion.keys["router.policy"] = value
        elif name.startswith("--"):
            _leave_out("router", name, conversion)


def _convert_server(role: Role, settings: dict[str, str], conversion: Conversion) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    own_keys = (Prefill if role == "prefill" else Decode).__struct_fields__
    for name, value in settings.items():
        field = name.removeprefix("--").replace("-", "_")
        key = _SHARED_KEYS.get(name) or (f"{role}.{field}" if field in own_keys else None)
        if key and "$" in value:
            raise InputError(f"{role}: {name} is {shown(value)}; put the value in its place")
        if name in _ALL_REDUCE_FLAGS:
            keys[f"{role}.all_reduce"] = _ALL_REDUCE_FLAGS[name]
        elif key == "model":
            keys[key] = _find_model(value)
            if "fp8" in Path(value).name.lower() and keys[key] in BUNDLED_MODELS:
                keys.setdefault("quantization", "fp8")
        elif key in _VALUES and value in _VALUES[key]:
            keys[key] = _VALUES[key][value]
        elif key and key not in _VALUES:
            keys[key] = _value_of(value)
        else:
            _leave_out(role, name, conversion)
    if "model" not in keys:
        raise InputError(f"the {role} command has no --model-path")
    return keys


def _leave_out(who: str, name: str, conversion: Conversion) -> None:
    is_plumbing = _PLUMBING.fullmatch(name)
    listed = conversion.plumbing if is_plumbing else conversion.unmodelled
    entry = name if is_plumbing else f"{who}: {name}"
    if entry not in listed:
        listed.append(entry)


def _check_agreement(prefill: dict[str, Any], decode: dict[str, Any]) -> None:
    defaults = {"page_size": 1, "kv_cache_dtype": "auto", "dtype": "bf16", "quantization": "auto"}
    for flag, key in _SHARED_KEYS.items():
        # Without a default here, a key that one side alone sets is taken for both.
        one = prefill.get(key, defaults.get(key, decode.get(key)))
        other = decode.get(key, defaults.get(key, one))
        if one != other:
            raise InputError(
                f"{flag} gives {shown(one)} on prefill and {shown(other)} on decode, "
                "and a scenario has one for both; make them equal"
            )


def _find_model(name: str) -> str:
    """A local folder, a bundled model of the same shape, or a copy in Hugging Face's cache."""
    local = Path(os.path.expanduser(name))
    if os.path.isfile(local) or os.path.isfile(local / "config.json"):
        return str(local.absolute())
    plain = re.sub(r"^meta-|-(instruct|base|fp8|\d{4})", "", Path(name).name.lower())
    plain = plain.replace("deepseek-r1", "deepseek-v3").replace("llama-3.3", "llama-3.1")
    if plain in BUNDLED_MODELS:
        return plain
    home = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    cache = Path(os.environ.get("HF_HUB_CACHE", Path(home, "hub")))
    snapshots = cache / f"models--{name.replace('/', '--')}" / "snapshots"
    if os.path.isdir(snapshots):
        for config in sorted(snapshots.glob("*/config.json")):
            return str(config.parent)
    raise InputError(
        f"--model-path {shown(name)} is no bundled model, local folder or cached download; "
        "give `pdsim init` its config.json or a bundled name, with --model"
    )
