"""What a serving engine adds to its kernels' time, and how it batches.

The figures are fitted to published runs by benchmarks/fidelity; reports/fidelity.md has the method.
"""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from pdsim.core.keys import Count, Keys, NonNegative, Rate

EngineName = Literal["sglang", "vllm", "trtllm"]


class Engine(Keys, kw_only=True):
    """The defaults are where that fit starts: SGLang as we measured it on one H100."""

    mixes_batches: bool = False  # a colocated server decodes in the passes that prefill

    # On the device, against the profile's kernels timed alone.
    compute_share: Rate = 0.91  # a loaded GPU runs at its power limit
    quantised_factor: Rate = 1  # on the rate of FP8 and FP4 products, which fused scaling raises
    memory_share: Rate = 0.93
    kernel_factor: NonNegative = 1  # on the fixed latencies: fused kernels make it smaller
    has_fast_fp8_kv: bool = False  # its decode kernels escape the profile's `kernels.fp8_kv`
    request_us: NonNegative = 4  # for each request of a pass: logits, sampling, bookkeeping

    # Experts. A skew is the standard deviation of their popularity, over its mean.
    expert_factor: Rate = 1  # on the time of their kernels
    expert_skew: NonNegative = 1
    balanced_skew: NonNegative = 0.3  # what a load balancer leaves of it
    overlap_exposure: Annotated[float, Meta(ge=0, le=1)] = 0.4  # of what an overlap could hide

    # On the host. Every time below is multiplied by `host_factor`, since all of it is Python.
    host_factor: Rate = 1
    launch_us: NonNegative = 56  # for each kernel of a pass that replays no CUDA graph
    graph_tokens: Count = 0  # a prefill of up to this many does replay one
    step_us: NonNegative = 750  # preparing a pass, which the pass before it hides
    step_request_us: NonNegative = 3.7
    tokenize_us: NonNegative = 2.8  # for each token of a prompt, one prompt at a time
    http_ms: NonNegative = 6.6  # in and out, with detokenising
    stream_us: NonNegative = 113  # added to that by each answer that the server is streaming


_FITTED = Engine(memory_share=0.92, expert_skew=2.21, overlap_exposure=0.27)
ENGINES: dict[EngineName, Engine] = {
    "sglang": replace(
        _FITTED, quantised_factor=1.53, kernel_factor=1.22, expert_factor=1.62, host_factor=1.12
    ),
    "vllm": replace(
        _FITTED,
        mixes_batches=True,
        graph_tokens=512,
        quantised_factor=0.98,
        kernel_factor=1.24,
        expert_factor=1.32,
        host_factor=0.78,
    ),
    "trtllm": replace(
        _FITTED,
        mixes_batches=True,
        has_fast_fp8_kv=True,
        quantised_factor=1.35,
        kernel_factor=0.98,
        expert_factor=1.71,
        host_factor=0.73,
    ),
}
