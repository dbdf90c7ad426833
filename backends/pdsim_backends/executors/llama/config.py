"""What computing a model needs from its config.json, beyond its shape."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pdsim.core.errors import InputError
from pdsim.scenario.model import Model

_MODEL_TYPES = ("llama", "mistral", "qwen3")
_ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class LlamaConfig:
    """A model without safetensors gets random weights, for which only the shape matters."""

    norm_epsilon: float
    rope: dict[str, Any]
    has_qk_norm: bool
    checkpoint: tuple[Path, ...]

    @classmethod
    def of(cls, model: Model) -> "LlamaConfig":
        keys: dict[str, Any] = {}
        checkpoint: tuple[Path, ...] = ()
        if model.path and (path := Path(model.path, "config.json")).is_file():
            keys = json.loads(path.read_bytes())
            checkpoint = tuple(sorted(path.parent.glob("*.safetensors")))
            if not checkpoint and any(path.parent.glob("pytorch_model*.bin")):
                raise InputError(
                    f"{path.parent}: its weights are not safetensors, and random ones would give "
                    "nonsense; download the safetensors, or copy config.json to a folder of its own"
                )
        rope = {"rope_theta": keys.get("rope_theta", 10_000.0)}
        rope |= keys.get("rope_parameters") or keys.get("rope_scaling") or {}
        rope.setdefault("rope_type", rope.get("type", "default"))
        if checkpoint:
            _check_supported(model, keys, rope["rope_type"])
        return cls(
            norm_epsilon=keys.get("rms_norm_eps", 1e-6),
            rope=rope,
            has_qk_norm=keys.get("model_type", model.name).startswith("qwen3"),
            checkpoint=checkpoint,
        )

    def rope_frequencies(self, head_dim: int) -> torch.Tensor:
        """Radians a position, for each pair of a head's elements."""
        rope = self.rope
        frequencies: torch.Tensor = 1 / rope["rope_theta"] ** (
            torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        )
        if rope["rope_type"] == "linear":
            return frequencies / float(rope["factor"])
        if rope["rope_type"] == "llama3":
            # Waves longer than the trained context are slowed, short ones kept, the rest blended.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            return torch.lerp(frequencies / rope["factor"], frequencies, kept)
        return frequencies


def _check_supported(model: Model, keys: dict[str, Any], rope_type: str) -> None:
    """Weights run under the wrong arithmetic would give wrong tokens without a word."""
    window = keys.get("sliding_window") if keys.get("use_sliding_window", True) else None
    unsupported = {
        f"model_type {keys.get('model_type')!r}": keys.get("model_type") not in _MODEL_TYPES,
        f"rope_type {rope_type!r}": rope_type not in _ROPE_TYPES,
        f"hidden_act {keys.get('hidden_act')!r}": keys.get("hidden_act", "silu") != "silu",
        "biases": keys.get("attention_bias") or keys.get("mlp_bias"),
        "a sliding window shorter than the context": window and window < model.context_length,
        "quantized weights": keys.get("quantization_config"),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise InputError(
                f"{model.path}/config.json: the real executor cannot run {feature}; use a Llama, "
                "Mistral or Qwen3 checkpoint, or config.json alone for random weights of its shape"
            )
