"""Compares pdsim's count of parameters with that of transformers, for each of its causal models.

    python benchmarks/model_sizes.py

Each model is built from its default config on the meta device, so no weights are made or fetched.
It exits with 1 if a model is misread with no note.
"""

import os
import re
import sys
import tempfile
import warnings
from collections import defaultdict

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import pdsim

TOLERANCE = 0.01
# Encoders, the decoders of translation, speech and image models, and others that no engine serves.
NOT_SERVED = re.compile(
    "bert|bart|pegasus|marian|blender|xlm|xlnet|roformer|reformer|prophet|whisper|trocr|music|"
    "electra|ernie$|data2vec|big_bird|mvp|xmod|git$|ctrl|cpmant|openai-gpt|roc_|camem|emu3|fuyu|"
    "moshi|got_ocr|mllama|blt"
)
NOT_THE_LANGUAGE_MODEL = re.compile("vision|visual|audio|multi_modal|mtp")
WARNS = re.compile("did not use|not one that|taken to")


def outcome_of(model_type: str) -> str:
    try:
        config = transformers.AutoConfig.for_model(model_type)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
    except Exception:
        return "not built by transformers"
    named = model.named_parameters()
    truth = sum(each.numel() for name, each in named if not NOT_THE_LANGUAGE_MODEL.search(name))
    with tempfile.TemporaryDirectory() as folder:
        config.to_json_file(f"{folder}/config.json")
        try:
            description = pdsim.describe({"model": folder})
        except pdsim.InputError:
            return "refused"
    if abs(description.parameters / truth - 1) <= TOLERANCE:
        return "right"
    return "off, with a note" if any(map(WARNS.search, description.notes)) else "off in silence"


def main() -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    outcomes = defaultdict(list)
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if not NOT_SERVED.search(model_type):
            outcomes[outcome_of(model_type)].append(model_type)
    print(f"transformers {transformers.__version__}")
    for outcome, names in outcomes.items():
        print(f"{outcome}: {len(names)}", *(names if outcome != "right" else ()))
    return int("off in silence" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
