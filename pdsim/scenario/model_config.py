"""Reads a scenario's model: from a bundled name, a checkpoint's JSON files, or keys of its own."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pdsim.core.problems import BadKey, closest, shown
from pdsim.scenario.bundled_models import BUNDLED_MODELS, TOY_MODELS
from pdsim.scenario.footprint import WHOLE, footprint_of
from pdsim.scenario.model import Model
from pdsim.scenario.model_summary import model_of
from pdsim.scenario.models.attention import KVFormat
from pdsim.scenario.models.checkpoint import Checkpoint, Files, find_files
from pdsim.scenario.models.families import FAMILIES, family_of_class
from pdsim.scenario.models.keys import KNOWN_KEYS, SPELLINGS, Config
from pdsim.scenario.models.layers import BF16, MXFP4, Precision
from pdsim.scenario.models.mlp import is_gated
from pdsim.scenario.models.quantization import (
    Stack,
    as_asked,
    as_published,
    parameters_by_precision,
    widened,
)
from pdsim.scenario.models.schemes import Scheme, read_scheme
from pdsim.scenario.models.stack import stack_of
from pdsim.scenario.models.unread import check_unread, is_harmless, named
from pdsim.scenario.schema import Scenario

_FP32 = Precision("fp32", 32)
_NAMES_A_FORMAT = re.compile(r"fp[48]|int[48]|awq|gptq|w[48]a", re.IGNORECASE)
_STORED_TOLERANCE = 0.05


class _Formats(Struct, frozen=True):
    quantization: str
    kv_cache_dtype: str
    element_bytes: int
    context_length: int | None


def load_model(scenario: Scenario) -> Model:
    """Cheap after the first time, since a search resolves a scenario for every execution."""
    keys = {"base": scenario.model} if isinstance(scenario.model, str) else dict(scenario.model)
    base = keys.pop("base", None)
    if not isinstance(base, str | None):
        raise BadKey(("model", "base"), f"expected a bundled name or a path, not {shown(base)}")
    element_bytes = 4 if scenario.dtype == "fp32" else 2
    return _load(
        base if base is None or base in BUNDLED_MODELS else find_files(base),
        json.dumps(keys, default=str) if keys else "{}",
        _Formats(
            scenario.quantization, scenario.kv_cache_dtype, element_bytes, scenario.context_length
        ),
    )


@lru_cache(maxsize=256)
def _load(base: Files | str | None, own_keys: str, formats: _Formats) -> Model:
    own = json.loads(own_keys)
    _check_spelling(own)
    checkpoint, name, keys = None, "custom", {}
    if isinstance(base, Files):
        checkpoint = Checkpoint(base)
        name, keys = base.name, checkpoint.keys
    elif base:
        name, keys = base, BUNDLED_MODELS[base]
    respelt = {other for names in SPELLINGS.values() if own.keys() & names for other in names}
    config = Config({key: value for key, value in keys.items() if key not in respelt} | own)
    with checkpoint.locating() if checkpoint else nullcontext(), _blaming(own, checkpoint):
        config.used |= checkpoint.outer_keys if checkpoint else set()
        model = _read(config, name, formats)
        check_unread(config, has_experts=model.experts is not None)
    if checkpoint and isinstance(base, Files):
        model = replace(model, path=str(base.config.parent))
        _note_on_checkpoint(config, checkpoint, model, not own and formats.quantization == "auto")
    notes = tuple(f"model: {note}" for note in config.notes)
    if base in TOY_MODELS:  # its KV is real numbers, in every layer
        model = replace(model, is_toy=True, mean_kv_head_bytes=0)
    return replace(model, notes=notes)


def _check_spelling(own: dict[str, Any]) -> None:
    for key in own:
        if key not in KNOWN_KEYS and not is_harmless(key):
            match = closest(key, ("base", *KNOWN_KEYS))
            fix = f"did you mean {match}?" if match else "use `base`, or a key of a config.json"
            raise BadKey(("model", key), f"unknown key; {fix}")


@contextmanager
def _blaming(own: dict[str, Any], checkpoint: Checkpoint | None) -> Iterator[None]:
    """A key is the scenario's fault unless it came from a file."""
    try:
        yield
    except BadKey as error:
        if checkpoint and not (error.key and error.key[0] in own):
            raise
        raise BadKey(("model", *error.key), error.problem) from None


