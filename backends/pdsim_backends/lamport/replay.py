"""`pdsim run --backend gpu` for a Lamport scenario: the simulated order, forced with delays.

Ranks are streams, each fed by its own host thread. The verdict comes from the card alone: from
spins that ran out of time, and from the sums that were written.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import blake2b
from threading import Barrier

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.findings import Finding, Wait
from pdsim.protocols.calls import Call, plan_calls
from pdsim.protocols.lamport import Lamport, used_slots
from pdsim.protocols.model import Model
from pdsim.protocols.ops import PACKET_BYTES, WORD_BYTES, number
from pdsim.protocols.results import ProtocolResult
from pdsim.scenario.allreduce import AllReduceScenario, InitStep
from pdsim.scenario.protocol_keys import ProtocolScenario
from pdsim.sim.protocol import Simulation
from pdsim_backends.lamport.driver import CudaError, Gpu
from pdsim_backends.lamport.launch import CONTROL_BYTES, Endpoint, Kernels, TimedOutSpin
from pdsim_backends.lamport.reservation import Reservation
from pdsim_backends.lamport.timetable import Timetable, table_entries

TURN_NS = 2_000_000  # far longer than a launch, or than any store takes to land
LEAD_NS = 200_000_000  # for the host threads to start
SPIN_MARGIN_S = 1.0  # how long a spin may outlast the timetable
MOST_TURNS = 5000
MOST_STREAMS = 32  # the card's hardware queues
MOST_TIMETABLE_BYTES = 2**28
_UNWRITTEN = 0xFFFFFFFF
_FORCED_THREADS = 256


def run_on_gpu(scenario: ProtocolScenario) -> ProtocolResult:
    keys = _runnable(scenario)
    with Gpu() as gpu:
        has_multicast = bool(gpu.attribute("MULTICAST_SUPPORTED"))
        if keys.multicast is True:
            cause = "the kernels only use unicast" if has_multicast else f"{gpu.name} lacks it"
            raise InputError(f"multicast: {cause}, so all ranks refuse; use `auto` or `false`")
        protocol = Lamport(replace(keys, multicast=False, multicast_support=True))
        simulation = Simulation(Model(protocol), keys)
        simulated = simulation.run()
        replay = _Replay(gpu, protocol, simulation)
        finding = _query_multicast(gpu, keys) or replay.run()
        notes = [f"Ran on {gpu.name}, with ranks as streams.", *simulated.notes]
    result = ProtocolResult.of("gpu", finding, replay.outputs_hash.hexdigest(), notes=notes)
    if result.verdict not in (simulated.verdict, "crash"):
        result.notes.append(f"The simulator's verdict for the same order is {simulated.verdict}.")
    return result


def _runnable(scenario: ProtocolScenario) -> AllReduceScenario:
    if not isinstance(scenario, AllReduceScenario) or not scenario.algorithm.startswith("lamport"):
        raise InputError("only the Lamport algorithms have CUDA kernels; use `--backend sim`")
    lacking = {
        "patches": scenario.patches,
        "`kernels`": scenario.kernels,
        "a forced overlap under `pdl`": scenario.pdl,
        "a call on an unmapped workspace": any(
            isinstance(call, Call) and call.detached for call in plan_calls(scenario)
        ),
        "a rendezvous beyond the group": scenario.rendezvous == "world"
        and scenario.world_size not in (None, scenario.ranks),
    }
    for feature, used in lacking.items():
        if used:
            raise InputError(
                f"the CUDA kernels have no counterpart of {feature}; use `--backend sim`"
            )
    return scenario


def _query_multicast(gpu: Gpu, keys: AllReduceScenario) -> Finding | None:
    try:
        if keys.multicast_query == "always":
            gpu.multicast_granularity(keys.ranks, 2**21)
    except CudaError as error:
        summary = f"the query for multicast granularity raises {error}"
        mechanism = "multicast query on a card without it"
        return Finding(verdict="crash", summary=summary, mechanism=mechanism)
    return None


class _Replay:
    def __init__(self, gpu: Gpu, protocol: Lamport, simulation: Simulation) -> None:
        self._gpu = gpu
        self._protocol = protocol
        self._keys = keys = protocol.keys
        self._filled_bytes = protocol.data_bytes()
        # Room for a message that overruns the last buffer, so that it harms nothing else.
        overrun_slots = 2 * keys.ranks * max(call.packets for call in protocol.calls)
        self._total_slots = self._filled_bytes // PACKET_BYTES + overrun_slots
        self._table_bytes = WORD_BYTES * table_entries(keys.ranks, self._total_slots)
        indices = {keys.fill_stream, *(call.stream for call in protocol.calls)}
        self._refuse_excess(len(simulation.machine.trace), len(indices))
        self._timetable = Timetable(simulation.machine, keys.ranks, self._total_slots)
        self._kernels = Kernels(gpu, keys, forced=True)
        self._timeout_s = (LEAD_NS + self._timetable.turns * TURN_NS) / 1e9 + SPIN_MARGIN_S
        self._streams = [{index: gpu.stream() for index in indices} for _ in protocol.ranks]
        self._memories: list[list[Reservation]] = [[] for _ in protocol.ranks]
        self._spaces = {stream: self._create_workspace() for stream in protocol.workspaces}
        self._outputs: dict[tuple[int, int], int] = {}
        self._graphs: dict[tuple[int, str], Callable[[int, int, int, int], None]] = {}
        self._scratch = gpu.allocate(CONTROL_BYTES)
        self._barrier = Barrier(keys.ranks, timeout=10 * self._timeout_s)
        self._start_ns = 0
        self.outputs_hash = blake2b(digest_size=16)

    def run(self) -> Finding | None:
        protocol = self._protocol
        uploads = {
            (r, c.number): self._upload(r, c) for r in protocol.ranks for c in protocol.calls
        }
        self._start_ns = self._kernels.clock_ns() + LEAD_NS
        launches = [
            [self._prepare(rank, call, *uploads[rank, call.number]) for call in protocol.calls]
            for rank in protocol.ranks
        ]
        with ThreadPoolExecutor(self._keys.ranks) as hosts:
            list(hosts.map(self._host, protocol.ranks, launches))
        self._gpu.synchronize()
        endpoints = [endpoint for space in self._spaces.values() for endpoint in space]
        spins = [spin for endpoint in endpoints if (spin := endpoint.timed_out_spin())]
        findings = self._wrong_sum(may_be_unwritten=bool(spins)), _hang(spins)
        return next((f for f in findings if f and f.verdict not in self._keys.ignore), None)

    def _refuse_excess(self, turns: int, streams: int) -> None:
        ranks = self._keys.ranks
        timetable_bytes = self._table_bytes * ranks * len(self._protocol.calls)
        if turns > MOST_TURNS or timetable_bytes > MOST_TIMETABLE_BYTES:
            raise InputError(
                f"the run is too long to force on a GPU ({turns} turns, at most {MOST_TURNS}; "
                f"{timetable_bytes >> 20} MiB of timetable); use fewer or smaller calls"
            )
        if ranks * streams > MOST_STREAMS:
            raise InputError(
                f"one card runs at most {MOST_STREAMS} streams at once; use fewer ranks"
            )

    def _create_workspace(self) -> list[Endpoint]:
        keys, slots = self._keys, self._protocol.buffer_slots
        for rank, memories in enumerate(self._memories):
            memories.append(Reservation(self._gpu, self._total_slots * PACKET_BYTES))
            self._leave_as_allocated(rank, memories[-1])
        buffers = [memories[-1].address for memories in self._memories]
        return [
            Endpoint(self._kernels, r, buffers, slots, self._timeout_s) for r in range(keys.ranks)
        ]

    def _leave_as_allocated(self, rank: int, memory: Reservation) -> None:
        keys, stream = self._keys, self._streams[rank][self._keys.fill_stream]
        contents = 0 if keys.allocator == "zeroed" else keys.dirty_word
        self._gpu.fill(memory.address, memory.size_bytes, contents, stream)
        self._gpu.synchronize(stream)

    def _upload(self, rank: int, call: Call) -> tuple[int, int]:
        """The addresses of the call's input and timetable."""
        make = partial(self._protocol.format.input_packet, self._keys.inputs, rank, call.number)
        contents = b"".join(map(make, range(call.packets)))
        table = self._timetable.table(rank, call.number).tobytes()
        source, turns = self._gpu.allocate(len(contents)), self._gpu.allocate(len(table))
        self._gpu.upload(source, contents)
        self._gpu.upload(turns, table)
        self._outputs[rank, call.number] = self._gpu.allocate(len(contents), _UNWRITTEN)
        return source, turns

    def _prepare(self, rank: int, call: Call, source: int, turns: int) -> Callable[[], None]:
        launch: Callable[[int, int, int, int], None] = partial(self._launch, rank, call)
        if call.graph is not None:
            if (rank, call.graph) not in self._graphs:
                self._graphs[rank, call.graph] = self._capture(rank, call)
            launch = self._graphs[rank, call.graph]
        stream = self._streams[rank][call.stream]
        return partial(launch, stream, source, self._outputs[rank, call.number], turns)

    def _launch(
        self, rank: int, call: Call, stream: int, source: int, out: int, turns: int
    ) -> None:
        keys = self._keys
        endpoint = self._spaces[call.stream if keys.workspace_per_stream else 0][rank]
        dirty = used_slots(keys.ranks, *call.host_previous) if call.host_previous else (0, 0)
        arguments = endpoint.arguments
        arguments.host_round[:] = call.host_round % keys.buffers, *dirty
        arguments.turns, arguments.total_slots = turns, self._total_slots
        arguments.start_ns, arguments.turn_ns = self._start_ns, TURN_NS
        function = "two_shot" if call.two_shot else "one_shot"
        grid = call.on(rank).blocks, _FORCED_THREADS
        endpoint.launch(function, stream, (source, out), call.packets * PACKET_BYTES, grid)

    def _capture(self, rank: int, call: Call) -> Callable[[int, int, int, int], None]:
        """A graph holds fixed addresses, so each replay copies its data in and out."""
        gpu, size_bytes = self._gpu, call.packets * PACKET_BYTES
        fixed = [gpu.allocate(size) for size in (size_bytes, size_bytes, self._table_bytes)]
        capturing = self._streams[rank][call.stream]
        replay = gpu.capture(capturing, partial(self._launch, rank, call, capturing, *fixed))

        def launch(stream: int, source: int, out: int, turns: int) -> None:
            gpu.copy(fixed[0], source, size_bytes, stream)
            gpu.copy(fixed[1], out, size_bytes, stream)
            gpu.copy(fixed[2], turns, self._table_bytes, stream)
            replay(stream)
            gpu.copy(out, fixed[1], size_bytes, stream)

        return launch

    def _host(self, rank: int, launches: list[Callable[[], None]]) -> None:
        self._gpu.make_current()
        fill_turns = iter(self._timetable.fills.get(rank, {}).values())
        self._initialise(rank, self._keys.init, fill_turns)
        for entry in self._protocol.entries:
            if entry == "checkpoint":
                self._initialise(rank, ("device_sync", "barrier"), fill_turns)
                for memory in self._memories[rank]:
                    memory.release()
            elif entry == "restore":
                for memory in self._memories[rank]:
                    memory.map()
                    self._leave_as_allocated(rank, memory)
                self._initialise(rank, ("barrier", *self._keys.restore), fill_turns)
            else:
                launches[entry.number]()

    def _initialise(self, rank: int, steps: Iterable[InitStep], fill_turns: Iterator[int]) -> None:
        gpu, streams = self._gpu, self._streams[rank]
        for step in steps:
            if step == "fill":
                self._fill(rank, next(fill_turns, self._timetable.turns))
            elif step == "reset_control":
                for space in self._spaces.values():
                    space[rank].reset_round(streams[self._keys.fill_stream])
            elif step == "device_sync":
                for stream in streams.values():
                    gpu.synchronize(stream)
            elif step == "blocking_copy" and 0 in streams:
                gpu.upload(self._scratch, bytes(CONTROL_BYTES), streams[0])
            elif step == "barrier":
                self._barrier.wait()

    def _fill(self, rank: int, turn: int) -> None:
        if pattern := self._protocol.sentinel.fill:
            stream = self._streams[rank][self._keys.fill_stream]
            for space in self._spaces.values():
                own, word = space[rank].arguments.buffers[rank], number(pattern[:WORD_BYTES])
                due_ns = self._start_ns + turn * TURN_NS
                self._kernels.fill(own, self._filled_bytes, word, stream, due_ns)

    def _wrong_sum(self, *, may_be_unwritten: bool) -> Finding | None:
        protocol = self._protocol
        for call in protocol.calls:
            for rank in protocol.ranks:
                address = self._outputs[rank, call.number]
                output = self._gpu.download(address, call.packets * PACKET_BYTES)
                self.outputs_hash.update(output)
                for packet in range(call.packets):
                    got = output[packet * PACKET_BYTES : (packet + 1) * PACKET_BYTES]
                    if may_be_unwritten and got == b"\xff" * PACKET_BYTES:
                        continue
                    expected = protocol.expected_sum(call.number, packet)
                    if difference := protocol.format.first_difference(got, expected):
                        where = f"rank {rank}: call {call.number}: wrong sum in packet {packet}"
                        summary = f"{where}: {difference}"
                        return Finding(verdict="corruption", summary=summary, mechanism="wrong sum")
        return None


def _hang(spins: list[TimedOutSpin]) -> Finding | None:
    if not spins:
        return None
    first = min(spins, key=lambda spin: spin.call)
    return Finding(
        verdict="deadlock",
        summary=str(first),
        mechanism="hang in " + re.sub(r"\d+", "N", first.operation),
        waits=[Wait(f"rank {s.rank}", (f"rank {s.source}",), s.operation) for s in spins],
        details=list(map(str, spins)),
    )
