"""Run on every rank, by test_coordinator.py. The prefill replica is the one under test."""

import pytest
import torch
from pdsim_backends.groups.layout import group_layout
from pdsim_backends.groups.parallel import ParallelGroups


def device_of(backend):
    return (
        torch.device("cuda", torch.cuda.current_device())
        if backend == "gpu"
        else torch.device("cpu")
    )


def rows(rank, count, device, dtype=torch.float32):
    return (torch.arange(count * 3).view(count, 3) % 7 + 10 * rank).to(device, dtype)


def check_collectives(group):
    device, rank, ranks = group.device, group.rank, range(group.size)
    count = 2 * group.size
    mine, everyone = rows(rank, count, device), [rows(r, count, device) for r in ranks]
    total = torch.stack(everyone).sum(0)
    assert torch.equal(group.all_reduce(mine.clone()), total)
    assert torch.equal(group.all_reduce(mine.clone().T), total.T)
    assert torch.equal(group.all_reduce(mine.cpu().clone()), total.cpu())
    for dim in (0, 1, -1):
        assert torch.equal(group.all_gather(mine, dim), torch.cat(everyone, dim))
    assert torch.equal(group.reduce_scatter(mine), total[2 * rank : 2 * rank + 2])

    for sizes in ([r + 1 for r in ranks], [3 * (r % 2) for r in ranks], [0] * group.size):
        gathered = group.all_gather_uneven(rows(rank, sizes[rank], device), sizes)
        assert torch.equal(gathered, torch.cat([rows(r, sizes[r], device) for r in ranks]))
        summed = torch.stack([rows(r, sum(sizes), device) for r in ranks]).sum(0)
        share = group.reduce_scatter(rows(rank, sum(sizes), device), sizes)
        assert torch.equal(share, summed.split(sizes)[rank])
    with pytest.raises(ValueError, match="do not split"):
        group.reduce_scatter(mine, [1] * group.size)

    last = group.size - 1
    gathered = group.gather(mine, to=last, dim=1)
    assert torch.equal(gathered, torch.cat(everyone, 1)) if rank == last else gathered is None
    assert torch.equal(group.broadcast(mine.clone(), source=last), everyone[last])
    assert group.broadcast_object({"from": rank}, source=last) == {"from": last}
    group.barrier()


def check_sends(groups):
    pp, device = groups.pp, groups.pp.device
    values = {
        "hidden": rows(1, 4, device, torch.bfloat16),
        "odd": rows(2, 1, device),  # three elements, which two ranks cannot split
        "host": rows(3, 2, "cpu", torch.int64),
        "empty": torch.empty(0, 5, device=device),
        "plain": [1, "two", None],
    }
    if pp.rank == 0:
        pp.send_object({"rids": list(range(2000))})
        pp.send_tensor_dict(values)
        pp.send_tensor_dict(values, gather_group=groups.tp)
        assert pp.recv_object() == "thanks"
        return
    assert pp.recv_object() == {"rids": list(range(2000))}
    for received in (pp.recv_tensor_dict(), pp.recv_tensor_dict(gather_group=groups.tp)):
        assert list(received) == list(values)
        assert received.pop("plain") == values["plain"]
        for key, tensor in received.items():
            torch.testing.assert_close(tensor, values[key], rtol=0, atol=0)
    pp.send_object("thanks")


async def tp_and_pp(ports, place, addresses, backend):
    if place.role == "prefill":
        groups = ParallelGroups(group_layout(2, 2), device_of(backend))
        check_collectives(groups.tp)
        check_collectives(groups.moe_ep)  # a group of one
        check_sends(groups)


async def context_and_experts(ports, place, addresses, backend):
    if place.role == "decode":
        return None
    groups = ParallelGroups(group_layout(4, cp_size=2, ep_size=2), device_of(backend))
    check_collectives(groups.tp)
    me = torch.tensor([place.rank], device=groups.tp.device)
    names = ("attn_tp", "attn_cp", "moe_tp", "moe_ep")
    return {name: getattr(groups, name).all_gather(me).tolist() for name in names}


async def all_reduces(ports, place, addresses, forced):
    """Gives the algorithm that each dtype got."""
    if place.role == "decode":
        return None
    tp = ParallelGroups(group_layout(2), device_of("gpu")).tp
    tp.prefer(forced)
    used = {}
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        tp.all_reduces.clear()
        for count in (8, 4096, 200_000):
            total = rows(0, count, tp.device, dtype) + rows(1, count, tp.device, dtype)
            assert torch.equal(tp.all_reduce(rows(tp.rank, count, tp.device, dtype)), total)
        used[str(dtype)] = list(tp.all_reduces)
        # An odd size, and an address that is misaligned on one rank only.
        odd = torch.ones(9, dtype=dtype, device=tp.device)
        assert tp.all_reduce(odd[:7].clone()).tolist() == [2] * 7
        assert tp.all_reduce(odd[tp.rank :][:8]).tolist() == [2] * 8

    graph, tensor = torch.cuda.CUDAGraph(), torch.ones(64, dtype=torch.bfloat16, device=tp.device)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        summed = tp.all_reduce(tensor)
    for value in (1, 2, 3):
        tensor.fill_(value + tp.rank)
        graph.replay()
        assert summed.tolist() == [2 * value + 1] * 64
    return used
