"""The whole GPU path (kernels, padding, graphs) against the plain torch path on the CPU."""

import pytest

torch = pytest.importorskip("torch")

from pdsim_backends.executors.llama import weights  # noqa: E402

from tests.backends.executors.replica import Replica, request_of  # noqa: E402

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

SHAPE = {
    "base": "qwen3-8b",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 80,
    "vocab_size": 1000,
}
REQUESTS = [request_of(id, tuple(range(id, 1000, step))) for id, step in enumerate((3, 7, 400))]


@pytest.mark.parametrize(("role", "pp_size"), [("prefill", 1), ("prefill", 2), ("decode", 1)])
def test_tokens_are_those_of_the_cpu(monkeypatch, role, pp_size):
    draw_on_cpu = weights._random(torch.device("cpu"))
    monkeypatch.setattr(weights, "_random", lambda device: draw_on_cpu)
    keys = {"model": SHAPE, "dtype": "fp32", "page_size": 4}
    answers = {}
    for device in ("cpu", "cuda"):
        side = {"pp_size": pp_size, "max_running_requests": 8}
        with Replica(keys, role=role, device=device, **side) as replica:
            answers[device] = replica.generate(REQUESTS, 12, chunk=200)
    assert answers["cuda"][0] == answers["cpu"][0]
    for on_gpu, on_cpu in zip(answers["cuda"][1], answers["cpu"][1], strict=True):
        assert on_gpu.top_logprobs == pytest.approx(on_cpu.top_logprobs, abs=1e-3)
