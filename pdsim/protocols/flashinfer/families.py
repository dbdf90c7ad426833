"""What FlashInfer's host code does for each family: it lays out a workspace, and launches.

The simulator and the card both go by this. A call's size counts tokens, each of `token_packets`.
"""

import struct
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from pdsim.core.errors import InputError
from pdsim.core.problems import BadKey
from pdsim.importers.kernels.compile import compile_ptx
from pdsim.protocols.bits import Format
from pdsim.protocols.calls import Call, plan_calls
from pdsim.protocols.ops import PACKET_BYTES, WORD_BYTES
from pdsim.protocols.ptx.launch import Shape
from pdsim.protocols.ptx.parse import Entry, Module, parse
from pdsim.scenario.allreduce import AllReduceScenario, CallKeys

MOST_INTERPRETED_THREADS = 4096
_MOST_BLOCK_THREADS = 1024
_parse = lru_cache(maxsize=8)(parse)


class Areas(NamedTuple):
    """Sizes or addresses of what each rank allocates. Peers map all but `control`."""

    staging: int
    flags: int
    buffers: int
    control: int


class Pointers(NamedTuple):
    input: int
    output: int
    table: int
    multicast: int
    own: Areas


class Launch(NamedTuple):
    entry: Entry
    shape: Shape
    parameters: tuple[bytes, ...]


