"""The patch API: `Patch`, the parts of the engine that it may change, and the data they handle."""

from msgspec.structs import replace

from pdsim.core.batch import Batch, Output, PageCopy, Row, Turn
from pdsim.core.events import Acquired, Released
from pdsim.core.keys import ROLES, Role, ns_from_s
from pdsim.core.life_cycle import Queue
from pdsim.core.messages import (
    Abort,
    Address,
    Ballot,
    Cancel,
    Control,
    Destinations,
    Generate,
    HeadSlice,
    Heartbeat,
    Inquire,
    KVPoll,
    Lease,
    LegEnded,
    Message,
    Note,
    Notification,
    Status,
)
from pdsim.core.metadata import Metadata
from pdsim.core.pages import Pages, cut, page_count, pages_for
from pdsim.core.placement import Placement
from pdsim.core.ports import REFUSED, SILENT, KVWrite, Lock
from pdsim.core.queues import (
    DECODE_DONE,
    DECODE_FINISHING,
    DECODE_PREALLOC,
    DECODE_QUARANTINE,
    DECODE_RETRACTED,
    DECODE_RUNNING,
    DECODE_TRANSFER,
    DECODE_WAITING,
    PREFILL_BOOTSTRAP,
    PREFILL_DONE,
    PREFILL_FORWARD,
    PREFILL_INFLIGHT,
    PREFILL_QUARANTINE,
    PREFILL_WAITING,
)
from pdsim.core.request import sample_of
from pdsim.engine.batcher import PrefillBatcher
from pdsim.engine.courier import Courier
from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.decode_memory import DecodeMemory
from pdsim.engine.kv_memory import KVMemory
from pdsim.engine.parts import TransferPair
from pdsim.engine.pipeline import PipelineScheduler
from pdsim.engine.policy import Policy
from pdsim.engine.pools import PagePool, SlotPool
from pdsim.engine.prefill import PrefillScheduler
from pdsim.engine.pull_router import PullRouter
from pdsim.engine.recompute import RecomputingScheduler
from pdsim.engine.req import DecodeReq, PrefillReq, Req
from pdsim.engine.router import Router
from pdsim.engine.scheduler import Flight, Scheduler
from pdsim.engine.transfer.ends import DecodeEnd, PrefillEnd
from pdsim.engine.transfer.pull_holder import Hold, KVHolder
from pdsim.engine.transfer.pull_reader import KVReader, Read
from pdsim.engine.transfer.push_receiver import KVReceiver, Transfer
from pdsim.engine.transfer.push_sender import Chunk, KVSender, Room
from pdsim.features.adapters import Adapters
from pdsim.features.host_tier import HostLoad, HostTier, HostWrite
from pdsim.features.hybrid_memory import HybridMemory
from pdsim.features.priorities import Priorities
from pdsim.features.speculation import Speculation
from pdsim.patches.patch import Patch
from pdsim.scenario.topology import kv_heads_of

__all__ = [
    "DECODE_DONE",
    "DECODE_FINISHING",
    "DECODE_PREALLOC",
    "DECODE_QUARANTINE",
    "DECODE_RETRACTED",
    "DECODE_RUNNING",
    "DECODE_TRANSFER",
    "DECODE_WAITING",
    "PREFILL_BOOTSTRAP",
    "PREFILL_DONE",
    "PREFILL_FORWARD",
    "PREFILL_INFLIGHT",
    "PREFILL_QUARANTINE",
    "PREFILL_WAITING",
    "REFUSED",
    "ROLES",
    "SILENT",
    "Abort",
    "Acquired",
    "Adapters",
    "Address",
    "Ballot",
    "Batch",
    "Cancel",
    "Chunk",
    "Control",
    "Courier",
    "DecodeEnd",
    "DecodeMemory",
    "DecodeReq",
    "DecodeScheduler",
    "Destinations",
    "Flight",
    "Generate",
    "HeadSlice",
    "Heartbeat",
    "Hold",
    "HostLoad",
    "HostTier",
    "HostWrite",
    "HybridMemory",
    "Inquire",
    "KVHolder",
    "KVMemory",
    "KVPoll",
    "KVReader",
    "KVReceiver",
    "KVSender",
    "KVWrite",
    "Lease",
    "LegEnded",
    "Lock",
    "Message",
    "Metadata",
    "Note",
    "Notification",
    "Output",
    "PageCopy",
    "PagePool",
    "Pages",
    "Patch",
    "PipelineScheduler",
    "Placement",
    "Policy",
    "PrefillBatcher",
    "PrefillEnd",
    "PrefillReq",
    "PrefillScheduler",
    "Priorities",
    "PullRouter",
    "Queue",
    "Read",
    "RecomputingScheduler",
    "Released",
    "Req",
    "Role",
    "Room",
    "Router",
    "Row",
    "Scheduler",
    "SlotPool",
    "Speculation",
    "Status",
    "Transfer",
    "TransferPair",
    "Turn",
    "cut",
    "kv_heads_of",
    "ns_from_s",
    "page_count",
    "pages_for",
    "replace",
    "sample_of",
]
