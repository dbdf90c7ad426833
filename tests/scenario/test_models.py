"""Models as their config.json and side files describe them."""

import json
from pathlib import Path

import pytest

import pdsim
from pdsim.core.errors import InputError
from pdsim.scenario.model_config import load_model
from pdsim.scenario.schema import Scenario

CASES = Path(__file__).parents[1] / "cases" / "models"
SHARED = Path(__file__).parents[3] / "shared" / "models"
SMALL = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
    "max_position_embeddings": 8192,
}
LAYER_KV_BYTES = 2 * 2 * 64 * 2
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def describe(model, **keys):
    return pdsim.describe({"model": str(model) if isinstance(model, Path) else model} | keys)


@pytest.fixture
def folder(tmp_path):
    def write(config, **side_files):
        for name, keys in ({"config": config} | side_files).items():
            (tmp_path / f"{name}.json").write_text(json.dumps(keys, indent=1))
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("interleaved-experts", {"parameters": 400.7e9}),
        ("one-mixer-per-layer", {"parameters": 31.6e9, "kv_bytes_per_token": 6144}),
        ("per-layer-blocks", {"kv_bytes_per_token": 8192}),
        ("fp8-in-side-file", {"weights_gb": 72.7}),
        ("fp8-without-quant-method", {"weights_gb": 34.3}),
        ("linear-attention-layers", {"kv_bytes_per_token": 30720}),
        (
            "sparse-attention-indexer",
            {"kv_bytes_per_token": 78324, "attended_tokens_at_most": 2048},
        ),
        ("experts-per-token-spelling", {"experts_per_token": 8}),
        ("four-bit-experts", {"weights_gb": 65.2, "fits": True}),
        ("unknown-expert-keys", {"parameters": 21.8e9}),
    ],
)
def test_models_that_were_misread(case, expected):
    description = describe(CASES / case, kv_cache_dtype="bf16")
    for name, value in expected.items():
        wanted = pytest.approx(value, rel=0.002) if isinstance(value, float) else value
        assert getattr(description, name) == wanted


def test_compressed_kv_and_four_bit_experts():
    description = describe(CASES / "compressed-kv-fp4-experts", kv_cache_dtype="bf16")
    assert 140 < description.weights_gb <= 170
    assert description.kv_bytes_per_token == 21 * 1024 // 4 + 20 * 1024 // 128


# Billions of parameters by the makers, and the bytes of SGLang's KV cell for one token.
PUBLISHED = {
    "google--gemma-4-26B-A4B": (25.2, 5 * 2 * 2 * 512 * 2),
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (31.6, 6 * 2 * 2 * 128 * 2),
    "Qwen--Qwen3-32B": (32.8, 64 * 8 * 2 * 128 * 2),
    "Qwen--Qwen3-32B-FP8-Static-PerTensor": (32.8, 64 * 8 * 2 * 128),
    "mistralai--Mixtral-8x7B-v0.1": (46.7, 32 * 8 * 2 * 128 * 2),
    "nvidia--Llama-3_3-Nemotron-Super-49B-v1": (49.9, 49 * 8 * 2 * 128 * 2),
    "nvidia--Llama-3.1-70B-Instruct-FP8": (70.6, 80 * 8 * 2 * 128),
    "openai--gpt-oss-120b": (117, 18 * 8 * 2 * 64 * 2),
    "MiniMaxAI--MiniMax-M2.5": (229, 62 * 8 * 2 * 128 * 2),
    "Qwen--Qwen3-235B-A22B": (235, 94 * 4 * 2 * 128 * 2),
    "deepseek-ai--DeepSeek-V4-Flash": (284, 21 * (584 + 132) / 4 + 20 * 584 / 128),
    "XiaomiMiMo--MiMo-V2-Flash": (309, 9 * 4 * (192 + 128) * 2),
    "Qwen--Qwen3.5-397B-A17B": (397, 15 * 2 * 2 * 256 * 2),
    "meta-llama--Llama-4-Maverick-17B-128E-Instruct": (401, 12 * 8 * 2 * 128 * 2),
    "MiniMaxAI--MiniMax-M3": (428, 60 * 4 * 2 * 128 * 2 + 57 * 128 * 2),
    "nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16": (550, 12 * 2 * 2 * 128 * 2),
    "nvidia--DeepSeek-V3.1-NVFP4": (671, 61 * 576),
    "deepseek-ai--DeepSeek-V3.2": (671, 61 * (576 * 2 + 132)),
    "zai-org--GLM-5-FP8": (744, 78 * (576 * 2 + 132)),
    "moonshotai--Kimi-K2-Instruct": (1026, 61 * 576 * 2),
    "moonshotai--Kimi-K2.5": (1026, 61 * 576 * 2),
    "moonshotai--Kimi-K3": (2800, 24 * 576 * 2),
}


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public configs are not beside the checkout")
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_have_their_size_and_run(name):
    billions, kv_bytes = PUBLISHED[name]
    side = {"tp_size": 64, "dp_size": 16, "enable_dp_attention": True}
    scenario = {"model": str(SHARED / name), "colocated": True, "decode": side}
    description = pdsim.describe(scenario)
    assert description.parameters == pytest.approx(billions * 1e9, rel=0.01)
    assert description.kv_bytes_per_token == pytest.approx(kv_bytes, abs=1)
    result = pdsim.run(scenario | {"workload": {"requests": 1, "output_tokens": 2}}).result
    assert (result.verdict, result.completed) == ("ok", 1)
    assert set(description.notes) <= set(result.notes)