def _read(config: Config, name: str, formats: _Formats) -> Model:
    _adopt_family(config)
    scheme = _scheme_of(config, formats)
    kv = _kv_format(config, scheme, formats)
    stack, head = _quantised(config, stack_of(config, kv), scheme, formats.quantization)
    if formats.element_bytes == 4:
        stack, head = widened(stack, _FP32), _FP32 if head == BF16 else head
    if drafts := config.size("num_nextn_predict_layers"):
        config.note(f"its draft layers ({drafts}) are not counted; `speculative` adds one")
    model = model_of(config, name, stack, kv.element_bytes)
    return replace(
        model,
        context_length=formats.context_length or model.context_length,
        activation_element_bytes=formats.element_bytes,
        head_precision=head,
    )


def _adopt_family(config: Config) -> None:
    if config.flag("is_encoder_decoder"):
        raise config.refusal("is_encoder_decoder", "only decoder-only models are modelled")
    family = (config.get("model_type", str) or "").removesuffix("_text")
    if not family and (classes := config.get("architectures", list[str])):
        family = family_of_class(classes[0])
    config.implied = FAMILIES.get(family, {})
    if family and family not in FAMILIES:
        mlp = "gated MLPs of three matrices" if is_gated(config) else "MLPs of two matrices"
        config.note(
            f"model_type {shown(family)} is not one that pdsim was checked on, so it is read "
            f"from its keys alone, with {mlp}; compare `parameters` with the model's card"
        )


def _scheme_of(config: Config, formats: _Formats) -> Scheme:
    written = config.get("quantization_config", dict[str, Any])
    try:
        scheme = read_scheme(written, config.size("n_routed_experts") > 1) if written else Scheme()
    except BadKey:
        if formats.quantization == "auto":
            raise
        scheme = Scheme()
    experts = config.get("expert_dtype", str)
    if experts == "fp4":
        scheme.targets.setdefault("experts", MXFP4)
    elif experts and experts != scheme.default.name:
        scheme.unread.append("expert_dtype")
    return scheme


def _kv_format(config: Config, scheme: Scheme, formats: _Formats) -> KVFormat:
    if formats.kv_cache_dtype != "auto":
        return KVFormat(1 if formats.kv_cache_dtype == "fp8" else 2, is_auto=False)
    if scheme.kv_format == "fp8":
        config.note("its KV is FP8, as the checkpoint asks; kv_cache_dtype: bf16 overrides that")
        return KVFormat(1, is_auto=True)
    if scheme.kv_format:
        config.note(
            f"the checkpoint asks for KV in {shown(scheme.kv_format)}, which is not modelled"
        )
    return KVFormat(formats.element_bytes, is_auto=True)


def _quantised(
    config: Config, stack: Stack, scheme: Scheme, quantization: str
) -> tuple[Stack, Precision]:
    stack, head, unplaced = as_published(stack, scheme)
    mostly = max(totals := parameters_by_precision(stack), key=totals.__getitem__, default=BF16)
    is_as_asked = mostly.name.endswith(quantization) and (quantization != "bf16" or len(totals) < 2)
    if quantization != "auto" and not is_as_asked:
        return as_asked(stack, quantization), BF16
    if mostly == BF16 and (scheme.default != BF16 or scheme.targets):
        config.note("it is quantised, but its patterns for modules leave most weights in 16 bits")
    if left_out := scheme.unread + unplaced:
        config.note(f"precisions leave out what was not understood: {named(left_out)}")
    return stack, head


def _note_on_checkpoint(
    config: Config, checkpoint: Checkpoint, model: Model, is_as_stored: bool
) -> None:
    if checkpoint.has_towers:
        config.note("only its language model is counted, not its vision or audio encoder")
    if not is_as_stored:
        return
    if checkpoint.has_two_schemes:
        config.note("its side file and its quantization_config disagree, and the latter is used")
    if model.weight_element_bytes >= 2 and (said := _NAMES_A_FORMAT.search(model.name)):
        config.note(
            f"its name says {said[0]}, but no file says that it is quantised; put its "
            "hf_quant_config.json beside its config.json, or set quantization"
        )
    stored, read = checkpoint.stored_bytes(), footprint_of(model, WHOLE).weight_bytes
    if stored and abs(read - stored) > _STORED_TOLERANCE * stored:
        config.note(
            f"its weights take {stored / 1e9:,.1f} GB on disk, by model.safetensors.index.json, "
            f"but pdsim counts {read / 1e9:,.1f} GB"
        )
