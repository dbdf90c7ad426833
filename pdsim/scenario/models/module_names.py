"""Matches a checkpoint's names and patterns for modules with pdsim's names for matrices."""

import re
from collections import defaultdict
from typing import Generic, TypeVar

from pdsim.core.problems import BadKey, shown

T = TypeVar("T")

_DOT = r"\\?\."
_ROOT = re.compile(
    rf"(thinker{_DOT})?((model{_DOT})?language_model{_DOT}(model{_DOT})?|(backbone|transformer){_DOT})"
)
_IN_ONE_LAYER = re.compile(r"(?:model\.|\*\.?)?(?:layers|h)\.(\d{1,9})(?:\.(.*))?")
_OTHER_MODEL = re.compile(r"vision|visual|audio|projector|(^|\.)mtp")
_OTHER_EXPERT = re.compile(r"experts\.[1-9]")  # all are taken to be like the first
_SYNONYMS = {
    "block_sparse_moe feed_forward ffn": "mlp",
    "moe": r"(?:mlp|moe)(?:\.experts\.0)?",
    "attn attention": "(?:self|linear)_attn",
    "mixer": "(?:self_attn|mamba|mlp)",
    "shared_expert share_expert shared_mlp": "shared_experts",
    "w1": "gate_proj",
    "w2 w2_weight": "down_proj",
    "w3": "up_proj",
    "gate_up_proj w13_weight": "(?:gate|up)_proj",
    "qkv_proj": "[qkv]_proj",
    "in_proj_qkvz": "in_proj_(?:qkv|z)",
    "in_proj_ba": "in_proj_[ab]",
    "fused_qkv_a_proj_with_mqa": "(?:q_a_proj|kv_a_proj_with_mqa)",
    "routed_expert_down_proj": "fc1_latent_proj",
    "routed_expert_up_proj": "fc2_latent_proj",
    "wq_a": "q_a_proj",
    "wq_b": "(?:q_b_proj|wq_b)",
    "fused_wqa_wkv": "(?:q_a|kv)_proj",
    "wkv": "kv_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
}
_SYNONYM_OF = {name: ours for names, ours in _SYNONYMS.items() for name in names.split()}
_WORD = re.compile(r"(?<![\w\\])\w+")
# In some families, experts and shared experts lie directly in the layer.
_BEFORE_EXPERTS = r"(\w+\.(?=(shared_)?experts))?"
_LARGE = re.compile(r"(_proj|experts|attn|mlp|mixer)(\.weight|\*)?$")
_SMALL = re.compile(r"indexer|_gate|\b[fg]_[ab]_proj|eh_proj")


class ModuleTable(Generic[T]):
    """A value for each module that is named: in full, by some of its parts, or by a pattern."""

    def __init__(self, entries: dict[str, T]) -> None:
        self._anywhere: list[tuple[re.Pattern[str], T]] = []
        self._by_layer: dict[int, list[tuple[re.Pattern[str], T, str]]] = defaultdict(list)
        self._unmatched: dict[str, int] = {}
        for written, value in entries.items():
            name = _ROOT.sub("model.", written)
            if name.startswith("re:"):
                self._anywhere.append((_compiled(name[3:], written), value))
            elif _OTHER_MODEL.search(name) or _OTHER_EXPERT.search(name):
                continue
            elif inside := _IN_ONE_LAYER.fullmatch(name):
                layer, rest = int(inside[1]), inside[2] or "*"
                pattern = _compiled(_BEFORE_EXPERTS + _whole_parts(rest), written)
                self._by_layer[layer].append((pattern, value, written))
                if _LARGE.search(rest) and not _SMALL.search(rest):
                    self._unmatched[written] = layer
            else:
                self._anywhere.append((_compiled(rf"(.*\.)?{_whole_parts(name)}", written), value))

    def get(self, name: str, layer: int | None = None) -> T | None:
        if layer is not None:
            matches = [entry for entry in self._by_layer.get(layer, ()) if entry[0].match(name)]
            for _, _, written in matches:
                self._unmatched.pop(written, None)
            if matches:
                return matches[0][1]
            name = f"model.layers.{layer}.{name}"
        return next((value for pattern, value in self._anywhere if pattern.match(name)), None)

    def unmatched(self, layers: int) -> list[str]:
        """What looks like a large matrix of one of these layers, and was never asked for."""
        return [written for written, layer in self._unmatched.items() if layer < layers]


def _whole_parts(name: str) -> str:
    """`gate` is not `gate_proj`, and a module stands for all that is in it."""
    name = name.strip(".").removesuffix(".weight")
    pattern = ".*".join(map(re.escape, re.split(r"\*+", name)))
    return re.sub(r"\bexperts\\\.(?=[a-z])", r"experts\\.0\\.", pattern) + r"(\.|$)"


def _compiled(pattern: str, written: str) -> re.Pattern[str]:
    try:
        return re.compile(_WORD.sub(lambda word: _SYNONYM_OF.get(word[0], word[0]), pattern))
    except (re.error, OverflowError) as error:
        problem = f"{shown(written)} is not a regular expression: {error}"
        raise BadKey(("quantization_config",), problem) from None
