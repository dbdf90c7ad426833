"""Where a rank stands, by its stack. Functions are compared, since lines differ by rank."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pdsim.importers.logs.evidence import Frame

Stand = Literal[
    "collective",
    "send",  # to a pipeline stage
    "receive",
    "gpu",  # which hides whether the kernel is a collective
    "blocked",  # on a socket, a lock or a file
    "host",  # in its own code
    "idle",
]


class Position(NamedTuple):
    stand: Stand
    where: str
    caller: str = ""  # tells apart the uses of one helper


_INTAKE = Position("collective", "in the request broadcast")
_NEXT_STEP = Position("collective", "waiting for the engine's next step")
_DP_GATHER = Position("collective", "in DP's per-step all-gather")
EVERY_TURN = (_INTAKE, _NEXT_STEP, _DP_GATHER)  # of the loop, with requests or without
_BLOCKING = (
    (r".*zmq/.* send\w*", "a ZeroMQ send"),
    (r".*zmq/.* recv\w*", "a ZeroMQ receive"),
    (r"(?:.*/)?(?:requests|urllib3|httpx|http)/.*", "an HTTP call"),
    (r"(?:.*/)?(?:socket|ssl)\.py .*", "a socket call"),
    (r".*(?:file_baton|filelock).*", "a file lock"),
    (r"(?:.*/)?subprocess\.py .*", "a wait for a subprocess"),
    (r"(?:.*/)?logging/.* (?:emit|flush)", "a write to its log"),
    (r"(?:.*/)?(?:threading|queue|_base)\.py (?:wait|get|put|join|result)", "a wait for a thread"),
    (r".* (?:batch_)?transfer_sync\w*", "a KV write"),
)
_HELPERS = (
    (r"broadcast_pyobj|_broadcast_reqs_across_ranks|recv_requests", _INTAKE),
    (
        r"poll_and_all_reduce\w*|_all_reduce_polls|_agree_transfer_release",
        Position("collective", "in the vote on transfer states"),
    ),
    (
        r"prepare_(?:mlp_sync|dp_attn)_batch\w*|exchange_sync_rows|coordinate_batch_across_dp",
        _DP_GATHER,
    ),
    (r"has_unfinished_dp|_has_global_unfinished_reqs", Position("collective", "in DP's vote")),
)
_QUEUES = (
    (r"\w*bootstrapped\w*", "the bootstrap queue"),
    (r"\w*(?:inflight|prefill_transfer)_queue", "the in-flight queue"),
    (r"\w*(?:handshake_waiters|preallocated)", "the preallocation queue"),
    (r"\w*_transferred\w*", "the transfer queue"),
)
_IDLE = r"_process_input_queue|maybe_sleep\w*|wait_for_progress"
_AWAITS_WORKERS = r"get_response|collective_rpc|_wait_for_response"
_FORWARD = r"forward\w*|replay\w*|run_batch|execute_model|resolve_last_batch_result|sample_tokens"
_SYNCHRONIZE = r"\w*[Ss]ynchronize\w*|cu(?:da)?Memcpy\w*"
_COLLECTIVE = r".*(?:gloo::|c10d::).*|_?(?:all_?reduce|all_?gather|reduce_scatter|barrier)\w*"
_DISTRIBUTED = re.compile(r"torch/distributed|distributed_c10d|c10d_logger")
_LIBRARIES = re.compile(
    r"(?:^|/)(?:torch|zmq|requests|urllib3|httpx?|logging|futures|filelock)/|c10d|parallel_state"
    r"|communication_op|(?:^|/)(?:socket|ssl|subprocess|threading|queue)\.py"
)


def position_of(frames: Sequence[Frame]) -> Position:
    """`frames` are innermost first."""
    python = [frame for frame in frames if frame.path.endswith(".py")] or list(frames)
    names = [frame.function for frame in python]

    def within(pattern: str, among: Sequence[str] = names) -> str | None:
        return next((name for name in among if re.fullmatch(pattern, name)), None)

    if within(_IDLE):
        return Position("idle", "idle, waiting for requests")
    if within(_AWAITS_WORKERS) and within("dequeue|acquire_read|result"):
        return Position("idle", "waiting for its workers")
    if within("worker_busy_loop") and within("dequeue"):
        return _NEXT_STEP
    if within(r"resolve_(?:last_)?batch_result"):  # waits for the thread that runs the forward pass
        return Position("gpu", "waiting for the GPU")
    inner = f"{python[0].path} {names[0]}"
    is_polling = within("recv_requests") and within(r"recv\w*|poll", names[:1])
    if not is_polling and not within("acquire_read|acquire_write"):
        for pattern, call in _BLOCKING:
            if re.fullmatch(pattern, inner):
                return Position("blocked", f"blocked in {call}{_under(python)}")
    innermost = [frame.function for frame in frames[: frames.index(python[0]) + 1]]
    if within(_SYNCHRONIZE, innermost):
        return Position("gpu", "waiting for the GPU")
    # torch's own frames are often trimmed off, and then the caller's name tells.
    is_distributed = bool(_DISTRIBUTED.search(python[0].path) or within(_COLLECTIVE, innermost))
    if pipeline := within(r"_pp_(?:send|recv|commit)\w*|(?:send|recv)_tensor_dict"):
        if not within("broadcast_pyobj"):
            if "recv" in pipeline:
                return Position("receive", "receiving from the previous stage")
            return Position("send", "sending to the next stage")
        return _INTAKE
    if within("point_to_point_pyobj"):
        if within("i?send", names[:3]):
            return Position("send", "sending to the next stage")
        return Position("receive", "receiving from the previous stage")
    if within(_FORWARD):
        return Position("gpu", "in a forward pass")
    is_waiting = is_distributed or is_polling or within("acquire_read|acquire_write")
    for pattern, position in _HELPERS:
        if within(pattern, names if is_waiting else names[:1]):
            queue = next((name for pattern, name in _QUEUES if within(pattern)), "")
            return position._replace(caller=queue if "vote on" in position.where else "")
    if is_distributed:
        return Position("collective", f"in a collective{_under(python)}")
    if within(r"process_batch_result\w*", names[:1]):  # reading the tokens waits for them
        return Position("gpu", "waiting for the GPU")
    if within(r"event_loop_\w+", names[:1]):
        return Position("host", "between two steps of its loop")
    return Position("host", f"in {names[0]}")


def described(position: Position) -> str:
    return position.where + (f" for {position.caller}" if position.caller else "")


def _under(frames: Sequence[Frame]) -> str:
    caller = next((frame for frame in frames if not _LIBRARIES.search(frame.path)), None)
    return f" under {caller.function}" if caller else ""
