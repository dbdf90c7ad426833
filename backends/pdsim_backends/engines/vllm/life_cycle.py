"""Where a request can stand in vLLM, as its scheduler's own statuses tell it."""

from pdsim.core.life_cycle import LifeCycle, Queue, Stage

PREFILL_LEASED = "prefill.leased"
DECODE_DRAINING = "decode.draining"
READ_FAILED, HEARTBEAT_SENT, HANDSHAKE = "read_failed", "lease_heartbeat", "handshake"
LEASE_EXPIRED, ABORT_POINT = "lease_expired", "abort_in."


def _queue(name: str, meaning: str, others: str, **flags: bool) -> Queue:
    role = name.partition(".")[0]
    leads_to = tuple(f"{role}.{each}" for each in (*others.split(), "done"))
    return Queue(name, meaning, leads_to, is_abortable=name != DECODE_DRAINING, **flags)


_QUEUES = (
    _queue(
        "prefill.waiting",
        "It waits for blocks and a place in a batch.",
        "running",
        is_entry=True,
        is_unbounded=True,
    ),
    _queue("prefill.running", "Its chunks are computed.", "leased preempted"),
    _queue(
        "prefill.preempted",
        "Blocks ran short, so it starts again.",
        "running leased",
        is_retraction=True,
        is_rare=True,
    ),
    _queue(PREFILL_LEASED, "It keeps its blocks until they are read, or its lease ends.", ""),
    Queue("prefill.done", "The engine has forgotten it."),
    _queue(
        "decode.waiting",
        "It waits for blocks to read into, or for a place in a batch.",
        "loading running draining",
        is_entry=True,
        is_unbounded=True,
    ),
    _queue(
        "decode.loading",
        "It holds blocks, and reads prefill's into them.",
        "waiting running preempted draining",
    ),
    _queue("decode.running", "It streams tokens.", "preempted"),
    _queue(
        "decode.preempted",
        "Blocks ran short, so decode computes its KV anew.",
        "running loading",
        is_retraction=True,
        is_rare=True,
    ),
    _queue(DECODE_DRAINING, "It has ended, and keeps blocks until its read has.", "", is_rare=True),
    Queue("decode.done", "The engine has forgotten it."),
)

LIFE_CYCLE = LifeCycle(
    queues=_QUEUES,
    stages=(
        Stage("prefill_prepare", "prefill", "prefill.waiting"),
        Stage("prefill_waiting", "prefill", "prefill.running"),
        Stage("prefill_forward", "prefill", PREFILL_LEASED),
        Stage("prefill_transfer_kv_cache", "prefill", "prefill.done", PREFILL_LEASED),
        Stage("decode_prepare", "decode", "decode.waiting"),
        Stage("decode_bootstrap", "decode", "decode.loading"),
        Stage("decode_transferred", "decode", "decode.running"),
    ),
    ttft_path={
        "prefill_prepare": "prefill_prepare",
        "prefill_waiting": "prefill_waiting",
        "prefill_forward": "prefill_forward",
        "decode_prepare": "decode_prepare",
        "decode_bootstrap": "decode_bootstrap",
        "decode_transferred": "decode_transferred",
        "decode_waiting": None,
    },
    messages={"heartbeat": "prefill", "notification": "prefill", HANDSHAKE: "prefill"},
    rare_points=(
        HEARTBEAT_SENT,
        LEASE_EXPIRED,
        READ_FAILED,
        *(ABORT_POINT + queue.name for queue in _QUEUES if queue.is_abortable),
    ),
    lists_every_move=False,  # a request may pass through a queue between two looks
)
