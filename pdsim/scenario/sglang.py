"""Which scenarios SGLang's own schedulers can run on a CPU."""

from pdsim.events import PREFILL_QUARANTINE
from pdsim.points import QUEUES, STEPS
from pdsim.scenario import faults
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.keys import ROLES

# The release that each scheduler models. The first is the default.
RELEASES = {"sglang-0.5.3": "0.5.3.post1", "sglang-0.5.23": "0.5.23"}

MAX_RANKS = 16
MAX_POOL_TOKENS = 1 << 22
_MIN_POOL_TOKENS = 8

_FAULT_OBSTACLES: dict[type, str] = {
    faults.FullSocket: "SGLang's sockets are real, and pdsim cannot fill them",
    faults.HealthCheck: "a health check is the work of SGLang's HTTP server, which does not run",
    faults.BlockingSends: "pipeline stages do not run",
    faults.FirePoint: "a patch's fault point does not exist in SGLang",
}
_MESSAGES = ("destinations", "status", "cancel", "abort", "control")
# The points that can be seen from outside.
POINTS = frozenset({*QUEUES, *STEPS, "timeout.bootstrap", "timeout.waiting"} - {PREFILL_QUARANTINE})


def obstacles(deployment: Deployment) -> list[str]:
    """Each is `key: reason`. With none, the scenario can run."""
    scenario, found = deployment.scenario, []
    if not deployment.model.is_toy or deployment.model.is_mla:
        found.append("model: the forward pass is the toy's; use toy, toy-mha or toy-gqa")
    if scenario.page_size != 1:
        found.append("page_size: larger pages need SGLang's GPU kernels; use 1")
    if len(deployment.places) > MAX_RANKS:
        found.append(f"tp_size and replicas: each rank is a process; use at most {MAX_RANKS}")
    for role in ROLES:
        layout = deployment.layouts[role]
        if layout.pp_size > 1:
            found.append(f"{role}.pp_size: the toy forward pass has no pipeline stages; use 1")
        if layout.dp_size > 1:
            found.append(f"{role}.enable_dp_attention: it needs SGLang's DP controller")
        if not _MIN_POOL_TOKENS <= deployment.capacities[role].pages <= MAX_POOL_TOKENS:
            found.append(f"{role}.max_total_tokens: use {_MIN_POOL_TOKENS} to {MAX_POOL_TOKENS}")
    for index, request in enumerate(scenario.workload.script or ()):
        if request.reject_first_token:
            found.append(f"workload.script[{index}].reject_first_token: no grammar backend runs")
    for index, fault in enumerate(scenario.faults):
        if reason := fault_obstacle(fault):
            found.append(f"faults[{index}]: {reason}")
    return found


def fault_obstacle(fault: faults.Fault) -> str | None:
    if isinstance(fault, faults.DelayMessage) and fault.message not in _MESSAGES:
        return f"SGLang sends no {fault.message} message"
    if fault.when and fault.when.point not in POINTS:
        return f"{fault.when.point} cannot be seen from outside SGLang; anchor it on a queue"
    return _FAULT_OBSTACLES.get(type(fault))
