"""The life cycles of pdsim's own engine, whose queues and stages have SGLang's names."""

from dataclasses import replace

from pdsim.core.life_cycle import LifeCycle, Queue, Stage

PREFILL_BOOTSTRAP = "prefill.bootstrap"
PREFILL_WAITING = "prefill.waiting"
PREFILL_FORWARD = "prefill.forward"
PREFILL_INFLIGHT = "prefill.inflight"
PREFILL_QUARANTINE = "prefill.quarantine"
PREFILL_DONE = "prefill.done"
DECODE_PREALLOC = "decode.prealloc"
DECODE_TRANSFER = "decode.transfer"
DECODE_WAITING = "decode.waiting"
DECODE_RUNNING = "decode.running"
DECODE_FINISHING = "decode.finishing"
DECODE_RETRACTED = "decode.retracted"
DECODE_QUARANTINE = "decode.quarantine"
DECODE_DONE = "decode.done"

PUSH = LifeCycle(
    queues=(
        Queue(
            PREFILL_BOOTSTRAP,
            "It waits for decode to say where its KV should go.",
            (PREFILL_WAITING, PREFILL_DONE),
            is_entry=True,
            is_unbounded=True,
            is_abortable=True,
        ),
        Queue(
            PREFILL_WAITING,
            "It holds a metadata slot, and waits for a place in a batch.",
            (PREFILL_FORWARD, PREFILL_DONE),
            is_unbounded=True,
            is_abortable=True,
        ),
        Queue(
            PREFILL_FORWARD,
            "Its chunks are computed, and whole pages are sent after each.",
            (PREFILL_INFLIGHT, PREFILL_QUARANTINE),
            is_abortable=True,
        ),
        Queue(
            PREFILL_INFLIGHT,
            "Its last chunk and its metadata are being written.",
            (PREFILL_QUARANTINE, PREFILL_DONE),
            is_abortable=True,
        ),
        Queue(
            PREFILL_QUARANTINE,
            "It ended early, and keeps its pages until no pass or write uses them.",
            (PREFILL_DONE,),
            is_rare=True,
        ),
        Queue(PREFILL_DONE, "The rank has forgotten it."),
        Queue(
            DECODE_PREALLOC,
            "It waits for the routes to prefill, and then for memory.",
            (DECODE_TRANSFER, DECODE_DONE),
            is_entry=True,
            is_unbounded=True,
            is_abortable=True,
        ),
        Queue(
            DECODE_TRANSFER,
            "It holds pages and a metadata slot, and waits for prefill to fill them.",
            (DECODE_WAITING, DECODE_QUARANTINE),
            is_abortable=True,
        ),
        Queue(
            DECODE_WAITING,
            "It has its KV, and waits for a place in the running batch.",
            (DECODE_RUNNING, DECODE_DONE),
            is_abortable=True,
        ),
        Queue(
            DECODE_RUNNING,
            "It streams tokens.",
            (DECODE_FINISHING, DECODE_RETRACTED, DECODE_DONE),
            is_abortable=True,
        ),
        Queue(
            DECODE_FINISHING,
            "It has ended, but an overlapped step still writes to its pages.",
            (DECODE_DONE,),
        ),
        Queue(
            DECODE_RETRACTED,
            "Memory ran short, so its KV is in host memory.",
            (DECODE_WAITING, DECODE_DONE),
            is_abortable=True,
            is_retraction=True,
            is_rare=True,
        ),
        Queue(
            DECODE_QUARANTINE,
            "It ended early, and keeps its pages until prefill can no longer write to them.",
            (DECODE_DONE,),
            is_rare=True,
        ),
        Queue(DECODE_DONE, "The rank has forgotten it."),
    ),
    stages=(
        Stage("prefill_prepare", "prefill", PREFILL_BOOTSTRAP),
        Stage("prefill_bootstrap", "prefill", PREFILL_WAITING),
        Stage("prefill_waiting", "prefill", PREFILL_FORWARD),
        Stage("prefill_forward", "prefill", PREFILL_INFLIGHT),
        Stage("prefill_transfer_kv_cache", "prefill", PREFILL_DONE, PREFILL_INFLIGHT),
        Stage("decode_prepare", "decode", DECODE_PREALLOC),
        Stage("decode_bootstrap", "decode", DECODE_TRANSFER),
        Stage("decode_transferred", "decode", DECODE_WAITING),
        Stage("decode_waiting", "decode", DECODE_RUNNING),
    ),
    ttft_path={
        "decode_prepare": "decode_prepare",
        "decode_bootstrap": "decode_bootstrap",
        "prefill_bootstrap": "prefill_bootstrap",
        "prefill_waiting": "prefill_waiting",
        "prefill_forward": "prefill_forward",
        "prefill_transfer_kv_cache": "decode_transferred",
        "decode_waiting": None,
    },
    timers={
        "bootstrap": "Prefill waits for decode to allocate.",
        "waiting": "Decode waits for routes, and then for the KV.",
    },
    messages={
        "destinations": "prefill",
        "status": "decode",
        "cancel": "prefill",
        "abort": None,
        "control": None,
    },
    rare_points=(
        "cache_evicted",
        "cache_flushed",
        "cancel_during_write",
        "cancel_repeated",
        "decode_pool_full",
        "decode_rows_full",
        "destinations_before_request",
        "first_token_rejected",
        "heartbeat_lost",
        "lookup_failed",
        "orphan_room_expired",
        "prefill_found_dead",
        "prefill_pool_full",
        "prefill_slots_full",
        "resumed",
        "socket_full",
        "status_before_metadata",
        "write_failed",
        "write_timed_out",
    ),
    handed_over="prefill_transfer_kv_cache",
    collected="decode_transferred",
    last_chunk_queue=PREFILL_INFLIGHT,
)

