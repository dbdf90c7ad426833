"""The lines that mean something, and what each can tell. To teach triage a line, add it here.

The first sign that fits a line is taken, so the more particular come first.
"""

import re
from typing import Literal, NamedTuple

from pdsim.core.keys import Role

Nature = Literal[
    "crash",  # a rank's own fatal error
    "leak",
    "mismatch",  # proof that ranks issued different collectives
    "death",  # a process went away
    "transfer",  # a transfer or a handshake really failed
    "expiry",  # a request waited too long for the other side, for whatever reason
    "refusal",  # a request was failed for lack of memory
    "wait",  # a rank or a server has stopped making progress
    "echo",  # follows from another rank's trouble
    "error",  # not fatal, and of no known kind
    "note",  # no error
]


class Sign(NamedTuple):
    kind: str
    nature: Nature
    meaning: str
    marks: tuple[str, ...] = ()  # the line holds one of these
    pattern: str = ""  # and fits this, whose named groups are kept
    detail: str = ""  # likewise, but it need not fit
    side: Role | None = None  # the only one on which it can arise


_HOST = r"\[?(?P<host>[\w.:%-]{1,253}?)\]?:\d+\b(?![:.]\w|\])"
_WAITED = r"after (?P<waited_s>\d{1,9})"
_GROUP = r"\[PG (?:ID \d+ PG GUID )?(?P<group>[^\]]{1,80}?) Rank (?P<group_rank>\d{1,9})\]"

