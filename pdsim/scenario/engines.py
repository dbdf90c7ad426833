"""What a serving engine adds to its kernels' time, and how it batches.

The figures are fitted to published runs by benchmarks/fidelity; reports/fidelity.md has the method.
"""

from typing import Annotated, Literal

from msgspec import Meta

from pdsim.core.keys import Count, Keys, NonNegative, Rate

EngineName = Literal["sglang", "vllm", "trtllm"]


class Engine(Keys, kw_only=True):
    mixes_batches: bool = False  # a colocated server decodes in the passes that prefill

    # On the device, against the profile's kernels timed alone.
    compute_share: Rate = 1  # a loaded GPU runs at its power limit
    memory_share: Rate = 1
    kernel_factor: NonNegative = 1  # on the fixed latencies: fused kernels make it smaller
    request_us: NonNegative = 4  # for each request of a pass: logits, sampling, bookkeeping

    # Experts. A skew is the standard deviation of their popularity, over its mean.
    expert_skew: NonNegative = 1
    balanced_skew: NonNegative = 0.3  # what a load balancer leaves of it
    overlap_exposure: Annotated[float, Meta(ge=0, le=1)] = 0.4  # of what an overlap could hide

    # On the host.
    launch_us: NonNegative = 30  # for each kernel of a pass that replays no CUDA graph
    graph_tokens: Count = 0  # a prefill of up to this many does replay one
    step_us: NonNegative = 450  # preparing a pass, which the pass before it hides
    step_request_us: NonNegative = 4

    # In front of the scheduler.
    tokenize_us: NonNegative = 1.5  # for each token of a prompt, one prompt at a time
    http_ms: NonNegative = 5  # in and out, with detokenising
    stream_us: NonNegative = 60  # added to that by each answer that the server is streaming


ENGINES: dict[EngineName, Engine] = {
    "sglang": Engine(),
    "vllm": Engine(mixes_batches=True, graph_tokens=512),
    "trtllm": Engine(mixes_batches=True),
}
