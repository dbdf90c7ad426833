"""Writes lines as the engines do, for the tests of triage's rules."""

from datetime import datetime, timedelta

LOOP = "event_loop_overlap_disagg_decode"


def stamp(at_s):
    return f"{datetime(2026, 3, 9, 3) + timedelta(seconds=at_s):%Y-%m-%d %H:%M:%S}"


def sglang(at_s, rank, message):
    return f"[{stamp(at_s)}{' ' * bool(rank)}{rank}] {message}\n"


def decode_batch(at_s, rank="TP0", running=8, prealloc=0, transfer=0, usage=0.3, held=0.0):
    return sglang(
        at_s,
        rank,
        f"Decode batch, #running-req: {running}, #token: 9, token usage: {usage}, "
        f"pre-allocated usage: {held}, #prealloc-req: {prealloc}, #transfer-req: {transfer}, "
        "#retracted-req: 0, gen throughput (token/s): 90.0, #queue-req: 0",
    )


def prefill_batch(at_s, rank="TP0", tokens=64, queued=0, bootstrap=0):
    return sglang(
        at_s,
        rank,
        f"Prefill batch, #new-seq: 1, #new-token: {tokens}, #cached-token: 0, token usage: 0.1, "
        f"#running-req: 0, #queue-req: {queued}, #bootstrap-req: {bootstrap}, #inflight-req: 0",
    )


def traceback(error, *functions):
    frames = (f'  File "/s/sglang/srt/a.py", line 1, in {name}\n    x()\n' for name in functions)
    return f"Traceback (most recent call last):\n{''.join(frames)}{error}\n"


def crash(at_s, rank, error="KeyError: 7"):
    return sglang(at_s, rank, f"Scheduler hit an exception: {traceback(error, LOOP, 'step')}")


def failed(at_s, rank, stage, reason, room=5):
    return sglang(
        at_s,
        rank,
        f"{stage} failed for request rank=0 req.rid='r' req.bootstrap_room={room} with exception "
        f"KVTransferError(bootstrap_room={room}): {reason}",
    )


def watchdog(at_s, rank, soft=False):
    return sglang(
        at_s, rank, f"Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft={soft})"
    )


def dump(title, *frames, pid=None):
    """A frame is `function path`, or a function of the engine's own."""
    rows = [(*frame.split(), "sglang/srt/a.py")[:2] for frame in frames]
    pid = pid or 100 + int("".join(filter(str.isdigit, title)) or 0)
    body = "".join(f"    {function} ({path}:1)\n" for function, path in rows)
    other = f'Thread {pid + 500} (idle): "Thread-1"\n    recv (zmq/sugar/socket.py:1)\n'
    return f'Process {pid}: {title}\n\nThread {pid} (idle): "MainThread"\n{body}{other}\n'


def nccl(rank, sequence=9, operation="ALLREDUCE", size=64, enqueued=None, group=3):
    head = f"[rank{rank}]:[E309 03:20:00.1 ProcessGroupNCCL.cpp:1]"
    progress = (
        f"{head} [PG ID 2 PG GUID {group} Rank {rank}] last enqueued work: {enqueued or sequence}, "
        f"last completed work: {sequence - 1}\n"
    )
    timeout = (
        f"{head} [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum="
        f"{sequence}, OpType={operation}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000)\n"
    )
    return progress if enqueued else timeout + progress


def vllm(at_s, process, message):
    head = f"({process} pid={100 + sum(map(ord, process))}) INFO {stamp(at_s)[5:]} [a.py:1] "
    return "".join(f"{head}{line}\n" for line in message.splitlines())


def statistics(at_s, tokens_per_s, running, waiting, more=""):
    return vllm(
        at_s,
        "APIServer",
        f"Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: "
        f"{tokens_per_s:.1f} tokens/s, Running: {running} reqs, Waiting: {waiting} reqs, {more}"
        "GPU KV cache usage: 5.0%",
    )


def scrape(running, waiting, tokens, usage=0.0):
    values = {
        "num_requests_running": running,
        "num_requests_waiting": waiting,
        "generation_tokens_total": tokens,
        "kv_cache_usage_perc": usage,
    }
    return "".join(f'vllm:{name}{{engine="0"}} {float(n)}\n' for name, n in values.items())
