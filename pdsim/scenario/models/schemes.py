"""Reads what a quantiser wrote about a checkpoint: which matrices it changed, and into what."""

import re
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from pdsim.core.problems import BadKey, shown
from pdsim.scenario.convert import convert
from pdsim.scenario.models.keys import Size
from pdsim.scenario.models.layers import BF16, FP8, MXFP4, NVFP4, Precision

_KEY = ("quantization_config",)
_INT8 = Precision("int8", 8, "fp8")  # tensor cores multiply both at one rate
_MXFP8 = Precision("mxfp8", 8.25, "fp8")
_INTEGER_METHODS = ("awq", "gptq", "auto-round", "auto_round", "moe_wna16", "marlin")
_EXPERTS = "experts"


class Scheme(Struct, kw_only=True):
    default: Precision = BF16
    targets: dict[str, Precision] = field(default_factory=dict)  # by a module's name or pattern
    ignored: list[str] = field(default_factory=list)
    kv_format: str = ""
    unread: list[str] = field(default_factory=list)


class _Tensor(Struct):
    num_bits: Size = 16
    type: str = "int"
    group_size: int | None = None
    symmetric: bool | None = True
    dtype: str = ""  # Quark's way of saying bits and type


class _Group(Struct):
    weights: _Tensor | None = None
    input_activations: _Tensor | None = None
    targets: list[str] | None = None


class _Quark(Struct):
    weight: _Tensor | None = None


class _Keys(Struct):
    """Those of every quantiser. Each writes a few of them."""

    quant_method: str | None = None
    quant_algo: str | None = None
    bits: Size | None = None
    w_bit: Size | None = None
    group_size: int | None = None
    q_group_size: int | None = None
    load_in_4bit: bool = False
    lm_head: bool = False
    config_groups: dict[str, _Group] | None = None
    quantized_layers: dict[str, "_Keys"] | None = None
    extra_config: dict[str, "_Keys"] | None = None
    dynamic: dict[str, "_Keys"] | bool | None = None
    global_quant_config: _Quark | None = None
    layer_quant_config: dict[str, _Quark] | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: _Tensor | str | None = None
    ignore: list[str] | None = None
    exclude: list[str] | None = None
    exclude_modules: list[str] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    llm_int8_skip_modules: list[str] | None = None


# Of the keys that are not read, most only tell how the quantiser was run. These may do more.
_MAY_PICK_MODULES = re.compile(
    r"module|layer|block_name|expert|sparsity|store_dtype|^moe_(?!quant)"
)


def read_scheme(written: dict[str, Any], has_experts: bool) -> Scheme:
    if isinstance(written.get("quantization"), dict):  # ModelOpt's side file
        written = written["quantization"]
    keys = convert(written, _Keys, _KEY)
    lists = [keys.ignore, keys.exclude, keys.exclude_modules, keys.ignored_layers]
    lists += [keys.modules_to_not_convert, keys.llm_int8_skip_modules]
    scheme = Scheme(
        ignored=[name for names in lists for name in names or ()],
        kv_format=_kv_format(keys),
        unread=[
            key
            for key, value in written.items()
            if value and key not in _Keys.__struct_fields__ and _MAY_PICK_MODULES.search(key)
        ],
    )
    method = (keys.quant_method or "").lower()
    if keys.quantized_layers:  # what is not listed stays as it was, which may be FP8
        scheme.default, scheme.ignored = FP8 if method == "fp8" else BF16, []
        scheme.targets = {name: _of_algorithm(own) for name, own in keys.quantized_layers.items()}
    elif keys.config_groups:
        _read_groups(keys.config_groups, scheme)
    elif keys.global_quant_config:
        scheme.default = _of_quark(keys.global_quant_config)
        scheme.targets = {n: _of_quark(own) for n, own in (keys.layer_quant_config or {}).items()}
    elif keys.quant_algo or (keys.kv_cache_quant_algo and not method):
        scheme.default = _of_algorithm(keys)
    elif method == "mxfp4" and has_experts:  # engines leave the rest alone, whatever is listed
        scheme.targets = {_EXPERTS: MXFP4}
    elif method == "w4afp8":
        scheme.default, scheme.targets = FP8, {_EXPERTS: _integer(4, 128, False, FP8)}
    elif method.startswith(_INTEGER_METHODS) or (not method and (keys.bits or keys.w_bit)):
        _read_integers(keys, scheme)
    elif method == "bitsandbytes":
        scheme.default = Precision("nf4", 4.5) if keys.load_in_4bit else Precision("int8", 8)
    else:
        scheme.default = _of_name(method)
    return scheme


