"""Which scenarios SGLang's own schedulers can run on a CPU."""

from dataclasses import replace

from pdsim.core.keys import ROLES
from pdsim.core.queues import PREFILL_QUARANTINE, PUSH
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.schema import Timeouts

# The release that each scheduler models. The first is the default.
RELEASES = {"sglang-0.5.3": "0.5.3.post1", "sglang-0.5.23": "0.5.23"}

_MAX_RANKS = 16
_MAX_POOL_TOKENS = 1 << 22
MIN_POOL_TOKENS = 8

FAULT_OBSTACLES: dict[type, str] = {
    faults.FullSocket: "SGLang's sockets are real, and pdsim cannot fill them",
    faults.HealthCheck: "a health check is the work of SGLang's HTTP server, which does not run",
    faults.BlockingSends: "pipeline stages do not run",
    faults.FirePoint: "a patch's fault point does not exist in SGLang",
}
# An abort that finds a request in a queue marks this point, followed by the queue's name.
ABORT_POINT = "abort_in."
# `sglang-base` goes on from here, where SGLang crashes or fails the request.
STARVED_POINT = "last_request_starved"
# As seen from outside, where a request may pass through a queue between two looks.
LIFE_CYCLE = replace(
    PUSH,
    queues=tuple(replace(queue, is_rare=queue.is_retraction) for queue in PUSH.queues),
    rare_points=tuple(ABORT_POINT + queue.name for queue in PUSH.queues if queue.is_abortable),
    lists_every_move=False,
)
_POINTS = LIFE_CYCLE.points - {*LIFE_CYCLE.rare_points, PREFILL_QUARANTINE}


def deferred_release_s(timeouts: Timeouts) -> float:
    """0.5.23's 30 s, scaled as the waiting timeout is."""
    return 30 * timeouts.waiting_s / Timeouts().waiting_s


def lookup_retry_s(timeouts: Timeouts) -> float:
    """0.5.23's 1 s, scaled likewise."""
    return timeouts.waiting_s / Timeouts().waiting_s


def obstacles(deployment: Deployment) -> list[str]:
    """Each is `key: reason`. With none, the scenario can run."""
    scenario, found = deployment.scenario, []
    if not deployment.model.is_toy or deployment.model.is_mla:
        found.append("model: the forward pass is the toy's; use toy, toy-mha or toy-gqa")
    if scenario.page_size != 1:
        found.append("page_size: larger pages need SGLang's GPU kernels; use 1")
    if len(deployment.places) > _MAX_RANKS:
        found.append(f"tp_size and replicas: each rank is a process; use at most {_MAX_RANKS}")
    for role in ROLES:
        layout = deployment.layouts[role]
        if layout.pp_size > 1:
            found.append(f"{role}.pp_size: the toy forward pass has no pipeline stages; use 1")
        if layout.dp_size > 1:
            found.append(f"{role}.enable_dp_attention: it needs SGLang's DP controller")
        if not MIN_POOL_TOKENS <= deployment.capacities[role].pages <= _MAX_POOL_TOKENS:
            found.append(f"{role}.max_total_tokens: use {MIN_POOL_TOKENS} to {_MAX_POOL_TOKENS}")
    for index, request in enumerate(scenario.workload.script or ()):
        if request.reject_first_token:
            found.append(f"workload.script[{index}].reject_first_token: no grammar backend runs")
    for index, fault in enumerate(scenario.faults):
        if reason := _fault_obstacle(fault):
            found.append(f"faults[{index}]: {reason}")
    return found


def _fault_obstacle(fault: faults.Fault) -> str | None:
    if isinstance(fault, faults.DelayMessage) and fault.message not in LIFE_CYCLE.messages:
        return f"SGLang sends no {fault.message} message"
    if fault.when and fault.when.point not in _POINTS:
        return f"{fault.when.point} cannot be seen from outside SGLang; anchor it on a queue"
    return FAULT_OBSTACLES.get(type(fault))
