"""The Lamport kernels as a tensor-parallel all-reduce between processes of one machine."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from pdsim.core.errors import InputError
from pdsim.protocols.lamport import buffer_slots
from pdsim.protocols.ops import PACKET_BYTES, WORD_BYTES, number
from pdsim.protocols.sentinel import Sentinel
from pdsim.scenario.allreduce import AllReduceScenario, Dtype
from pdsim_backends.lamport.driver import Gpu
from pdsim_backends.lamport.launch import Endpoint, Kernels, TimedOutSpin

# One-shot moves N copies of the message into every rank; past this, two hops cost less.
ONE_SHOT_LIMIT_BYTES = 2**20
_DTYPES: dict[torch.dtype, Dtype] = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
}
_Result = TypeVar("_Result")


class LamportAllReduce:
    """All ranks make the same calls in the same order, one at a time.

    Creating and closing are collective over `group`, a gloo group. Memory is shared by CUDA IPC.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        max_bytes: int,
        timeout_s: float = 30.0,
    ) -> None:
        self._group = group
        self._rank, self._ranks = group.rank(), group.size()
        self._max_bytes = max_bytes
        self._endpoints: dict[torch.dtype, Endpoint] = {}
        self._peers: list[int] = []
        if len(set(self._gather(lambda: max_bytes))) > 1 or max_bytes < PACKET_BYTES:
            raise InputError(
                f"Lamport all-reduce: ranks need one max_bytes of {PACKET_BYTES} or more"
            )
        packets = max_bytes // PACKET_BYTES
        one_shot_packets = min(packets, ONE_SHOT_LIMIT_BYTES // PACKET_BYTES // self._ranks)
        self._slots = max(
            buffer_slots(self._ranks, one_shot_packets, two_shot=True),
            2 * -(-packets // self._ranks) * self._ranks,
        )
        # The sentinels are in place on the device before any peer learns where they are.
        handles = self._gather(lambda: self._allocate(device))
        self._gather(lambda: self._connect(handles, timeout_s))

    def fits(self, tensor: torch.Tensor) -> bool:
        return self._objection(tensor) is None

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place, on the current stream. A CUDA graph may capture it."""
        if objection := self._objection(tensor):
            raise InputError(f"Lamport all-reduce: {objection}")
        self.raise_if_timed_out()
        one_shot = tensor.nbytes * self._ranks <= ONE_SHOT_LIMIT_BYTES
        self._gpu.make_current()
        self._endpoints[tensor.dtype].launch(
            "one_shot" if one_shot else "two_shot",
            torch.cuda.current_stream(tensor.device).cuda_stream,
            (tensor.data_ptr(), tensor.data_ptr()),
            tensor.nbytes,
        )
        return tensor

    def timed_out_spin(self) -> TimedOutSpin | None:
        """Reads host memory only, so it does not wait for the device."""
        return next(filter(None, map(Endpoint.timed_out_spin, self._endpoints.values())), None)

    def raise_if_timed_out(self) -> None:
        """After a timeout, sums are not written and the workspace must be abandoned."""
        if spin := self.timed_out_spin():
            raise TimeoutError(f"Lamport all-reduce: {spin}")

    def close(self) -> None:
        if not self._endpoints:
            return
        self._endpoints.clear()
        self._gpu.make_current()
        self._gpu.synchronize()
        for address in self._peers:
            self._gpu.unmap_peer(address)
        self._gather(lambda: None)  # nobody frees memory that a peer still has mapped
        self._gpu.close()

    def _allocate(self, device: torch.device) -> bytes:
        self._gpu = Gpu(torch.cuda.current_device() if device.index is None else device.index)
        keys = AllReduceScenario()
        empty = number(Sentinel(keys).clear[:WORD_BYTES])
        self._own = self._gpu.allocate(keys.buffers * self._slots * PACKET_BYTES, empty)
        return self._gpu.export(self._own)

    def _connect(self, handles: list[bytes], timeout_s: float) -> None:
        self._peers = [self._gpu.map_peer(h) for r, h in enumerate(handles) if r != self._rank]
        buffers = [*self._peers[: self._rank], self._own, *self._peers[self._rank :]]
        control = None
        for dtype, name in _DTYPES.items():
            kernels = Kernels(self._gpu, AllReduceScenario(ranks=self._ranks, dtype=name))
            endpoint = Endpoint(kernels, self._rank, buffers, self._slots, timeout_s)
            # Polls and clears go by words, so all dtypes share the buffers and their rotation.
            control = endpoint.arguments.control = control or endpoint.arguments.control
            self._endpoints[dtype] = endpoint

    def _objection(self, tensor: torch.Tensor) -> str | None:
        if tensor.dtype not in _DTYPES or not tensor.is_cuda or not tensor.is_contiguous():
            return "it takes a contiguous CUDA tensor of fp32, fp16 or bf16"
        if tensor.nbytes > self._max_bytes:
            return f"{tensor.nbytes} bytes is larger than the workspace ({self._max_bytes})"
        if not tensor.nbytes or tensor.nbytes % PACKET_BYTES or tensor.data_ptr() % PACKET_BYTES:
            return f"{tensor.nbytes} bytes is misaligned; size and address need multiples of 16"
        return None

    def _gather(self, work: Callable[[], _Result]) -> list[_Result]:
        """Every rank's result. If any rank fails, all raise, so none is left waiting."""
        outcome: tuple[_Result | None, str | None]
        try:
            outcome = work(), None
        except (InputError, RuntimeError) as error:
            outcome = None, f"rank {self._rank}: {error}"
        outcomes: list[tuple[_Result, str | None]] = [None] * self._ranks  # type: ignore[list-item]
        dist.all_gather_object(outcomes, outcome, group=self._group)
        if errors := [error for _, error in outcomes if error]:
            raise InputError(f"Lamport all-reduce cannot start: {'; '.join(errors)}")
        return [result for result, _ in outcomes]
