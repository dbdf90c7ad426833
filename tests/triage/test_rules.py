"""Each rule, beside files that look alike and must not set it off."""

import json
import re

import pytest

import pdsim
from tests.triage.lines import (
    LOOP,
    crash,
    decode_batch,
    dump,
    failed,
    nccl,
    prefill_batch,
    scrape,
    sglang,
    stamp,
    statistics,
    traceback,
    vllm,
    watchdog,
)

C10D = "torch/distributed/distributed_c10d.py"
INTAKE = (f"broadcast {C10D}", "broadcast_pyobj", "recv_requests", LOOP)
VOTE = (f"all_reduce {C10D}", "poll_and_all_reduce", "pop_transferred", LOOP)
OTHER_VOTE = (f"all_reduce {C10D}", "poll_and_all_reduce", "pop_preallocated", LOOP)
LOOKUP = ("readinto socket.py", "get requests/api.py", "poll", "poll_and_all_reduce", LOOP)
GPU = ("synchronize torch/cuda/streams.py", "process_batch_result_decode", LOOP)
OWN_CODE = ("match_prefix", LOOP)
SEND = (f"send {C10D}", "point_to_point_pyobj", "_pp_send_pyobj_to_next_stage", LOOP)
RECEIVE = (f"recv {C10D}", "point_to_point_pyobj", "_pp_recv_pyobj_from_prev_stage", LOOP)
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:9"
BOOTSTRAPPING = "Request 5 timed out after 300.0s in KVPoll.Bootstrapping"
WRITE = "Failed to send kv chunk of 5 to 10.0.0.2:9"
FETCHING = "KV fetch: 0 waiting to start, 2 in progress, "
STALLED = watchdog(400, "TP0")
SILENT = decode_batch(0) + sglang(200, "", 'INFO:     "GET /health HTTP/1.1" 200 OK')
LOCALS = ':1)\n        Locals:\n            text: "CUDA error: misaligned address"\n'
UNKNOWN = ("unknown", None)


def dumps(*stacks, name="TP"):
    return "".join(dump(f"sglang::scheduler_{name}{i}", *each) for i, each in enumerate(stacks))


def captioned(caption, stack):
    frames = dump("", *stack).splitlines(True)[3 : 3 + len(stack)]
    return f"{caption}\n```\n{''.join(frames)}```\n"


def held(rank, *rids):
    requests = ", ".join(f"Req(rid={rid}, input_ids=[1])" for rid in rids)
    return sglang(400, rank, f"Scheduler debug info:\nscheduler.cur_batch.reqs=[{requests}]")


def stages(*batches):
    rows = ((f"PP{i}", tokens) for i, stage in enumerate(batches) for tokens in stage)
    return "".join(prefill_batch(1, rank, tokens) for rank, tokens in rows)


def growing(write, queue, **fields):
    return "".join(write(10 * step, **{queue: 20 * step}, **fields) for step in range(6))


def loads(running, **queues):
    sides = {f"decode_{name}_queue_reqs": count for name, count in queues.items()}
    load = {"num_running_reqs": running, "num_waiting_reqs": sum(queues.values())}
    return json.dumps({"loads": [load | {"disaggregation": {"mode": "decode", **sides}}]}, indent=1)


def worker_error(process, error):
    return vllm(1, process, "WorkerProc hit an exception.\n" + traceback(error, "worker_busy_loop"))


def interleaved(one, other):
    return "".join(a + b for a, b in zip(one.splitlines(True), other.splitlines(True), strict=True))


