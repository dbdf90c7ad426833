"""Reads a model's shape from the keys of a Hugging Face config.json."""

from functools import lru_cache
from os.path import isdir, isfile
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from pdsim.core.problems import BadKey, shown, suggestion
from pdsim.scenario.bundled_models import BUNDLED_MODELS, TOY_MODELS
from pdsim.scenario.convert import convert
from pdsim.scenario.document import read_document
from pdsim.scenario.model import Experts, Model
from pdsim.scenario.schema import Scenario

Dimension = Annotated[int, Meta(ge=1, le=2**30)]
Optional = Annotated[int, Meta(ge=0, le=2**30)] | None


class Config(Struct, kw_only=True):
    """The keys that matter here. A config.json has many more."""

    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)]
    hidden_size: Dimension
    num_attention_heads: Annotated[int, Meta(ge=1, le=4096)]
    vocab_size: Dimension
    intermediate_size: Optional = None
    num_key_value_heads: Optional = None
    head_dim: Optional = None
    max_position_embeddings: Dimension = 2048
    rope_scaling: dict[str, Any] | None = None
    tie_word_embeddings: bool = False
    quantization_config: dict[str, Any] | None = None
    q_lora_rank: Optional = None
    kv_lora_rank: Optional = None
    qk_rope_head_dim: Optional = None
    qk_nope_head_dim: Optional = None
    v_head_dim: Optional = None
    n_routed_experts: Optional = None  # DeepSeek's name
    num_experts: Optional = None  # Qwen's
    num_local_experts: Optional = None  # Mixtral's
    num_experts_per_tok: Optional = None
    moe_intermediate_size: Optional = None
    n_shared_experts: Optional = None
    shared_expert_intermediate_size: Optional = None
    first_k_dense_replace: Optional = None


def load_model(scenario: Scenario) -> Model:
    named = scenario.model
    if isinstance(named, str) and named in BUNDLED_MODELS:
        model, published = _bundled(named)
    else:
        model, published = _custom({"base": named} if isinstance(named, str) else named)
    element_bytes = 4 if scenario.dtype == "fp32" else 2
    quantization = published if scenario.quantization == "auto" else scenario.quantization
    if quantization not in ("bf16", "fp8"):
        raise BadKey(
            ("model",),
            f"its weights are quantised with {shown(quantization)}, which is not modelled; "
            "set quantization to bf16 or fp8",
        )
    return replace(
        model,
        context_length=scenario.context_length or model.context_length,
        activation_element_bytes=element_bytes,
        weight_element_bytes=1 if quantization == "fp8" else element_bytes,
        kv_element_bytes={"auto": element_bytes, "bf16": 2, "fp8": 1}[scenario.kv_cache_dtype],
    )


@lru_cache
def _bundled(name: str) -> tuple[Model, str]:
    return _custom({"base": name})


def _custom(keys: dict[str, Any]) -> tuple[Model, str]:
    """The model, and the quantisation that it was published in."""
    keys = dict(keys)
    base = keys.pop("base", None)
    for key in keys:
        if key not in Config.__struct_fields__:
            choices = ("base", *Config.__struct_fields__)
            raise BadKey(("model", key), f"unknown key; {suggestion(key, choices)}")
    name, folder, base_keys = "custom", None, {}
    if not isinstance(base, str | None):
        raise BadKey(("model", "base"), f"expected a bundled name or a path, not {shown(base)}")
    if base in BUNDLED_MODELS:
        name, base_keys = base, BUNDLED_MODELS[base]
    elif base is not None:
        file = _config_file(base)
        name, folder, base_keys = file.parent.name, str(file.parent), _read_config(file)
    config = convert(base_keys | keys, Config, ("model",))
    model = _model_of(config, name, folder)
    return replace(model, is_toy=base in TOY_MODELS), _quantization_of(config)


def _config_file(name: str) -> Path:
    file = Path(name, "config.json") if isdir(name) else Path(name)
    if isfile(file):
        return file.absolute()
    if isdir(name):
        raise BadKey(("model",), f"the folder {name} has no config.json")
    raise BadKey(
        ("model",),
        f"{name!r} is no bundled model, config.json or model folder; "
        + suggestion(file.name, BUNDLED_MODELS),
    )


def _read_config(file: Path) -> dict[str, Any]:
    document = read_document(file)
    # A vision-language model keeps its language model one level down.
    inner = document.data.get("text_config")
    keys: dict[str, Any] = document.data | inner if isinstance(inner, dict) else document.data
    with document.locating():
        convert(keys, Config)
    return keys


def _model_of(config: Config, name: str, folder: str | None) -> Model:
    heads, experts = config.num_attention_heads, _experts_of(config)
    model = Model(
        name=name,
        path=folder,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size or 4 * config.hidden_size,
        attention_heads=heads,
        kv_heads=config.num_key_value_heads or heads,
        head_dim=config.head_dim or max(1, config.hidden_size // heads),
        vocab_size=config.vocab_size,
        context_length=_context_length_of(config),
        experts=experts,
        tied_embeddings=config.tie_word_embeddings,
    )
    if config.kv_lora_rank:
        rope_dim, plain_dim = config.qk_rope_head_dim or 0, config.qk_nope_head_dim
        return replace(
            model,
            kv_heads=1,
            head_dim=(plain_dim or model.head_dim) + rope_dim,
            mla_latent_size=config.kv_lora_rank + rope_dim,
            mla_query_rank=config.q_lora_rank or 0,
            mla_rope_dim=rope_dim,
            mla_value_dim=config.v_head_dim or model.head_dim,
        )
    if heads % model.kv_heads:
        raise BadKey(
            ("model", "num_key_value_heads"),
            f"{model.kv_heads} KV heads do not divide {heads} attention heads",
        )
    return model


def _experts_of(config: Config) -> Experts | None:
    routed = config.n_routed_experts or config.num_experts or config.num_local_experts
    if not routed:
        return None
    if not config.num_experts_per_tok or config.num_experts_per_tok > routed:
        raise BadKey(
            ("model", "num_experts_per_tok"), f"a model with {routed} experts needs 1 to {routed}"
        )
    size = config.moe_intermediate_size or config.intermediate_size or 4 * config.hidden_size
    return Experts(
        layers=max(0, config.num_hidden_layers - (config.first_k_dense_replace or 0)),
        routed=routed,
        per_token=config.num_experts_per_tok,
        intermediate_size=size,
        shared_intermediate_size=config.shared_expert_intermediate_size
        or size * (config.n_shared_experts or 0),
    )


def _context_length_of(config: Config) -> int:
    """A scaling that names the original length has already been applied to the stated one."""
    scaling = config.rope_scaling or {}
    factor = scaling.get("factor")
    if "original_max_position_embeddings" in scaling or not isinstance(factor, int | float):
        return config.max_position_embeddings
    return int(config.max_position_embeddings * (factor if 1 < factor <= 1024 else 1))


def _quantization_of(config: Config) -> str:
    method = str((config.quantization_config or {}).get("quant_method", "bf16"))
    return "fp8" if "fp8" in method else method