class Family:
    world_sizes: tuple[int, ...]
    algorithms: tuple[str, ...] = ("lamport-one-shot", "lamport-two-shot")
    uses_multicast = False
    allows_idle_threads = False  # past the end of a token

    def __init__(self, keys: AllReduceScenario) -> None:
        self.keys = keys
        self.calls = [entry for entry in plan_calls(keys) if isinstance(entry, Call)]
        self.token_packets = keys.token_packets or keys.cluster_size * max(self.least_threads(), 2)
        self.token_bytes = self.token_packets * PACKET_BYTES
        self.hidden = self.token_bytes // Format(keys.dtype).element_bytes
        self.most_tokens = keys.workspace_packets or max(call.packets for call in self.calls)
        self._refuse_impossible_keys()

    @cached_property
    def module(self) -> Module:
        return _parse(compile_ptx(self.keys))

    @property
    def threads(self) -> int:
        """Over all ranks and calls."""
        shapes = map(self.shape, self.calls)
        return self.keys.ranks * sum(shape.blocks * shape.threads for shape in shapes)

    def least_threads(self) -> int:
        return 1

    def sizes(self) -> Areas:
        raise NotImplementedError

    def control_words(self) -> bytes:
        raise NotImplementedError

    def table(self, ranks: Sequence[Areas], rank: int) -> list[int]:
        """The pointers that a rank's kernels look up."""
        raise NotImplementedError

    def shape(self, call: Call) -> Shape:
        raise NotImplementedError

    def parameters(self, call: Call, rank: int, pointers: Pointers) -> tuple[bytes, ...]:
        raise NotImplementedError

    def kernel_name(self, call: Call) -> str:
        return "two_shot" if call.two_shot else "one_shot"

    def entry(self, call: Call) -> Entry:
        return self.module.entries[self.module.aliases[f"pdsim_kernel_{self.kernel_name(call)}"]]

    def launch(self, call: Call, rank: int, pointers: Pointers) -> Launch:
        entry, parameters = self.entry(call), self.parameters(call, rank, pointers)
        if [each.size_bytes for each in entry.parameters] != list(map(len, parameters)):
            raise InputError(
                f"kernels: the {self.keys.kernel_family} {self.kernel_name(call)} kernel takes "
                "other parameters than FlashInfer 0.7.8's, so pdsim cannot launch it"
            )
        return Launch(entry, self.shape(call), parameters)

    def _struct(self, **fields: int) -> bytes:
        """The parameter struct, laid out by the compiler. Other fields keep their defaults."""
        packed = bytearray(self.module.data["pdsim_defaults"])
        for name, value in fields.items():
            offset, size = struct.unpack("<II", self.module.data[f"pdsim_field_{name}"])
            packed[offset : offset + size] = value.to_bytes(size, "little")
        return bytes(packed)

    def _refuse_impossible_keys(self) -> None:
        keys, name = self.keys, f"the {self.keys.kernel_family} kernels"
        if keys.ranks not in self.world_sizes:
            raise BadKey(("ranks",), f"{name} take {', '.join(map(str, self.world_sizes))} ranks")
        for call in self.calls:
            if call.algorithm not in self.algorithms:
                known = " or ".join(self.algorithms)
                raise BadKey(("algorithm",), f"{name} have no {call.algorithm}; use {known}")
        if any(isinstance(call, CallKeys) and (call.bytes or call.blocks) for call in keys.calls):
            raise BadKey(("calls",), f"{name} take a number of tokens, and no `bytes` or `blocks`")
        threads = -(-self.token_packets // keys.cluster_size)
        is_uneven = self.token_packets % keys.cluster_size and not self.allows_idle_threads
        if is_uneven or not self.least_threads() <= threads <= _MOST_BLOCK_THREADS:
            raise BadKey(
                ("token_packets",),
                f"{name} need `cluster_size` blocks of {self.least_threads()} to "
                f"{_MOST_BLOCK_THREADS} threads for a token, a packet each",
            )


class Fusion(Family):
    world_sizes = (2, 4, 8, 16)
    algorithms = (*Family.algorithms, "phase-two-shot")
    _FLAG_ROWS = 256

    def least_threads(self) -> int:
        """A barrier needs a thread for each rank."""
        return self.keys.ranks if any(call.two_shot for call in self.calls) else 1

    def sizes(self) -> Areas:
        ranks = self.keys.ranks
        return Areas(self._all_bytes, self._FLAG_ROWS * ranks * WORD_BYTES, 3 * self._all_bytes, 20)

    def control_words(self) -> bytes:
        return struct.pack("<5I", 0, 0, 0, self._all_bytes, 0)

    def table(self, ranks: Sequence[Areas], rank: int) -> list[int]:
        return [*(areas[kind] for kind in range(3) for areas in ranks), ranks[rank].control]

    def kernel_name(self, call: Call) -> str:
        is_early = not (call.two_shot or self.keys.trigger_completion_at_end)
        return "one_shot_early_trigger" if is_early else super().kernel_name(call)

    def shape(self, call: Call) -> Shape:
        size = self.keys.cluster_size
        clusters = -(-call.packets // self.keys.ranks) if call.two_shot else call.packets
        clusters = min(clusters, max(self.keys.multiprocessors // size, 1))
        return Shape((clusters * size, 1), self.token_packets // size, (size, 1))

    def parameters(self, call: Call, rank: int, pointers: Pointers) -> tuple[bytes, ...]:
        keys = self.keys
        common = self._struct(
            nranks=keys.ranks,
            rank=rank,
            size=call.packets * self.hidden,
            hidden_dim=self.hidden,
            workspace=pointers.table,
            allreduce_in=pointers.input,
            allreduce_out=pointers.output,
            use_oneshot=not call.two_shot,
            trigger_completion_at_end=keys.trigger_completion_at_end,
        )
        if not call.two_shot:
            return (common,)
        each, extra = divmod(call.packets, keys.ranks)
        counts = [each + (owner < extra) for owner in range(keys.ranks)]
        firsts = accumulate(counts[:-1], initial=0)
        return common, *(struct.pack(f"<{keys.ranks}i", *row) for row in (firsts, counts))

    @property
    def _all_bytes(self) -> int:
        """Of the largest message from every rank."""
        return self.keys.ranks * self.most_tokens * self.token_bytes


class Mnnvl(Family):
    world_sizes = (2, 4, 8, 16, 32, 64)
    uses_multicast = True
    allows_idle_threads = True
    _TWO_SHOT_THREADS = 128

    def sizes(self) -> Areas:
        return Areas(0, 0, 3 * self._buffer_bytes, 36)

    def control_words(self) -> bytes:
        return struct.pack("<9I", 0, 2, self._buffer_bytes, *[0] * 6)

    def table(self, ranks: Sequence[Areas], rank: int) -> list[int]:
        return [areas.buffers for areas in ranks]

    def shape(self, call: Call) -> Shape:
        packets, size = self.token_packets, self.keys.cluster_size
        if not call.two_shot:
            return Shape((call.packets, size), -(-packets // size), (1, size))
        # FlashInfer always launches 128, and those past the token's end only clear and arrive.
        rows = max(size, -(-packets // self._TWO_SHOT_THREADS))
        threads = -(-packets // rows) + (rows == 1)
        return Shape((call.packets, rows), min(threads, self._TWO_SHOT_THREADS))

    def parameters(self, call: Call, rank: int, pointers: Pointers) -> tuple[bytes, ...]:
        return (
            self._struct(
                nRanks=self.keys.ranks,
                rank=rank,
                numTokens=call.packets,
                tokenDim=self.hidden,
                inputPtrs=pointers.table,
                mcastPtr=pointers.multicast,
                localBufferPtr=pointers.own.buffers,
                bufferFlags=pointers.own.control,
                shardPtr=pointers.input,
                outputPtr=pointers.output,
            ),
        )

    @property
    def _buffer_bytes(self) -> int:
        ranks, tokens = self.keys.ranks, self.most_tokens
        return max(ranks * tokens, 2 * -(-tokens // ranks) * ranks) * self.token_bytes


def family_of(keys: AllReduceScenario) -> Family:
    return Fusion(keys) if keys.kernel_family == "fusion" else Mnnvl(keys)
