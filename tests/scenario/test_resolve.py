import json
import re

import pytest

from pdsim.core.errors import InputError
from pdsim.scenario.deployment import Capacity
from pdsim.scenario.footprint import footprint_of
from pdsim.scenario.load import load_scenario
from pdsim.scenario.model_config import load_model
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.scenario.topology import Layout

WHOLE = Layout(1, 1, 1, 1)
MIXTRAL = {
    "architectures": ["MixtralForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 32768,
    "num_attention_heads": 32,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "rms_norm_eps": 1e-05,
    "vocab_size": 32000,
}


def deploy(*overrides):
    return resolve(load_scenario({}, overrides))


@pytest.mark.parametrize(
    ("name", "published_parameters", "kv_bytes_per_token"),
    [
        ("llama-3.1-8b", 8.03e9, 131_072),
        ("llama-3.1-70b", 70.55e9, 327_680),
        ("qwen3-8b", 8.19e9, 147_456),
        ("deepseek-v3", 671e9, 70_272),
    ],
)
def test_bundled_models_have_their_published_size(name, published_parameters, kv_bytes_per_token):
    footprint = footprint_of(load_model(Scenario(model=name, quantization="bf16")), WHOLE)
    assert footprint.weight_bytes / 2 == pytest.approx(published_parameters, rel=0.001)
    assert footprint.kv_bytes_per_token == kv_bytes_per_token


@pytest.mark.parametrize("config", [MIXTRAL, {"text_config": MIXTRAL}])
def test_a_hugging_face_folder_or_config(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2))
    model = load_model(Scenario(model=str(tmp_path)))
    assert model == load_model(Scenario(model=str(tmp_path / "config.json")))
    assert model.path == str(tmp_path)
    assert footprint_of(model, WHOLE).weight_bytes / 2 == pytest.approx(46.7e9, rel=0.001)


def test_a_bad_config_is_blamed_rather_than_the_scenario(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL | {"hidden_size": "x"}, indent=2))
    with pytest.raises(InputError, match=r"config\.json:5: hidden_size: expected a whole number"):
        deploy(f"model={tmp_path}")


def test_element_sizes():
    model = deploy("model=toy-mla", "dtype=fp32").model
    assert (model.kv_heads, model.kv_head_bytes, model.weight_element_bytes) == (1, 64, 4)
    assert deploy("kv_cache_dtype=fp8").model.kv_head_bytes == 256
    assert load_model(Scenario(model="deepseek-v3")).weight_element_bytes == 1


def test_the_pool_is_the_memory_that_the_weights_leave():
    tokens = (85.5e9 * 0.88 - 16.06e9) / 131_072
    assert deploy("page_size=64").capacities["decode"].pages == tokens // 64
    halved = (85.5e9 * 0.88 - 16.06e9 / 2) / (131_072 / 2)
    for override in ("prefill.tp_size=2", "prefill.pp_size=2"):
        assert deploy(override).capacities["prefill"].pages == pytest.approx(halved, rel=1e-4)


@pytest.mark.parametrize(
    ("side", "prefill", "decode"),
    [
        ("{}", (262144, 2048, 2048, 4096), (262144, 2048, 2048, 4096)),
        ("{max_total_tokens: 100}", (100, 50, 2048, 100), (100, 50, 2048, 4096)),
        ("{max_total_tokens: 1}", (1, 1, 2048, 2), (1, 1, 2048, 4096)),
        ("{max_total_tokens: 768000}", (768000, 3000, 3000, 6000), (768000, 3000, 3000, 6000)),
        ("{max_running_requests: 32}", (262144, 32, 32, 64), (262144, 32, 96, 64)),
        ("{max_running_requests: 33}", (262144, 33, 33, 66), (262144, 33, 33, 66)),
        (
            "{max_running_requests: 3, tp_size: 4, dp_size: 4, enable_dp_attention: true}",
            (262144, 1, 1, 2),
            (262144, 1, 3, 2),
        ),
    ],
)
def test_capacities(side, prefill, decode):
    capacities = deploy("model=toy", f"prefill={side}", f"decode={side}").capacities
    assert capacities == {"prefill": Capacity(*prefill), "decode": Capacity(*decode)}


TWELVE_HEADS = "model={base: toy, num_attention_heads: 12, num_key_value_heads: 6}"
ONE_REQUEST = "workload.script=[{}]"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["prefill.tp_size=3"], "3 does not divide the 32 attention heads"),
        ([TWELVE_HEADS, "decode.tp_size=4"], "KV heads of toy; use one of 1, 2, 3, 6, 12"),
        ([TWELVE_HEADS, "prefill.tp_size=2", "decode.tp_size=3"], "make one a multiple"),
        (["decode={tp_size: 4, dp_size: 3, enable_dp_attention: true}"], "must divide tp_size 4"),
        (["decode.pp_size=2"], "only prefill can be pipelined"),
        (["prefill={pp_size: 2, enable_dp_attention: true}"], "cannot be combined"),
        (["prefill.pp_size=33"], "more than the 32 layers"),
        (["page_size=48"], "not a positive multiple of page_size 48; use 8160"),
        (["prefill.chunked_prefill_size=0"], "not a positive multiple"),
        (["page_size=64", "decode.max_total_tokens=63"], "holds no page of 64"),
        (["model=llama-3.1-70b"], "do not fit: 141.1 GB a GPU"),
        (["decode.replicas=1e12"], "past the limit of 16,384"),
        (["model=toy", "decode.max_total_tokens=1e12"], "past the limit of 67,108,864"),
        (["model.hiden_size=8"], "did you mean hidden_size?"),
        (["model.num_key_value_heads=5"], "5 KV heads do not divide 32"),
        (["model.quantization_config={quant_method: aqlm}"], "'aqlm', which is not modelled"),
        (["faults=[{kind: crash, role: decode, replica: 1}]"], "no decode replica 1"),
        (["faults=[{kind: pause, role: prefill, rank: 1, for_ms: 1}]"], "no prefill rank 1"),
        (["prefill.tp_size=2", "faults=[{kind: fail_write, rank: 1, to_rank: 1}]"], "decode rank"),
        ([ONE_REQUEST, "faults=[{kind: abort, request: 1}]"], "faults.0.request: there is no"),
        (
            ["prefill.tp_size=2", "faults=[{kind: fail_lookup, when: {point: decode.x, rank: 1}}]"],
            "faults.0.when.rank: there is no decode rank 1",
        ),
        ([ONE_REQUEST, "workload.rate_per_s=3"], "does not go with script"),
        (["workload.script=[{input_ids: [128256]}]"], "outside the vocabulary"),
        (["workload={trace: t, input_tokens: 5}"], "does not go with trace"),
        (["workload={trace: t, start_s: 5, end_s: 5}"], "later than start_s"),
        (["workload.speedup=2"], "applies to a trace only"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        deploy(*overrides)
