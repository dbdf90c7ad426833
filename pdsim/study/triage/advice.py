"""What to collect next. No text from the files goes into a command."""

from pdsim.core.keys import ROLES, Role
from pdsim.importers.logs.evidence import Engine
from pdsim.study.triage.finding import Case, Finding
from pdsim.study.triage.result import Step

_PROCESSES = {"sglang": "^sglang::scheduler", "vllm": "^VLLM::(EngineCore|Worker)"}
_PORTS = {"sglang": 30000, "vllm": 8000}


def collect_next(
    case: Case, finding: Finding, engine: Engine | None, logged: set[Role]
) -> list[Step]:
    engine = engine or "sglang"
    category, evidence = finding.category, case.evidence
    roles = {stream.role for stream in evidence.streams} - {None}
    steps = []
    if category in ("unknown", "blocked_peer", "collective_mismatch"):
        steps.append(_stacks(engine))
    if category in ("unknown", "admission_deadlock", "overload", "transfer_failure"):
        steps.append(_scrapes(engine))
    if category == "peer_died":
        steps += [_PREVIOUS_LOG, _KERNEL_LOG]
    needs_both = category in ("unknown", "blocked_peer", "transfer_failure", "overload")
    if needs_both and len(roles) == 1:
        missing = next(role for role in ROLES if role not in roles)
        command = f"kubectl logs --prefix --timestamps --tail=-1 {missing.upper()}_POD"
        steps.append(Step(f"{missing}'s log for the same time", f"{command} > {missing}.log"))
    if case.of_kind("write_failed", "read_failed", "transport_error"):
        steps.append(_LINK)
    if category == "collective_mismatch" or case.of_kind("nccl_timeout", "watchdog"):
        steps.append(_FLIGHT_RECORDER)
    if case.of_kind("device_error"):
        steps.append(_BLOCKING_LAUNCH)
    if category == "leak" and engine == "sglang":
        steps.append(_BUSY_CHECK)
    if category in ("crash", "leak"):
        steps.append(_REQUESTS[engine])
    if roles - logged:
        mark = "server_args=" if engine == "sglang" else "non-default args"
        why = "the arguments that each server logged as it started, for its exact layout"
        steps.append(Step(why, f"grep -h -m1 '{mark}' FULL_LOG... > arguments.log"))
    return steps


def _stacks(engine: Engine) -> Step:
    return Step(
        "every rank's stack, twice, on each node while it hangs",
        f"for n in 1 2; do for pid in $(pgrep -f '{_PROCESSES[engine]}'); do "
        'py-spy dump --pid "$pid"; done > "stacks-$(hostname)-$n.txt"; sleep 10; done',
    )


def _scrapes(engine: Engine) -> Step:
    server = f"http://localhost:{_PORTS[engine]}"
    command = f'curl -s {server}/metrics > "metrics-$ROLE-$n.txt"; '
    why = "two scrapes of each server, with ROLE set to prefill or decode"
    if engine == "sglang":
        command += f'curl -s {server}/v1/loads > "loads-$ROLE-$n.json"; '
        why += "; in a stall the gauges go stale, but /v1/loads does not"
    return Step(why, f"for n in 1 2; do {command}sleep 30; done")


_PREVIOUS_LOG = Step(
    "the log of the process that went away, from before any restart",
    "kubectl logs --prefix --timestamps --previous POD > previous.log",
)
_KERNEL_LOG = Step(
    "on its node, whether the kernel killed it or the GPU failed",
    "dmesg -T | grep -E 'Killed process|Xid' > kernel.log",
)
_LINK = Step("the state and error counters of both ends' RDMA links", "rdma link; rdma statistic")
_FLIGHT_RECORDER = Step(
    "a flight record of the next hang: start with this, then give triage what "
    "`torchfrtrace --prefix trace_ /tmp` prints",
    "export TORCH_FR_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1 "
    "TORCH_FR_DUMP_TEMP_FILE=/tmp/trace_",
)
_BLOCKING_LAUNCH = Step(
    "a run in which a GPU error is raised by the kernel that caused it",
    "export CUDA_LAUNCH_BLOCKING=1",
)
_BUSY_CHECK = Step(
    "a run that checks the pool at every step, and so stops at the batch that leaks",
    "export SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY=1",
)
_REQUESTS = {
    "sglang": Step(
        "the requests before the next failure, to replay them",
        "python -m sglang.launch_server ... --crash-dump-folder /tmp/crash",
    ),
    "vllm": Step("the requests before the next failure", "vllm serve ... --enable-log-requests"),
}