@pytest.mark.parametrize(
    ("keys", "millions"),
    [
        (
            {"model_type": "starcoder2", "num_hidden_layers": 30, "hidden_size": 3072}
            | {"intermediate_size": 12288, "num_attention_heads": 24, "num_key_value_heads": 2}
            | {"vocab_size": 49152},
            3030,
        ),
        (
            {"model_type": "falcon", "num_hidden_layers": 32, "hidden_size": 4544}
            | {"num_attention_heads": 71, "num_kv_heads": 71, "vocab_size": 65024},
            6922,
        ),
        (
            {"model_type": "jamba", "num_hidden_layers": 32, "hidden_size": 4096}
            | {"intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
            | {"num_experts": 16, "num_experts_per_tok": 2, "mamba_d_state": 16}
            | {"vocab_size": 65536},
            51570,
        ),
        (
            {
                "text_config": {"model_type": "gemma3_text", "num_hidden_layers": 34}
                | {"hidden_size": 2560, "intermediate_size": 10240, "sliding_window": 1024}
            },
            3880,
        ),
        ({"text_config": {"model_type": "llama"}}, 6738),
        ({"architectures": ["LlamaForCausalLM"]}, 6738),
    ],
)
def test_what_a_family_leaves_unsaid(folder, keys, millions):
    assert describe(folder(keys)).parameters == pytest.approx(millions * 1e6, rel=0.002)


@pytest.mark.parametrize(
    ("keys", "context"),
    [
        ({"rope_scaling": {"factor": 4}}, 32768),
        ({"rope_parameters": {"factor": 4, "rope_type": "yarn"}}, 32768),
        ({"rope_parameters": {"factor": 4, "original_max_position_embeddings": 2048}}, 8192),
    ],
)
def test_context_scaling(keys, context):
    assert describe(SMALL | keys).context_length == context


@pytest.mark.parametrize(
    ("keys", "full_layers", "window_layers"),
    [
        ({"sliding_window": 64, "sliding_window_pattern": 4}, 1, 3),
        ({"sliding_window": 64, "sliding_window_pattern": "LG"}, 2, 2),
        ({"sliding_window": 64, "hybrid_layer_pattern": [0, 1, 0, 0]}, 3, 1),
        ({"sliding_window": 64, "max_window_layers": 3}, 3, 1),
        ({"sliding_window": 64, "max_window_layers": 3, "use_sliding_window": False}, 4, 0),
        ({"sliding_window": 8192, "sliding_window_pattern": 2}, 4, 0),
        ({"sliding_window": 64}, 4, 0),
        ({"attention_chunk_size": 64, "no_rope_layers": [1, 1, 1, 0]}, 1, 3),
        ({"num_kv_shared_layers": 1}, 3, 0),
        ({"sliding_window": [None, 64, 64, 64]}, 1, 3),
        ({"block_configs": [{"sliding_window": 64}, {}, {}, {}]}, 3, 1),
    ],
)
def test_windows(keys, full_layers, window_layers):
    description = describe(SMALL | keys)
    assert description.kv_bytes_per_token == full_layers * LAYER_KV_BYTES
    assert description.window_bytes_per_token == window_layers * LAYER_KV_BYTES
    model = load_model(Scenario(model=SMALL | keys))
    assert model.layers * model.kv_heads * model.kv_head_bytes == full_layers * LAYER_KV_BYTES


def test_a_key_that_nothing_reads_is_named_in_every_result(folder):
    keys = {"model_type": "llama", "architectures": ["Llama"], "bos_token_id": 1, "unset": None}
    scenario = {"model": str(folder(SMALL | keys | {"n_loops": 3}))}
    (note,) = pdsim.describe(scenario).notes
    assert note.endswith("did not use: n_loops")
    assert note in pdsim.run(scenario | {"workload": {"requests": 1}}).result.notes


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ({"model_type": "novel"}, "'novel' is not one that pdsim was checked on"),
        ({"moe_intermediate_size": 64}, "did not use: moe_intermediate_size"),
        ({"attn_config": {"novel": 2}}, "did not use: attn_config.novel"),
        ({"full_attention_interval": 2}, "no key gives the shape of its linear-attention"),
        ({"intermediate_size": None}, "taken to be 4 times hidden_size"),
        ({"block_configs": [{"attention": {"novel": 1}, "ffn": {}}] * 4}, "block_configs.novel"),
        ({"quantization_config": {"bits": 4, "modules_in_block": ["x"]}}, "d: modules_in_block"),
        ({"quantization_config": {"bits": 4, "ignore": ["mlp"]}}, "most weights in 16 bits"),
        ({"vision_config": {"depth": 2}}, "not its vision or audio encoder"),
        ({"num_nextn_predict_layers": 1}, "draft layers"),
        ({"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "KV in 'nvfp4'"),
    ],
)
def test_what_is_assumed_or_left_out_is_noted(folder, keys, note):
    assert note in " ".join(describe(folder(SMALL | keys)).notes)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"layer_types": ["novel"] * 4}, r"json:9: layer_types: layers of the kind 'novel'"),
        ({"layer_types": ["full_attention"]}, "has 1 items, fewer than"),
        ({"num_mixture_experts": 8}, "num_mixture_experts: the model seems to have experts"),
        ({"is_encoder_decoder": True}, "only decoder-only"),
        ({"vocab_size": None}, "needs the key vocab_size"),
        ({"text_config": {"hidden_size": "x"}}, r"json:10: text_config.hidden_size: expected"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "'aqlm', which is not modelled"),
        ({"quantization_config": {"version": 1}}, "in a way that it does not name"),
    ],
)
def test_refusals_name_the_line(folder, keys, cause):
    with pytest.raises(InputError, match=cause):
        describe(folder(SMALL | keys))


