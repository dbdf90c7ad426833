"""The patch API: `Patch`, and the parts of the engine that a patch may change."""

from pdsim.core.messages import KVPoll, Note
from pdsim.engine.batcher import PrefillBatcher
from pdsim.engine.courier import Courier
from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.memory import DecodeMemory
from pdsim.engine.pipeline import PipelineScheduler
from pdsim.engine.policy import Policy
from pdsim.engine.pools import PagePool, SlotPool
from pdsim.engine.prefill import PrefillScheduler
from pdsim.engine.receiver import KVReceiver
from pdsim.engine.req import DecodeReq, PrefillReq
from pdsim.engine.router import Router
from pdsim.engine.scheduler import Scheduler
from pdsim.engine.sender import KVSender
from pdsim.patches.patch import Patch

__all__ = [
    "Courier",
    "DecodeMemory",
    "DecodeReq",
    "DecodeScheduler",
    "KVPoll",
    "KVReceiver",
    "KVSender",
    "Note",
    "PagePool",
    "Patch",
    "PipelineScheduler",
    "Policy",
    "PrefillBatcher",
    "PrefillReq",
    "PrefillScheduler",
    "Router",
    "Scheduler",
    "SlotPool",
]