SIGNS = (
    # SGLang's transfers
    Sign("aborted", "note", "the request was cancelled",
         ("Aborted by AbortReq", "Aborted by decode-side", "Aborted by a requested abort")),
    Sign("other_rank_failed", "echo", "another rank failed the request",
         ("unknown reason from another rank",)),
    Sign("prefill_failed", "echo", "prefill reported a failure, so prefill was alive",
         ("Failed to get kvcache from prefill",)),
    Sign("session_denied", "echo", "the session is on the deny list, so no write was tried",
         ("Decode instance could be dead",), detail=f"session {_HOST}", side="prefill"),
    Sign("bootstrap_timeout", "expiry", "no destinations came from decode",
         ("in KVPoll.Bootstrapping",), detail=_WAITED),
    Sign("waiting_timeout", "expiry", "the transfer never ended",
         ("in KVPoll.WaitingForInput", "Timed out waiting for prefill completion",
          "without a push completion"), detail=_WAITED, side="decode"),
    # Each of these stands above a request's own line, which a paste may lack.
    Sign("timeout_advice", "echo", "requests timed out, and SGLang advises a longer timeout",
         ("Some requests timed out when bootstrapping", "Some requests fail to receive KV")),
    Sign("write_failed", "transfer", "a write to decode really failed",
         ("Failed to send kv chunk", "Failed to send state components", "Failed to send aux"),
         detail=f" to {_HOST}", side="prefill"),
    Sign("write_failed", "transfer", "a write to decode really failed",
         ("Session ", "Transfer to session "),
         rf"[Ss]ession {_HOST} (?:failed\.|did not complete)", side="prefill"),
    Sign("write_failed", "transfer", "a write to decode really failed",
         ("NIXL transport error for room", "NIXL transfer failed: ", "Transfer worker failed",
          "Unexpected transfer worker error"), detail=r"for room (?P<room>\d+)", side="prefill"),
    Sign("prefill_lost", "death", "decode's heartbeat to prefill failed",
         ("connection with prefill instance", "is healthy before, but now it is down"),
         detail=f"bootstrap_addr: {_HOST}", side="decode"),
    Sign("lookup_failed", "transfer", "decode could not ask prefill's bootstrap server for a route",
         ("Could not fetch bootstrap info", "Could not fetch prefill parallel info",
          "Error fetching prefill", "Failed to get prefill", "Error querying dp_ranks",
          "Failed to connect to bootstrap server"), side="decode"),
    Sign("not_registered", "transfer", "prefill could not register with its bootstrap server",
         ("ailed to register to bootstrap server",), side="prefill"),
    Sign("sides_differ", "transfer", "the two sides' settings or versions do not fit each other",
         ("Transfer backend mismatch", "No common PD wire version", "Rejecting transfers to decode",
          "compatibility hash mismatch", "Rejected NIXL peer")),
    Sign("wrong_kv", "transfer", "what arrived was not this request's",
         ("Context corruption detected", "KV checksum mismatch")),
    Sign("release_unacknowledged", "expiry", "decode freed pages that prefill may still write to",
         ("Deferred KV release for room",), r"room (?P<room>\d+) timed out", side="decode"),
    Sign("request_failed", "transfer", "a request's handshake or transfer failed",
         (" failed for request rank=",)),
    Sign("transport_error", "transfer", "the transfer library reported a failure",
         ("Process failed for slice", "transport retry counter exceeded",
          "Sync batch data transfer", "Failed to open segment", "NIXL_ERR_",
          "Failed to modify QP", "Session::writeBody failed", "Session::readBody failed")),
    Sign("out_of_pages", "refusal", "the last running request found no page, and was failed",
         ("Out of memory even after retracting",)),
    Sign("retraction", "note", "the pool was full, so requests were retracted",
         ("KV cache pool is full", "Decode out of memory happened")),
    Sign("prompt_refused", "note", "a prompt was too long for this side",
         ("exceeds the maximum allowed length", "exceeds the maximum number of tokens")),
    # vLLM's transfers
    Sign("read_failed", "transfer", "a NIXL handshake or transfer really failed",
         ("NIXL transfer failure", "NIXL lost the connection")),
    Sign("read_failed", "transfer", "a NIXL handshake or transfer really failed",
         ("Handshake with ",), r"Handshake with \S+ failed"),
    Sign("write_failed", "transfer", "a write to decode really failed",
         ("Sending to ",), rf"^Sending to {_HOST} failed \(", side="prefill"),
    Sign("pull_failed", "transfer", "a request for KV came back as failed",
         ("pulling kv_caches for",), "failed", side="decode"),
    Sign("load_failed", "echo", "the scheduler acted on a failed transfer",
         ("KV load failure", "Skipping KV post-processing for failed"), side="decode"),
    Sign("late_read", "transfer", "blocks were wanted after their lease had run out",
         ("Potentially invalid KV blocks", "whose lease ran out before the read",
          "were pulled after their KV expired", "expired before sending on P side")),
    Sign("lease_expired", "expiry", "nobody read these blocks in time",
         ("Releasing expired KV blocks", "Freeing its blocks on the producer"), side="prefill"),
    # Memory
    Sign("slot_leak", "leak", "request slots are unaccounted for",
         ("req_to_token_pool memory leak detected",)),
    Sign("kv_leak", "leak", "KV memory is unaccounted for", ("leak detected", "Leak Detected")),
    # Collectives
    Sign("size_mismatch", "mismatch", "ranks gave one Gloo collective different sizes",
         ("op.preamble.length <= op.nbytes",), detail=r"\b(?P<sent>\d+) vs (?P<expected>\d+)"),
    Sign("call_mismatch", "mismatch", "ranks issued different collectives",
         ("Detected mismatch between collectives", "Input/output mismatch in the collective")),
    Sign("call_mismatch", "mismatch", "ranks issued different collectives",
         ("Collective sequence number",), r"number: \d+ has errors"),
    Sign("culprit_ranks", "note", "the flight recorder's analyser names these ranks",
         ("Culprit rank",), r"(?P<ranks>Culprit rank.*)"),
    Sign("not_joined", "wait", "not every rank joined a collective",
         ("Not all ranks joining collective",)),
    Sign("missing_ranks", "note", "these ranks did not join",
         ("missing ranks:",), r"missing ranks: (?P<ranks>[\[{(][\d, ]*)"),
    Sign("nccl_timeout", "wait", "this rank waited in an NCCL call until its timeout",
         ("collective operation timeout",),
         r"(?:\[Rank (?P<group_rank>\d{1,9})\].{0,80}?)?WorkNCCL\(SeqNum=(?P<sequence>\d+), "
         r"OpType=(?P<operation>\w+)(?:, NumelIn=(?P<size>\d+))?"),
    Sign("nccl_progress", "note", "how far this rank had come in one group",
         ("ast enqueued",),
         _GROUP + r".*ast enqueued (?:NCCL )?work: (?P<enqueued>\d{1,18}), "
         r"last completed (?:NCCL )?work: (?P<completed>-?\d{1,18})"),
    Sign("peer_closed", "death", "a peer of a collective went away",
         ("Connection closed by peer", "Connection reset by peer"),
         r"gloo|Connection closed by peer \[", rf"(?:by peer|[Rr]ead error|writev?) {_HOST}"),
    Sign("peer_closed", "death", "a peer of a collective went away",
         ("remote process exited", "Connection closed by remote peer", "ncclRemoteError",
          "DistNetworkError")),
    Sign("gloo_timeout", "wait", "this rank waited in a Gloo call until its timeout",
         ("Timed out waiting",), r"waiting \d+ms for (?:recv|send)"),
    Sign("expert_timeout", "wait", "this rank waited for other ranks' tokens in DeepEP",
         ("DeepEP",), r"DeepEP.{0,40}(?i:timeout)"),
    Sign("shutting_down", "echo", "the server is going down after an earlier failure",
         ("SIGQUIT received", "Received sigquit", "EngineDeadError", "Worker failed with error",
          "Engine core initialization failed", "WorkerProc initialization failed",
          "NCCL communicator was aborted", "Executor failed.", "RuntimeError: cancelled",
          "engine core exited unexpectedly", "Engine core proc", "Context was terminated")),
    # Stalls
    Sign("slow_step", "wait", "a soft watchdog saw no progress",
         ("atchdog timeout (",), r"soft=True"),
    Sign("watchdog", "wait", "this rank held a batch, and finished no step in time",
         ("atchdog timeout (",), detail=r"timeout=(?P<waited_s>\d{1,9})"),
    Sign("held_batch", "wait", "the watchdog listed the batch that it held",
         (".reqs=[",), r"cur_batch"),
    Sign("no_stack", "note", "py-spy could not dump this rank", ("Pyspy failed",)),
    Sign("unhealthy", "wait", "no output left the server",
         ("Health check failed. Server couldn't",)),
    Sign("workers_silent", "wait", "this process waited for a worker, or for its engine",
         ("No available shared memory broadcast block",)),
    Sign("rpc_timeout", "wait", "the engine gave up waiting for its workers",
         ("RPC call to ",), r"timed out"),
    # Deaths
    Sign("process_died", "death", "a process ended without an error of its own",
         ("crashed with exit code",),
         r"Subprocess (?P<process>\S+) \(pid=(?P<pid>\d+)\).* exit code (?P<code>-?\d+)"),
    Sign("process_died", "death", "a process ended without an error of its own",
         ("died unexpectedly", "scheduler is dead", "Out of memory: Killed process"),
         detail=r"Worker proc (?P<process>\S+)|Killed process (?P<pid>\d+)"),
    Sign("process_died", "death", "a process ended without an error of its own",
         ("Child process unexpectedly failed",),  # said of a compiler's failure too, but not killed
         r"exit ?code[= ](?P<code>9|11)\b(?:.*pid=(?P<pid>\d+))?"),
    Sign("stopped", "note", "the server was told to stop",
         ("SIGTERM received", "KeyboardInterrupt")),
    Sign("device_error", "crash", "the GPU reported an error",
         ("CUDA error: ", "CUDA out of memory", "HIP error: ", "HIP out of memory"),
         r"(?P<error>(?:CUDA|HIP) (?:error: [a-z -]{1,60}|out of memory))"),
    Sign("aborted_process", "death", "the process aborted", ("Fatal Python error: Abort",)),
    Sign("fatal_signal", "crash", "the process died of a signal", ("Fatal Python error: ",)),
    Sign("fatal_signal", "crash", "the process died of a signal",
         ("] Caught signal ", "Segfault encountered"), r"Caught signal (?:4|7|8|11) |Segfault"),
    # Tracebacks that hold none of the above
    Sign("exception", "crash", "it raised an error of its own"),
    Sign("transfer_exception", "transfer", "the code that moves KV raised an error"),
    Sign("collective_error", "error", "a collective failed here, which any of its ranks may cause"),
    Sign("cut_traceback", "error", "a traceback whose last line is not in the file"),
    Sign("other_exception", "error", "an exception outside the schedulers and workers"),
    # Nor this, but for its level
    Sign("logged_error", "error", "it was logged as an error"),
)  # fmt: skip

