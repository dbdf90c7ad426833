"""`pdsim run --backend gpu --kernels`: the calls on the card, with ranks and threads held back.

The verdict comes from the card alone: from the sums that were written, and from the loops that the
watchdog had to end.
"""

import ctypes
import re
from hashlib import blake2b

from pdsim.core.errors import InputError
from pdsim.core.findings import Finding, Wait
from pdsim.protocols.calls import Call
from pdsim.protocols.flashinfer.families import Family, family_of
from pdsim.protocols.flashinfer.source import Source
from pdsim.protocols.flashinfer.sums import Sums
from pdsim.protocols.ops import PACKET_BYTES, WORD_BYTES, number
from pdsim.protocols.results import ProtocolResult
from pdsim.scenario.allreduce import AllReduceScenario
from pdsim_backends.flashinfer.attempts import Lateness, late_ranks, stalled_threads
from pdsim_backends.flashinfer.guard import STALL_NS
from pdsim_backends.flashinfer.ranks import NO_STALL, FlashInferRanks
from pdsim_backends.lamport.driver import CudaError, Gpu

LATE_NS = 1_000_000  # far longer than a call
WATCHDOG_S = 1.0  # past the end of all delays
MOST_CALLS = 200  # a stream's queue is finite, and the host must not block behind a spin
MOST_RANKS = 16  # each needs a hardware queue
_LAUNCH_NS = 200_000  # allowed for the host to queue one kernel
_UNWRITTEN = 0xFFFFFFFF
_FAULTS = (
    "ILLEGAL_ADDRESS",
    "MISALIGNED_ADDRESS",
    "LAUNCH_FAILED",
    "ILLEGAL_INSTRUCTION",
    "ASSERT",
)
PAUSE_PTX = b"""
.version 7.0
.target sm_80
.address_size 64
.visible .entry pause(.param .u64 duration_ns) {
  .reg .b64 %now, %end;
  .reg .pred %early;
  ld.param.u64 %end, [duration_ns];
  mov.u64 %now, %globaltimer;
  add.u64 %end, %end, %now;
$again:
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %early, %now, %end;
  @%early bra $again;
  ret;
}
\0"""


def run_kernels_on_gpu(keys: AllReduceScenario) -> ProtocolResult:
    family = family_of(keys)
    _refuse_what_cannot_run(family)
    late, stalled = late_ranks(family), stalled_threads(family)
    how = (
        f"{len(late)} times with each rank late in turn, and {len(stalled)} times with threads "
        "stalled before each access in turn"
    )
    with Gpu() as gpu:
        name, trial = gpu.name, Trial(gpu, family)
        for lateness in [*late, *stalled]:
            if finding := trial.run(lateness):
                how = f"with {lateness.describe(Source(keys))}"
                break
    launched = ", ".join(str(family.shape(call)) for call in family.calls)
    notes = [
        f"Ran the tree's {keys.kernel_family} kernels on {name}, with ranks as streams, {how}.",
        f"{keys.ranks} ranks, {keys.dtype}, launched as [{launched}] blocks x threads.",
    ]
    if family.uses_multicast:
        notes.append("Each multicast store was made as one store to each rank.")
    if not finding and (keys.schedule or keys.delays):
        notes.append(
            "This does not refute the counterexample. One card cannot be made to delay a store, "
            "tear a packet or part the threads of a warp; `--set token_packets=64` gives a block "
            "two warps."
        )
    digest = blake2b(b"".join(trial.outputs.values()), digest_size=16).hexdigest()
    return ProtocolResult.of("gpu", finding, digest, notes=notes)


def _refuse_what_cannot_run(family: Family) -> None:
    keys = family.keys
    lacking = {
        "patches": keys.patches,
        "checkpoint and restore": any(isinstance(call, str) for call in keys.calls),
        "graphs": any(call.graph for call in family.calls),
        "a second stream": keys.fill_stream or any(call.stream for call in family.calls),
        "a rendezvous beyond the group": keys.rendezvous == "world" and keys.world_size,
        "a query for multicast": keys.multicast_query == "always",
        f"over {MOST_CALLS} calls": len(family.calls) > MOST_CALLS,
        f"over {MOST_RANKS} ranks": keys.ranks > MOST_RANKS,
    }
    for feature, used in lacking.items():
        if used:
            raise InputError(
                f"real kernels do not run on the card with {feature}; use `--backend sim`"
            )


