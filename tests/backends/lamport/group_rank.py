"""One process of test_group_gpu.py: `python group_rank.py RANK RANKS STORE_FILE`."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from pdsim_backends.lamport.group import LamportAllReduce

from pdsim.core.errors import InputError

MAX_BYTES = 2**21


def share(rank, call, elements, dtype):
    """Small whole numbers, so that every dtype adds them exactly."""
    generator = torch.Generator().manual_seed(1000 * call + rank)
    return torch.randint(-9, 10, (elements,), generator=generator).to(dtype).neg()


def main(rank, ranks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), ranks, rank)
    group, device = dist.group.WORLD, torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    with pytest.raises(InputError, match="one max_bytes"):
        LamportAllReduce(group, device, MAX_BYTES + 16 * rank)
    reducer = LamportAllReduce(group, device, MAX_BYTES, timeout_s=5)

    def verify(tensor, call):
        expected = sum(share(peer, call, len(tensor), tensor.dtype) for peer in range(ranks))
        assert torch.equal(tensor.cpu(), expected), f"call {call}"

    sizes = [16, MAX_BYTES, 8192, 48, MAX_BYTES - 16, 2**20 // ranks // 16 * 16, 16] * 3
    for call, size_bytes in enumerate(sizes):
        dtype = (torch.bfloat16, torch.float16, torch.float32)[call % 3]
        tensor = share(rank, call, size_bytes // dtype.itemsize, dtype).to(device)
        verify(reducer.all_reduce(tensor), call)

    tensor = torch.zeros(4096, dtype=torch.bfloat16, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        reducer.all_reduce(tensor)
    for call in range(100, 107):
        tensor.copy_(share(rank, call, len(tensor), tensor.dtype))
        graph.replay()
        verify(tensor, call)

    for elements, cause in (3, "misaligned"), (MAX_BYTES, "larger than the workspace"):
        with pytest.raises(InputError, match=cause):
            reducer.all_reduce(torch.zeros(elements, device=device))
    if rank == 0:
        reducer.all_reduce(tensor)
        torch.cuda.synchronize()
        with pytest.raises(TimeoutError, match="rank 0 gave up on rank 1"):
            reducer.raise_if_timed_out()
    reducer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