# One rank does both phases. A request only passes through `bootstrap` and `inflight`, so that
# their stages have an end.
_COLOCATED_MOVES = {
    PREFILL_WAITING: (PREFILL_FORWARD, DECODE_DONE),
    PREFILL_FORWARD: (PREFILL_INFLIGHT, DECODE_FINISHING, DECODE_DONE),
    PREFILL_INFLIGHT: (DECODE_RUNNING, DECODE_DONE),
}
COLOCATED = replace(
    PUSH,
    queues=tuple(
        replace(
            queue,
            leads_to=_COLOCATED_MOVES.get(queue.name, queue.leads_to),
            is_rare=queue.is_retraction,
        )
        for queue in PUSH.queues
    ),
    timers={},
    messages={"abort": None, "control": None},
    rare_points=(
        "cache_evicted",
        "cache_flushed",
        "first_token_rejected",
        "prefill_pool_full",
        "resumed",
    ),
)

_PULL_MEANINGS = {
    PREFILL_BOOTSTRAP: "It waits for a metadata slot.",
    PREFILL_FORWARD: "Its chunks are computed.",
    PREFILL_INFLIGHT: "It keeps its pages under a lease, until decode has read them.",
    PREFILL_QUARANTINE: "It ended early, and keeps its pages until no pass uses them.",
    DECODE_TRANSFER: "It holds pages and a metadata slot, and reads prefill's into them.",
    DECODE_QUARANTINE: "It ended early, and keeps its pages until its reads have ended.",
}
_OF_PUSH_ALONE = (
    "cancel_during_write",
    "cancel_repeated",
    "destinations_before_request",
    "orphan_room_expired",
    "status_before_metadata",
    "write_failed",
    "write_timed_out",
)

# Prefill runs first, and decode reads. The queues and stages are the same, in another order.
PULL = replace(
    PUSH,
    queues=tuple(replace(q, meaning=_PULL_MEANINGS.get(q.name, q.meaning)) for q in PUSH.queues),
    ttft_path={
        "prefill_prepare": "prefill_prepare",
        "prefill_bootstrap": "prefill_bootstrap",
        "prefill_waiting": "prefill_waiting",
        "prefill_forward": "prefill_forward",
        "decode_prepare": "decode_prepare",
        "decode_bootstrap": "decode_bootstrap",
        "decode_transferred": "decode_transferred",
        "decode_waiting": None,
    },
    timers={
        "lease": "Prefill waits for decode to read, or to renew the lease.",
        "waiting": "Decode waits for routes, and then for its reads.",
    },
    renewed_after={"lease": "decode_prepare"},
    messages={"heartbeat": "prefill", "notification": "prefill", "abort": None, "control": None},
    rare_points=(
        *(point for point in PUSH.rare_points if point not in _OF_PUSH_ALONE),
        "lease_cancelled_during_read",
        "lease_found_gone",
        "lease_lost_and_recomputed",
        "lease_read_failed",
        "lease_read_timed_out",
        "lease_renewed",
        "lease_revoked",
        "lease_unclaimed",
    ),
    handed_over=None,  # a lease ends alike whether or not the read succeeded
    last_chunk_queue=None,
)

# The columns of stored results, which every release keeps.
STAGES = tuple(stage.name for stage in PUSH.stages)