class Trial:
    """Each run starts from a new workspace."""

    def __init__(self, gpu: Gpu, family: Family) -> None:
        self._gpu, self._family, keys = gpu, family, family.keys
        self._ranks = FlashInferRanks(gpu, family)
        self._pause_kernel = gpu.load(PAUSE_PTX, ("pause",))["pause"]
        self._released = ctypes.c_uint32.from_address(self._ranks.released)
        self._sums, self._source = Sums(keys), Source(keys)
        self._launches = [(call, rank) for call in family.calls for rank in range(keys.ranks)]
        self._inputs = [
            gpu.holding(self._sums.input(rank, call.number, call.packets * family.token_packets))
            for call, rank in self._launches
        ]
        self._outputs = [gpu.allocate(self._bytes(call)) for call, _ in self._launches]
        self._reports = gpu.allocate(len(self._launches) * WORD_BYTES)
        self.outputs: dict[tuple[int, int], bytes] = {}  # of the last run, by call and rank

    def run(self, lateness: Lateness) -> Finding | None:
        gpu = self._gpu
        self._released.value = 0
        for (call, _), output in zip(self._launches, self._outputs, strict=True):
            gpu.fill(output, self._bytes(call), _UNWRITTEN, 0)
        gpu.fill(self._reports, len(self._launches) * WORD_BYTES, 0, 0)
        self._ranks.as_allocated()
        try:
            self._watch(self._queue(lateness))
        except CudaError as error:
            if not str(error).endswith(_FAULTS):
                raise
            mechanism = str(error).removeprefix("CUDA_ERROR_").lower().replace("_", " ")
            return Finding(
                verdict="crash", summary=f"the card reports {error}", mechanism=mechanism
            )
        self.outputs = {
            (call.number, rank): gpu.download(output, self._bytes(call))
            for (call, rank), output in zip(self._launches, self._outputs, strict=True)
        }
        hung_call, hang = self._hang()
        findings = self._wrong_sum(before=hung_call), hang
        return next((f for f in findings if f and f.verdict not in self._family.keys.ignore), None)

    def _queue(self, lateness: Lateness) -> int:
        """Gives the time that its delays can add up to."""
        init, ranks = self._family.keys.init, range(self._family.keys.ranks)
        lead_ns = 2 * len(self._launches) * _LAUNCH_NS  # so that kernels follow each other closely
        if lateness.rank is not None and lateness == Lateness(lateness.rank):
            self._pause(lateness.rank, 2 * lead_ns + LATE_NS)
        for index, step in enumerate(init):
            for rank in ranks:
                self._ranks.initialise(rank, step)
            # A rank's own sync holds its peers back only if a barrier follows.
            if step in ("device_sync", "blocking_copy") and "barrier" in init[index:]:
                self._gpu.synchronize()
        for rank in ranks:
            self._pause(rank, lead_ns)
        for index, (call, rank) in enumerate(self._launches):
            if lateness in (Lateness(rank), Lateness(rank, call.number)):
                self._pause(rank, LATE_NS)
            report = self._reports + index * WORD_BYTES
            stall = lateness.stall if rank == lateness.rank else NO_STALL
            self._ranks.launch(call, rank, self._inputs[index], self._outputs[index], report, stall)
        return 3 * lead_ns + (1 + len(self._family.calls)) * (LATE_NS + STALL_NS)

    def _pause(self, rank: int, duration_ns: int) -> None:
        stream = self._ranks.streams[rank]
        self._gpu.launch(self._pause_kernel, 1, 1, stream, ctypes.c_uint64(duration_ns))

    def _watch(self, delays_ns: int) -> None:
        try:
            self._gpu.drains(self._ranks.streams, delays_ns / 1e9 + WATCHDOG_S)
        finally:  # after an interrupt too
            self._released.value = 1
        if not self._gpu.drains(self._ranks.streams, 10 * WATCHDOG_S):
            self._gpu.abandon()
            raise InputError(
                "the kernels hang outside any loop, as at a barrier, and only the end of this "
                "process frees the card; `pdsim check` names the line"
            )

    def _hang(self) -> tuple[float, Finding | None]:
        """The first call in which a thread was released. Later results are garbage."""
        reports = self._gpu.download(self._reports, len(self._launches) * WORD_BYTES)
        firsts: dict[int, tuple[int, Wait]] = {}
        for index, (call, rank) in enumerate(self._launches):
            if branch := number(reports[index * WORD_BYTES : (index + 1) * WORD_BYTES]):
                frames = self._family.entry(call).statements[branch - 1].frames
                what = f"call {call.number}: the loop at {self._source.describe(frames)}"
                wait = Wait(f"rank {rank}", (), what, tuple(map(self._source.quote, frames)))
                firsts.setdefault(rank, (call.number, wait))
        if not firsts:
            return float("inf"), None
        first_call, first = next(iter(firsts.values()))
        return first_call, Finding(
            verdict="deadlock",
            summary=f"the watchdog released {first.waiter} from {first.operation!r}",
            mechanism="hang in " + re.sub(r"\d+", "N", first.operation),
            waits=[wait for _, wait in firsts.values()],
        )

    def _wrong_sum(self, before: float) -> Finding | None:
        for (call, rank), output in self.outputs.items():
            for start in range(0, len(output) if call < before else 0, PACKET_BYTES):
                total = output[start : start + PACKET_BYTES]
                if error := self._sums.error(call, start // PACKET_BYTES, total):
                    summary = f"rank {rank}: {error}"
                    return Finding(verdict="corruption", summary=summary, mechanism="wrong sum")
        return None

    def _bytes(self, call: Call) -> int:
        return call.packets * self._family.token_bytes
