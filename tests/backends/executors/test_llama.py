"""The Llama executor alone, against transformers."""

import json

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from pdsim_backends.executors.factory import check_runnable  # noqa: E402

from pdsim.core.errors import InputError  # noqa: E402
from pdsim.scenario.load import load_scenario  # noqa: E402
from pdsim.scenario.resolve import resolve  # noqa: E402
from tests.backends.executors.replica import Replica, request_of  # noqa: E402

pytestmark = pytest.mark.real

SHAPE = {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 90,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 211,
    "max_position_embeddings": 512,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
}
REQUESTS = [request_of(0, tuple(range(3, 200, 4))), request_of(1, (9, 8, 7))]
TOKENS = 8
DP = {"dp_size": 2, "enable_dp_attention": True}


def save(folder, family="llama", **keys):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES[family] | keys)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        weight.data.normal_(*((1, 0.3) if weight.dim() == 1 else (0, 0.15)))
    model.save_pretrained(folder, max_shard_size="200KB")
    return model


def greedy(model, request):
    ids = torch.tensor([request.input_ids])
    with torch.no_grad():
        logprobs = model(ids).logits[0, -1].log_softmax(0)
        for _ in range(TOKENS):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    return ids[0, -TOKENS:].tolist(), logprobs.topk(5)


@pytest.mark.parametrize(
    ("family", "page_size", "side"),
    [
        ("llama", 1, {}),
        ("llama", 16, {"tp_size": 4}),
        ("llama", 2, {"tp_size": 4} | DP),
        ("qwen3", 1, {}),
        ("qwen3", 4, {"tp_size": 2, "pp_size": 2}),
        ("mistral", 1, {"pp_size": 3}),
    ],
)
def test_tokens_and_logprobs_are_those_of_transformers(tmp_path, family, page_size, side):
    model = save(tmp_path, family)
    keys = {"model": str(tmp_path), "dtype": "fp32", "page_size": page_size}
    with Replica(keys, **side) as replica:
        all_tokens, all_details = replica.generate(REQUESTS, TOKENS, chunk=16)
    for request, tokens, details in zip(REQUESTS, all_tokens, all_details, strict=True):
        expected, top = greedy(model, request)
        assert tokens == expected
        assert list(details.top_tokens) == top.indices.tolist()
        assert details.top_logprobs == pytest.approx(top.values.tolist(), abs=1e-4)


def test_attention_groups_with_unequal_work(tmp_path):
    model = save(tmp_path)
    with Replica({"model": str(tmp_path), "dtype": "fp32"}, tp_size=4, **DP) as replica:
        rows = [[replica.row(request, 0, request.input_tokens)] for request in REQUESTS]
        outputs = replica.forward("prefill", *rows)
    assert [output.tokens for output in outputs] == [greedy(model, r)[0][:1] for r in REQUESTS]


def test_random_weights_are_the_same_model_in_every_layout():
    answers = []
    for side in ({}, {"tp_size": 2, "pp_size": 2}):
        with Replica({"model": SHAPE, "dtype": "fp32"}, **side) as replica:
            answers.append(replica.generate(REQUESTS, TOKENS)[0])
    assert answers[0] == answers[1]
    assert len(set(answers[0][0])) > 1


def test_decode_follows_a_request_to_other_pages():
    request = REQUESTS[0]
    with Replica({"model": SHAPE, "dtype": "fp32"}) as replica:
        (expected,), _ = replica.generate([request], 4)
        (executor,) = replica.executors
        length = request.input_tokens + 2
        copy = executor.offload(replica.pages.pop(0), length).result()
        replica.pools[0].kv.normal_()
        row = replica.row(request, length, 1, expected[2])
        executor.restore(copy, row.pages)
        assert replica.forward("decode", [row])[0].tokens == expected[3:]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model": "deepseek-v3", "prefill": {"tp_size": 16}, "decode": {"tp_size": 16}}, "dense"),
        ({"kv_cache_dtype": "fp8"}, "no FP8"),
        ({"timing": {}}, "remove `timing`"),
    ],
)
def test_what_cannot_run_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        check_runnable(resolve(load_scenario(keys)), "cpu")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"attention_bias": True}, "cannot run biases"),
        ({"model_type": "gemma"}, "model_type 'gemma'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type 'yarn'"),
        ({"intermediate_size": 80}, "config.json implies"),
        ({"num_hidden_layers": 4}, "no safetensors file holds model.layers.3"),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused(tmp_path, change, cause):
    save(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        Replica({"model": str(tmp_path)})


def test_a_cut_off_checkpoint_is_refused(tmp_path):
    save(tmp_path)
    file = next(tmp_path.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(InputError, match="download it again"):
        Replica({"model": str(tmp_path)})


def test_weights_in_another_format_are_not_replaced_by_random_ones(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE))
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match="not safetensors"):
        Replica({"model": str(tmp_path)})