def test_a_scenarios_key_wins_over_any_spelling_in_the_file(folder):
    base = str(folder(SMALL | EXPERTS | {"n_routed_experts": 8}))
    assert describe({"base": base, "num_local_experts": 4}).experts == 4


def test_a_model_is_kept_until_its_files_change(folder):
    scenario = Scenario(model=str(folder(SMALL)))
    assert load_model(scenario) is load_model(scenario)
    folder(SMALL | {"hidden_size": 512})
    assert load_model(scenario).hidden_size == 512
    folder(SMALL, hf_quant_config={"quantization": {"quant_algo": "FP8"}})
    assert load_model(scenario).weight_element_bytes == 1


def test_weights_on_disk_that_disagree_are_noted(folder):
    size = describe(folder(SMALL)).weights_gb * 1e9
    for stored, is_noted in ((size * 1.01, False), (size * 15, True)):
        index = {"model.safetensors.index": {"metadata": {"total_size": int(stored)}}}
        notes = describe(folder(SMALL, **index)).notes
        assert any("on disk" in note for note in notes) == is_noted


def precisions(path, **keys):
    stack = load_model(Scenario(model=str(path), **keys)).stack
    return {
        f"{index}.{matrix.name}": matrix.precision.name
        for index, layer in enumerate(stack)
        for matrix in layer.mixer_matrices + layer.mlp_matrices + layer.moe.expert.matrices
    }


