"""A closed-form estimate of a closed loop in its steady state.

A fit needs thousands of answers, and a simulation takes seconds. So the fit takes from here how a
figure changes with the constants, and its level from one simulation.
"""

from pdsim.scenario.deployment import Deployment
from pdsim.scenario.hardware import engine_of
from pdsim.sim.cost import CostModel


def estimate(deployment: Deployment, metric: str) -> float:
    scenario, layouts = deployment.scenario, deployment.layouts
    workload, engine = scenario.workload, engine_of(scenario, deployment.hardware, deployment.model)
    prompt, answer = _mean(workload.input_tokens), _mean(workload.output_tokens)
    decode, groups = CostModel(deployment, "decode"), layouts["decode"].dp_size
    room = deployment.capacities["decode"].pages * scenario.page_size // (prompt + answer)
    batch = max(1, min(workload.max_concurrency // (layouts["decode"].replicas * groups), room))
    context = batch * (prompt + answer // 2)
    step_ns = decode.decode_ns(batch, context, batch * groups, deployment.step_tokens)[0]
    token_ns = step_ns / (scenario.speculative.mean_accepted if scenario.speculative else 1)
    if not scenario.colocated and metric.endswith(("tpot_ms", "itl_ms")):
        return token_ns / 1e6

    prefill = decode if scenario.colocated else CostModel(deployment, "prefill")
    senders = layouts["prefill"].dp_size
    count = max(1, min(scenario.prefill.max_prefill_tokens // prompt, batch))
    packed_ns = prefill.prefill_ns([(0, prompt)] * count, count * prompt * senders) / count
    if metric == "request_throughput":
        return layouts["prefill"].replicas * senders * 1e9 / packed_ns
    if metric == "output_throughput":
        return batch * groups * 1e9 / (token_ns + batch * packed_ns / answer)
    lone_ns = stall_ns = prefill.prefill_ns([(0, prompt)], prompt * senders)
    if scenario.colocated and engine.mixes_batches:
        lone_ns = prefill.mixed_ns([(0, prompt)], batch, context, (prompt + batch) * senders)
        stall_ns = lone_ns - step_ns
    rounds = workload.requests / workload.max_concurrency
    if metric.endswith("tpot_ms"):
        return (token_ns + (batch - 1) * stall_ns / answer * (1 - 1 / rounds)) / 1e6
    front_us = engine.http_ms * 1e3 + engine.tokenize_us * prompt + engine.stream_us * batch
    first_burst_ns = workload.max_concurrency * packed_ns / 2 / rounds
    return (engine.host_factor * front_us * 1e3 + 1.5 * step_ns + lone_ns + first_burst_ns) / 1e6


def _mean(length: object) -> int:
    return length if isinstance(length, int) else int(length.min + length.max) // 2
