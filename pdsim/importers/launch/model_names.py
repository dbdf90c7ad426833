"""Finds the model that a command names, without downloading anything."""

import os
import re
from pathlib import Path

from pdsim.core.errors import InputError
from pdsim.importers.launch.unknown import is_known
from pdsim.scenario.bundled_models import BUNDLED_MODELS
from pdsim.scenario.model_config import load_model
from pdsim.scenario.models.hub import cached_folder, is_hub_name
from pdsim.scenario.schema import Scenario

_VARIANT = re.compile(
    r"^meta-|-(instruct|base|chat|it|thinking|bf16|fp8|nvfp4|fp4|dynamic|block|v2|\d{4})(?=-|$)"
)
_SAME_SHAPE = {
    **dict.fromkeys(("deepseek-r1", "deepseek-v3.1", "deepseek-v3.1-terminus"), "deepseek-v3"),
    "llama-3.3-70b": "llama-3.1-70b",
    "qwen3-235b-a22b": "qwen3-235b",
}


def find_model(name: str) -> dict[str, str]:
    """The keys for a local folder, a bundled model of the same shape, or Hugging Face's cache."""
    local = Path(os.path.expanduser(name))
    if is_known(name) and (os.path.isfile(local) or os.path.isfile(local / "config.json")):
        return {"model": str(local.absolute())}
    cached = re.search(r"models--([^/]+)--([^/]+)", name)
    name = f"{cached[1]}/{cached[2]}" if cached else name
    last = Path(name).name.lower().rpartition("--")[2]
    plain = last if last in BUNDLED_MODELS else _VARIANT.sub("", last)
    if (plain := _SAME_SHAPE.get(plain, plain)) in BUNDLED_MODELS:
        width = re.search(r"fp[48]", last)
        return {"model": plain} | ({"quantization": width[0]} if width else {})
    folder = cached_folder(name) if is_hub_name(name) else None
    return {"model": str(folder)} if folder else {}


def has_experts(model: str) -> bool:
    try:
        return load_model(Scenario(model=model)).experts is not None
    except InputError:
        return False  # the scenario's check will say why