HANGS = {
    # Crashes and deaths
    "all ranks raise alike": ([crash(1, "TP0") + crash(2, "TP1")], ("crash", "decode")),
    "one DP rank's TP ranks raise": (
        [decode_batch(0, "DP0 TP0") + crash(1, "DP1 TP2") + crash(1, "DP1 TP3")],
        ("crash", "DP1"),
    ),
    "headers without their time": ([crash(1, "TP2").replace(stamp(1), "")], ("crash", "TP2")),
    "an echo with an earlier clock": (
        [crash(1, "TP0", CLOSED), crash(3, "TP5")],
        ("crash", "TP5"),
    ),
    "tracebacks mixed line by line": (
        [interleaved(crash(1, "TP0", CLOSED), crash(1, "TP1"))],
        ("crash", "decode"),
    ),
    "Ray folds like lines": (
        [
            "(Engine pid=4) "
            + sglang(1, "TP0", "CUDA error: misaligned address [repeated 7x across cluster]")
        ],
        ("crash", None),
    ),
    "an error after the watchdog": ([STALLED + crash(405, "TP1")], UNKNOWN),
    "an error after a restart": (
        [STALLED + sglang(430, "", "server_args={'tp_size': 2}") + crash(440, "TP1")],
        ("crash", "TP1"),
    ),
    "a collective fails for a reason that is not known": (
        [crash(1, "TP1", "RuntimeError: NCCL error").replace("sglang/srt/a.py", C10D)],
        UNKNOWN,
    ),
    "an error after a soft watchdog": (
        [watchdog(1, "TP0", soft=True) + crash(60, "TP1")],
        ("crash", "TP1"),
    ),
    "a lost peer after SIGTERM": (
        [sglang(1, "", "SIGTERM received.") + crash(2, "TP1", CLOSED)],
        UNKNOWN,
    ),
    "a request's error in the HTTP server": (
        [sglang(1, "", traceback("ValueError: too long", "generate_request"))],
        UNKNOWN,
    ),
    "a transfer thread dies": (
        ["Exception in thread Thread-3:\n" + traceback("IndexError: 4", "transfer_worker")],
        ("crash", None),
    ),
    "a killed rank is named by its pid": (
        [
            sglang(0, "TP4 PID77", "Load weight end.")
            + crash(1, "TP5 PID78", CLOSED)
            + sglang(1, "", "Subprocess scheduler_0 (pid=77) crashed with exit code -9.")
        ],
        ("peer_died", "TP4"),
    ),
    "a segmentation fault is named by its pid": (
        [
            sglang(0, "TP1 PID77", "Load weight end.")
            + "Fatal Python error: Segmentation fault\n"
            + sglang(1, "", "Subprocess scheduler_1 (pid=77) crashed with exit code -11.")
        ],
        ("crash", "TP1"),
    ),
    "a peer on loopback names no host": (
        [crash(1, "TP1", CLOSED.replace("10.0.0.2", "127.0.0.1"))],
        ("peer_died", None),
    ),
    "a vLLM worker raises among others' lines": (
        [
            interleaved(worker_error("Worker_TP0", CLOSED), worker_error("Worker_TP1", "KeyError"))
            + vllm(1, "EngineCore", traceback("RuntimeError: Worker failed with error", "step"))
        ],
        ("crash", "TP1"),
    ),
    "an old crash and a new hang": (
        [crash(1, "TP3") + decode_batch(5000) + watchdog(5400, "TP0"), dumps(INTAKE, OWN_CODE)],
        ("blocked_peer", "TP1"),
    ),
    # Stacks
    "one rank in another collective": (
        [STALLED, dumps(VOTE, VOTE, INTAKE, VOTE)],
        ("collective_mismatch", "TP2"),
    ),
    "votes on different queues": (
        [STALLED, dumps(VOTE, OTHER_VOTE)],
        ("collective_mismatch", None),
    ),
    "one dump and no sign of a stall": ([dumps(VOTE, VOTE, INTAKE, VOTE)], UNKNOWN),
    "one dump and a silent log": (
        [SILENT, dumps(VOTE, VOTE, INTAKE, VOTE)],
        ("collective_mismatch", "TP2"),
    ),
    "one dump of a server that is only idle": ([SILENT, dumps(INTAKE, OWN_CODE)], UNKNOWN),
    "stacks under captions": (
        [STALLED, captioned("TP0 is stuck in:", VOTE) + captioned("and TP1-3 in:", INTAKE)],
        ("collective_mismatch", "TP0"),
    ),
    "methods under their classes' names, with locals": (
        [STALLED, dumps(VOTE, VOTE, ["Tree.match_prefix"]).replace(":1)\n", LOCALS)],
        ("blocked_peer", "TP2"),
    ),
    "two dumps alike": ([dumps(VOTE, OWN_CODE)] * 2, ("blocked_peer", "TP1")),
    "two dumps that differ": ([dumps(VOTE, OWN_CODE), dumps(OWN_CODE, INTAKE)], UNKNOWN),
    "a rank is missing from the dump": (
        [STALLED + watchdog(400, "TP3"), dumps(VOTE, VOTE, INTAKE)],
        UNKNOWN,
    ),
    "blocked before the vote's collective": (
        [dumps(VOTE, LOOKUP, VOTE)],
        ("blocked_peer", "TP1"),
    ),
    "all wait for the GPU": ([STALLED, dumps(GPU, GPU)], UNKNOWN),
    "most wait for the GPU": ([STALLED, dumps(GPU, GPU, INTAKE, GPU)], UNKNOWN),
    "one waits for the GPU": ([STALLED, dumps(INTAKE, GPU, INTAKE)], ("blocked_peer", "TP1")),
    "an idle server": (
        [dumps(("recv zmq/sugar/socket.py", "recv_requests", LOOP), INTAKE)] * 2,
        UNKNOWN,
    ),
    "two replicas are not compared": (
        [STALLED, dumps(VOTE, VOTE), dumps(INTAKE, INTAKE).replace(" 10", " 20")],
        UNKNOWN,
    ),
    "every stage sends": ([dumps(SEND, SEND, name="PP")] * 2, ("collective_mismatch", None)),
    "a stage receives": ([dumps(SEND, RECEIVE, name="PP")] * 2, UNKNOWN),
    # NCCL, the flight recorder and batches
    "all time out alike": (["".join(map(nccl, range(4)))], UNKNOWN),
    "one issues another call": (
        [decode_batch(0) + nccl(0) + nccl(1, operation="BROADCAST") + nccl(2)],
        ("collective_mismatch", "TP1"),
    ),
    "calls differ in different groups": ([nccl(0) + nccl(1, size=8, group=4)], UNKNOWN),
    "one has not issued the call": ([nccl(0) + nccl(1, enqueued=8)], ("blocked_peer", "rank1")),
    "one of four is silent": ([nccl(0) + nccl(1) + nccl(3)], ("blocked_peer", "rank2")),
    "the recorder misses a rank": (
        [nccl(0), "Not all ranks joining collective, sequence number: 9\nmissing ranks: {3}\n"],
        ("blocked_peer", "rank3"),
    ),
    "the recorder names a culprit": (
        [nccl(0), "Collective sequence number: 9 has errors\nerror msg: Culprit rank 2; sizes\n"],
        ("collective_mismatch", "rank2"),
    ),
    "TP ranks hold different batches": (
        [held("TP0", "a", "b") + held("TP1", "a") + held("TP2", "a", "b") + STALLED],
        ("collective_mismatch", "TP1"),
    ),
    "a held batch is cut short": (
        [held("TP0", "a", "b") + held("TP1", "a")[:-3] + " ...\n" + STALLED],
        UNKNOWN,
    ),
    "stages run different batches": (
        [stages([8, 9, 7], [8, 9, 7], [8, 9, 6]) + watchdog(400, "PP0")],
        ("collective_mismatch", "PP2"),
    ),
    "a stage is only behind": ([stages([8, 9, 7], [5, 8, 9]) + watchdog(400, "PP0")], UNKNOWN),
    # Transfers
    "a timeout blames nobody": (
        [failed(300, "TP0", "Prefill bootstrap", BOOTSTRAPPING)],
        ("transfer_failure", None),
    ),
    "a cancellation is no failure": (
        [failed(1, "TP0", "Prefill bootstrap", "Aborted by AbortReq.")],
        UNKNOWN,
    ),
    "decode repeats prefill's reason": (
        [failed(1, "TP0", "Decode transfer", WRITE), failed(1, "TP3", "Prefill transfer", WRITE)],
        ("transfer_failure", "TP3"),
    ),
    "all writes fail, and decode's log is missing": (
        [failed(1, "TP0", "Prefill transfer", WRITE) + failed(1, "TP1", "Prefill transfer", WRITE)],
        ("transfer_failure", None),
    ),
    "a failed write is decode's crash": (
        [failed(1, "TP3", "Prefill transfer", WRITE), crash(2, "TP1")],
        ("crash", "TP1"),
    ),
    "prefill's heartbeat stops": (
        [sglang(9, "TP0", "Lost connection with prefill instance (bootstrap_addr: pf-0:8998)")],
        ("peer_died", "pf-0"),
    ),
    # Queues
    "prefill is overloaded, and fills decode": (
        [growing(prefill_batch, "queued"), growing(decode_batch, "prealloc", usage=0.9, held=0.8)],
        ("overload", "prefill"),
    ),
    "requests time out behind a full decode": (
        [growing(decode_batch, "prealloc"), failed(50, "TP0", "Prefill bootstrap", BOOTSTRAPPING)],
        ("overload", "decode"),
    ),
    "Dynamo's log, which names no rank": (
        [re.sub(r"\[(\S+) (\S+) TP0\]", r"\1T\2.5Z  INFO a.b:", growing(decode_batch, "prealloc"))],
        ("overload", "decode"),
    ),
    "a queue that drained": ([growing(decode_batch, "prealloc") + decode_batch(70)], UNKNOWN),
    "a queue that grew, and then a stall": ([growing(decode_batch, "prealloc") + STALLED], UNKNOWN),
    "nothing is admitted": ([loads(0, prealloc=2)] * 2, ("admission_deadlock", "decode")),
    "one look is not enough": ([loads(0, prealloc=2)], UNKNOWN),
    "a retracted request waits behind transfers": (
        [loads(0, transfer=3, retracted=1)] * 2,
        ("admission_deadlock", "decode"),
    ),
    "transfers never end": ([loads(0, transfer=3)] * 2, ("transfer_failure", None)),
    "vLLM's reads never end": (
        [statistics(0, 9, 0, 2, FETCHING) + statistics(10, 0, 0, 2, FETCHING)],
        ("transfer_failure", None),
    ),
    "tokens are still counted": ([scrape(0, 3, 100), scrape(0, 4, 900)], UNKNOWN),
    "scrapes show an overload": ([scrape(9, 20, 100) + scrape(9, 90, 900)], ("overload", None)),
    "memory is held with no request": ([scrape(0, 0, 100, usage=0.2)] * 2, ("leak", None)),
    "an idle vLLM": ([statistics(0, 9, 1, 0) + statistics(10, 0, 0, 0)], UNKNOWN),
    "a prompt quotes an error": (
        [sglang(1, "", "Receive: obj=GenerateReqInput(text='CUDA error: misaligned address')")],
        UNKNOWN,
    ),
}


@pytest.mark.parametrize("name", HANGS)
def test_the_category_and_the_suspect(name, tmp_path):
    texts, expected = HANGS[name]
    for index, text in enumerate(texts):
        (tmp_path / f"{index}.txt").write_text(text)
    result = pdsim.triage(tmp_path)
    assert (result.category, result.suspect) == expected, result.summary
