"""What a layout could serve at best, by arithmetic on the cost model alone."""

from bisect import bisect_right
from dataclasses import dataclass

from pdsim.core.keys import Role
from pdsim.scenario.deployment import Deployment
from pdsim.sim.cost import CostModel
from pdsim.study.sweep.result import Objectives
from pdsim.study.sweep.traffic import Sample

# A run passes above the steady rate, since it starts empty and some requests may miss.
_PREFILL_SLACK, _DECODE_SLACK = 1.15, 1.45
_LARGEST_CHUNK_TOKENS = 1 << 16


@dataclass(frozen=True)
class Capacity:
    """In requests a second."""

    estimate: float  # with both sides always busy, and no time spent queued
    bound: float  # which no run of the usual length passes


def capacity_of(deployment: Deployment, sample: Sample, objectives: Objectives) -> Capacity:
    prefill = _prefill_per_s(deployment, sample)
    decode = _decode_per_s(deployment, sample, objectives.tpot_ms)
    is_shared = deployment.scenario.colocated
    estimate = 1 / (1 / prefill + 1 / decode) if is_shared else min(prefill, decode)
    bound = min(_PREFILL_SLACK * prefill, _DECODE_SLACK * decode)
    # If lengths vary, the requests that miss may be those with most of the work.
    return Capacity(estimate, bound / sample.share_of_work(objectives.attainment_percent))


def _prefill_per_s(deployment: Deployment, sample: Sample) -> float:
    """In full chunks, and with a prefix cache that never evicts."""
    scenario = deployment.scenario
    role: Role = "decode" if scenario.colocated else "prefill"
    layout, cost = deployment.layouts[role], CostModel(deployment, "prefill")
    chunk = scenario.prefill.chunked_prefill_size
    chunk = max(1, (chunk if chunk > 0 else _LARGEST_CHUNK_TOKENS) // layout.dp_size)
    prompt = max(1, round(sample.unshared_tokens))
    whole, rest = divmod(chunk, prompt)
    rows = [(0, prompt)] * whole + [(0, rest)] * bool(rest)
    pass_ns = cost.prefill_ns(rows, chunk * layout.dp_size)
    return layout.replicas * layout.dp_size * chunk / prompt * 1e9 / pass_ns


def _decode_per_s(deployment: Deployment, sample: Sample, tpot_ms: float) -> float:
    """With the largest batch that fits the pool and the objective."""
    scenario, layout = deployment.scenario, deployment.layouts["decode"]
    cost, room = CostModel(deployment, "decode"), deployment.capacities["decode"]
    accepted = scenario.speculative.mean_accepted if scenario.speculative else 1
    context = sample.input_tokens + sample.output_tokens / 2
    shares_prompts = scenario.colocated or scenario.decode.enable_radix_cache
    held = context - (sample.input_tokens - sample.unshared_tokens) * shares_prompts

    def token_ns(size: int) -> float:
        rows = size * layout.dp_size
        step_ns, _ = cost.decode_ns(size, round(size * context), rows, deployment.step_tokens)
        return step_ns / accepted

    sizes = range(1, min(room.max_running, int(room.pages * scenario.page_size / held)) + 1)
    size = max(1, bisect_right(sizes, tpot_ms * 1e6, key=token_ns))
    steps = max(1e-3, sample.output_tokens - 1)  # the first token comes from prefill
    return layout.replicas * layout.dp_size * size * 1e9 / (steps * token_ns(size))
