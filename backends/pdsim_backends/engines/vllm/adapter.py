"""How to install and start vLLM."""

from pathlib import Path

from pdsim_backends.engines.adapter import MEMORY, Adapter
from pdsim_backends.engines.vllm.profile import VllmProfile


class VllmAdapter(Adapter):
    name = "vllm"
    title = "vLLM"
    releases = ("0.35.0",)
    requirements = Path(__file__).with_name("requirements")
    environment = {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": "lo",
    }
    transports = (MEMORY, "nixl")
    real_transport = "nixl"
    # Chunks, a cached prefix, an early stop and a preemption.
    trial = {
        "model": "toy",
        "page_size": 4,
        "prefill": {"chunked_prefill_size": 16, "max_total_tokens": 256},
        "decode": {"max_total_tokens": 48},
        "workload": {
            "script": [
                {"input_tokens": 20, "output_tokens": 20, "prefix_tokens": 8},
                {"input_tokens": 12, "output_tokens": 30, "prefix_tokens": 8},
                {"at_s": 2, "input_tokens": 9, "output_tokens": 3, "max_new_tokens": 8},
            ]
        },
    }

    def profile(self, version: str, transport: str) -> VllmProfile:
        return VllmProfile()


ADAPTER = VllmAdapter()
