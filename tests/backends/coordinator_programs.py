"""Run on every rank, by test_coordinator.py. The prefill replica is the one under test."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pdsim_backends.groups.layout import group_layout
from pdsim_backends.groups.parallel import ParallelGroups
from pdsim_backends.ipc.ring import CHUNK_BYTES, CHUNKS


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
    assert group.all_gather_object([rank]) == [[r] for r in ranks]
    values = {"plain": "text", "rows": everyone[last].T, "host": total.cpu(), "empty": total[:0]}
    received = group.broadcast_tensor_dict(values if rank == last else None, source=last)
    assert list(received) == list(values)
    assert received.pop("plain") == "text"
    assert all(torch.equal(tensor, values[key]) for key, tensor in received.items())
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
        pp.send(values["hidden"].T)
        return
    assert pp.recv_object() == {"rids": list(range(2000))}
    for received in (pp.recv_tensor_dict(), pp.recv_tensor_dict(gather_group=groups.tp)):
        assert list(received) == list(values)
        assert received.pop("plain") == values["plain"]
        for key, tensor in received.items():
            torch.testing.assert_close(tensor, values[key], rtol=0, atol=0)
    pp.send_object("thanks")
    assert torch.equal(pp.recv(values["hidden"].new_empty(3, 4)), values["hidden"].T)


def check_duplicate(groups):
    """The two ranks enter the two groups in opposite orders, from a thread each."""
    both = [(groups.tp, 1), (groups.prefill_tp, 10)][:: -1 if groups.tp.rank else 1]
    with ThreadPoolExecutor(2) as threads:
        sums = threads.map(lambda each: each[0].all_reduce(torch.tensor([each[1]])).item(), both)
    assert list(sums) == [2 * term for _, term in both]


async def tp_and_pp(ports, place, addresses, backend):
    if place.role == "prefill":
        groups = ParallelGroups(group_layout(2, 2), device_of(backend), duplicate_tp=True)
        check_duplicate(groups)
        check_collectives(groups.tp)
        check_collectives(groups.moe_ep)  # a group of one
        check_sends(groups)


async def context_and_experts(ports, place, addresses, backend):
    if place.role == "decode":
        return None
    groups = ParallelGroups(group_layout(4, cp_size=2, ep_size=2), device_of(backend))
    check_collectives(groups.tp)
    me = torch.tensor([place.rank], device=groups.tp.device)
    names = ("attn_tp", "attn_cp", "moe_tp", "moe_ep", "moe_dp")
    return {name: getattr(groups, name).all_gather(me).tolist() for name in names}


async def ring(ports, place, addresses, resources):
    if place.role == "decode":
        return None
    tp, over_sockets = resources.groups.tp, []
    channel, gather = tp.channel, tp.channel._all_gather
    channel._all_gather = lambda block: over_sockets.append(len(block)) or gather(block)
    # The writer laps the ring many times, and has to wait for a slow reader.
    for n in range(10 * CHUNKS):
        time.sleep(0.01 * (tp.rank == 2 and n % 20 == 0))
        message = bytes([n]) * (n * 997 % 5000)
        assert channel.broadcast(message if tp.rank == 1 else b"", source=1) == message
    assert channel.broadcast(b"x" * (CHUNK_BYTES - 4)) == b"x" * (CHUNK_BYTES - 4)
    assert await ports.tp.broadcast("intake", []) == []
    assert not over_sockets

    large = bytes(range(256)) * (CHUNK_BYTES // 256)
    assert channel.broadcast(large if tp.rank == 3 else b"", source=3) == large
    messages = [b"", large, b"small", large[1:]]
    assert channel.all_gather(messages[tp.rank]) == messages
    assert channel.broadcast(b"after") == b"after"
    assert over_sockets
    del channel._all_gather
    return "checked"
