"""A published model, prefilled in one process and decoded in another, against transformers."""

import pytest

from tests.backends.support import deployment_of, run_real

pytestmark = pytest.mark.real

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("Why is the sky blue? Answer in a few sentences.", "Write a story about a lighthouse.")
TOKENS = 24


@pytest.fixture(scope="module")
def reference():
    """The model's folder, the prompts, and the greedy answers."""
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts, answers = [], []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        prompts.append(inputs["input_ids"][0].tolist())
        generated = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        answers.append(generated[0, len(prompts[-1]) :].tolist())
    assert [len(answer) for answer in answers] == [TOKENS] * len(QUESTIONS)
    return folder, prompts, answers


@pytest.mark.parametrize("prefill_tp_size", [1, 3])
def test_tokens_are_those_of_greedy_generation(reference, prefill_tp_size):
    folder, prompts, answers = reference
    deployment = deployment_of(
        model=folder,
        dtype="fp32",
        page_size=4,
        prefill={"tp_size": prefill_tp_size, "chunked_prefill_size": 16, "max_total_tokens": 1024},
        decode={"max_total_tokens": 2048},
        workload={"script": [{"input_ids": ids, "output_tokens": TOKENS} for ids in prompts]},
    )
    run = run_real(("cpu", "mooncake"), deployment)
    assert run.result.verdict == "ok"
    assert [request.tokens for request in run.requests] == answers
    assert run.result.total_cached_tokens > 0  # the chat template's opening
