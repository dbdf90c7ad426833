"""How to install and start vLLM."""

from pathlib import Path

from pdsim_backends.engines.adapter import MEMORY, Adapter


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


ADAPTER = VllmAdapter()