def _kv_format(keys: _Keys) -> str:
    scheme = keys.kv_cache_quant_algo or keys.kv_cache_scheme or ""
    if isinstance(scheme, _Tensor):
        return f"{'fp' if scheme.type == 'float' else 'int'}{scheme.num_bits}"
    return "" if scheme.lower() == "none" else scheme.lower()


def _read_groups(groups: dict[str, _Group], scheme: Scheme) -> None:
    for group in groups.values():
        precision = _of_tensors(group.weights, group.input_activations)
        for target in group.targets or ["Linear"]:
            if target == "Linear":
                scheme.default = precision
            elif target.isalnum() and not target.islower():  # the name of some other class
                scheme.unread.append(f"the target {target}")
            else:
                scheme.targets[target] = precision


def _read_integers(keys: _Keys, scheme: Scheme) -> None:
    def precision(own: _Keys) -> Precision:
        group = own.group_size or keys.group_size or keys.q_group_size or 128
        return _integer(own.bits or keys.bits or keys.w_bit or 4, group, True)

    scheme.default = precision(keys)
    scheme.targets = {
        f"re:{name}" if ".*" in name else name: precision(own)
        for name, own in (keys.extra_config or {}).items()
    }
    for pattern, own in keys.dynamic.items() if isinstance(keys.dynamic, dict) else ():
        if pattern.startswith("-:"):
            scheme.ignored.append(f"re:{pattern[2:]}")
        else:
            scheme.targets[f"re:{pattern.removeprefix('+:')}"] = precision(own)
    if keys.lm_head:
        scheme.targets["lm_head"] = scheme.default


def _integer(bits: int, group: int, has_zeros: bool, activations: Precision = BF16) -> Precision:
    """A group has a 16-bit scale, and perhaps a zero point. -1 makes a whole row one group."""
    if not 0 < bits < 16:
        return BF16
    overhead = (16 + bits * has_zeros) / group if group > 0 else 0
    return Precision(f"int{bits}", bits + overhead, activations.matmul)


def _of_tensors(weights: _Tensor | None, inputs: _Tensor | None) -> Precision:
    if weights is None or weights.num_bits >= 16:
        return BF16
    group = weights.group_size or 0
    activations = FP8 if inputs and inputs.num_bits <= 8 else BF16
    if weights.type != "float":
        return _integer(weights.num_bits, group, weights.symmetric is False, activations)
    if weights.num_bits == 4:
        return MXFP4 if group == 32 else NVFP4
    if weights.num_bits == 8:
        return _MXFP8 if group == 32 else FP8
    raise _not_modelled(f"fp{weights.num_bits}")


def _of_quark(config: _Quark) -> Precision:
    if config.weight is None:
        return BF16
    dtype = config.weight.dtype
    if dtype.endswith("int4"):
        return _integer(4, config.weight.group_size or 0, dtype == "uint4")
    return MXFP4 if dtype == "fp4" else _of_name(dtype)


def _of_algorithm(keys: _Keys) -> Precision:
    name = (keys.quant_algo or "bf16").lower()
    if name.startswith(("w4a16_awq", "w4a8_awq", "int4", "w4a16_gptq")):
        return _integer(4, keys.group_size or 128, False, FP8 if "a8" in name else BF16)
    return replace(_of_name(name), matmul="bf16") if "a16" in name else _of_name(name)


def _of_name(name: str) -> Precision:
    """The first that the name holds, since W4A8_MXFP4_FP8 names its weights first."""
    known = {"mxfp4": MXFP4, "fp4": NVFP4, "mxfp8": _MXFP8, "fp8": FP8, "int8": _INT8}
    for part, precision in (known | {"w8a8": _INT8, "bf16": BF16}).items():
        if part in name:
            return precision
    raise _not_modelled(name)


def _not_modelled(name: str) -> BadKey:
    how = f"with {shown(name)}, which is not modelled" if name else "in a way that it does not name"
    return BadKey(_KEY, f"its weights are quantised {how}; set quantization to bf16, fp8 or fp4")