INT4 = {"weights": {"num_bits": 4, "type": "int", "group_size": 32}, "targets": ["Linear"]}
FLOAT8 = {"weights": {"num_bits": 8, "type": "float"}, "targets": ["re:.*self_attn.*"]}
PROBES = ("0.self_attn.q_proj", "1.self_attn.q_proj", "0.mlp.experts.0.gate_proj")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate"]}, "fp8 fp8 fp8"),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.1"]}, "fp8 bf16 fp8"),
        ({"quant_method": "mxfp4"}, "bf16 bf16 mxfp4"),
        ({"quant_method": "awq", "modules_to_not_convert": ["self_attn"]}, "bf16 bf16 int4"),
        ({"quant_method": "gptq", "bits": 8, "dynamic": {"-:.*attn.*": {}}}, "bf16 bf16 int8"),
        ({"quant_method": "w4afp8"}, "fp8 fp8 int4"),
        ({"quant_algo": "FP8", "ignore": ["model.layers.0.moe.gate_proj"]}, "fp8 fp8 bf16"),
        ({"config_groups": {"a": INT4 | {"targets": ["re:.*ffn.*_proj$"]}}}, "bf16 bf16 int4"),
        (
            {"quant_method": "fp8", "ignore": ["*.attn.*"]}
            | {"quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "NVFP4"}}},
            "fp8 fp8 nvfp4",
        ),
        ({"config_groups": {"a": INT4, "b": FLOAT8}}, "fp8 fp8 int4"),
        ({"config_groups": {"a": INT4}, "ignore": [r"re:model\.layers\.0\."]}, "bf16 int4 bf16"),
        (
            {"quant_algo": "NVFP4", "exclude_modules": ["language_model.layers.*.self_attn*"]},
            "bf16 bf16 nvfp4",
        ),
        (
            {"quant_algo": "FP8", "ignore": ["model.language_model.layers.1.self_attn.qkv_proj"]},
            "fp8 bf16 fp8",
        ),
        ({"quant_algo": "FP8", "ignore": ["vision_model.layers.0.self_attn"]}, "fp8 fp8 fp8"),
        ({"quant_algo": "FP8", "ignore": ["*.block_sparse_moe.experts.*.w1"]}, "fp8 fp8 bf16"),
        (
            {
                "quantized_layers": {
                    "backbone.layers.1.mixer.q_proj": {"quant_algo": "FP8"},
                    "backbone.layers.0.mixer.experts.0.gate_proj": {"quant_algo": "NVFP4"},
                }
            },
            "bf16 fp8 nvfp4",
        ),
        (
            {"global_quant_config": {"weight": {"dtype": "fp4"}}, "exclude": ["*self_attn*"]},
            "bf16 bf16 mxfp4",
        ),
    ],
)
def test_each_matrix_has_the_checkpoints_precision(folder, written, expected):
    found = precisions(folder(SMALL | EXPERTS | {"quantization_config": written}))
    assert [found[name] for name in PROBES] == expected.split()
    assert found["0.mlp.gate"] == "bf16"


def test_experts_beside_a_dense_mlp_are_not_part_of_it(folder):
    written = {"quant_algo": "NVFP4", "ignore": ["model.layers.0.mlp*", "model.layers.1.experts*"]}
    keys = {"enable_moe_block": True, "quantization_config": written}
    found = precisions(folder(SMALL | EXPERTS | keys))
    names = ("0.mlp.up_proj", "0.moe.experts.0.up_proj", "1.moe.experts.0.up_proj")
    assert [found[name] for name in names] == ["bf16", "nvfp4", "bf16"]


def test_side_files_of_gptq_and_their_errors(folder):
    path = folder(SMALL | EXPERTS, quantize_config={"bits": 4, "group_size": 128})
    assert precisions(path)[PROBES[0]] == "int4"
    assert precisions(path, quantization="fp8")[PROBES[0]] == "fp8"
    with pytest.raises(InputError, match=r"quantize_config\.json:2: bits: expected"):
        describe(folder(SMALL, quantize_config={"bits": "four"}))


def test_a_side_file_that_is_overruled_is_noted(folder):
    config = SMALL | {"quantization_config": {"quant_method": "fp8"}}
    path = folder(config, hf_quant_config={"quantization": {"quant_algo": "NVFP4"}})
    assert "disagree" in describe(path).notes[0]


def test_a_module_that_cannot_be_placed_is_noted(folder):
    written = {"quant_method": "fp8", "ignored_layers": ["model.layers.0.novel.up_proj"]}
    assert "novel.up_proj" in describe(folder(SMALL | {"quantization_config": written})).notes[0]


def test_fp4_leaves_latent_attention_as_published():
    kinds = describe("deepseek-v3", quantization="fp4").layers
    assert kinds[1].precisions == ["mixer fp8", "experts nvfp4"]
    dense = describe("llama-3.1-70b", quantization="fp4")
    assert dense.weights_gb == pytest.approx(68.45 * 4.5 / 8 + 2.10 * 2, rel=0.001)
    assert describe("gpt-oss-120b", quantization="fp4").weights_gb == pytest.approx(65.2, rel=0.001)
