"""The part of a hardware profile that says what it was measured on, and how well it fits."""

import json
import zlib
from typing import Any, Literal

from msgspec import field
from msgspec.json import encode

from pdsim.core.keys import Count, Keys, NonNegative, Size
from pdsim.core.problems import BadKey
from pdsim.scenario.model import Model


class Reach(Keys):
    """The largest batches that were measured. A context counts its new tokens."""

    prefill_tokens: Count = 0
    prefill_context: Count = 0
    decode_batch_size: Count = 0
    decode_context: Count = 0  # of the whole batch


class Residual(Keys):
    """How far a fit lies from the points that it was fitted to."""

    points: Count
    median_percent: NonNegative
    worst_percent: NonNegative


class Calibration(Keys, kw_only=True):
    source: str
    backend: Literal["cpu", "gpu"] | None = None  # None: another engine
    date: str = ""
    software: str = ""
    device: str
    model: str
    model_shape: str
    tp_size: Size
    reach: Reach
    residuals: dict[str, Residual] = field(default_factory=dict)
    undetermined: tuple[str, ...] = ()  # terms that the timings left at the base profile's values
    warnings: tuple[str, ...] = ()


def shape_of(model: Model) -> str:
    """All that decides a model's speed, so that a renamed copy of it is still the same model."""
    shape = (
        f"{model.layers} layers of {model.hidden_size}, MLP {model.intermediate_size}, "
        f"{model.attention_heads}/{model.kv_heads} heads of {model.head_dim}, "
        f"vocabulary {model.vocab_size}, {model.weight_element_bytes}-byte weights, "
        f"{model.kv_element_bytes}-byte KV"
    )
    if model.is_mla:
        shape += f", latent {model.mla_latent_size}"
    if experts := model.experts:
        shape += f", {experts.per_token} of {experts.routed} experts of {experts.intermediate_size}"
    if _is_unusual(model):
        shape += f", layers {zlib.crc32(encode(model.stack)):08x}"
    return shape


def _is_unusual(model: Model) -> bool:
    """Whether its layers have more to them than the sizes above say."""
    return model.weight_element_bytes < 1 or any(
        not layer.attention or layer.attention.window or layer.attention.top_k
        for layer in set(model.stack)
    )


def check_model(calibration: Calibration, profile: str, model: Model) -> None:
    if calibration.model_shape != shape_of(model):
        raise BadKey(
            ("hardware",),
            f"{profile} was calibrated for {calibration.model} ({calibration.model_shape}), not "
            f"for {model.name} ({shape_of(model)}); run `pdsim calibrate` for this model, or use "
            "a datasheet profile such as h100-sxm",
        )


def checksum_of(profile: dict[str, Any]) -> str:
    """Of a file's other keys as they were read, so comments and layout do not matter."""
    content = {key: value for key, value in profile.items() if key != "checksum"}
    return f"crc32:{zlib.crc32(json.dumps(content, sort_keys=True).encode()):08x}"


def check_intact(profile: dict[str, Any]) -> None:
    """Most keys have defaults, so a file that was cut short would otherwise load."""
    if "checksum" in profile and profile["checksum"] != checksum_of(profile):
        raise BadKey(
            ("checksum",),
            "the profile was cut short or changed after it was written; run `pdsim calibrate` "
            "again, or if you edited it on purpose, remove this line",
        )