BY_KIND = {sign.kind: sign for sign in SIGNS}
_MARKED = tuple((mark, sign) for sign in SIGNS for mark in sign.marks)
_REQUEST = re.compile(r"\b(Prefill|Decode) \w+ failed for request rank=")
_ROOM = re.compile(r"bootstrap_room[=:] ?(\d{1,24})")
_RID = re.compile(r"rid='?([\w-]{1,64})")
_SEARCHED_CHARACTERS = 2_000  # beyond these, a line holds a prompt or a dump of state
_MOST_RIDS = 64


class Seen(NamedTuple):
    sign: Sign
    fields: dict[str, str]
    role: Role | None


def recognise(message: str) -> Seen | None:
    head = message[:_SEARCHED_CHARACTERS]
    for mark, sign in _MARKED:
        if mark in head and (match := re.search(sign.pattern, head)):
            break
    else:
        return None
    groups = match.groupdict()
    if sign.detail and (detail := re.search(sign.detail, head)):
        groups |= detail.groupdict()
    fields = {name: value for name, value in groups.items() if value}
    role = sign.side
    if request := _REQUEST.search(head):
        role = "prefill" if request[1] == "Prefill" else "decode"
        if sign.side == "prefill" and role == "decode":  # it repeats the reason that it was sent
            sign = BY_KIND["prefill_failed"]
    if room := _ROOM.search(head):
        fields["room"] = room[1]
    if sign.kind == "held_batch":
        # A list that was not cut short ends in a full stop, and so begins no longer one.
        end = ["."] if ")]" in message[-_SEARCHED_CHARACTERS:] else []
        fields["requests"] = " ".join([*_RID.findall(message), *end][:_MOST_RIDS])
    return Seen(sign, fields, role)
