"""Run on every rank, by test_all_reduce.py. The prefill replica is the one under test."""

import os
import time

import pytest
import torch
from pdsim_backends.groups.all_reduce import TIMEOUT_VARIABLE, RanksMissing
from pdsim_backends.transports.mover import SideStream
from torch.profiler import ProfilerActivity, profile

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def terms(tp, elements, dtype, whole=True):
    """Every rank's. Small whole numbers add up exactly in any order and any type."""
    generator = torch.Generator(tp.device).manual_seed(elements)
    values = torch.randn(tp.size, elements, generator=generator, device=tp.device)
    return ((8 * values).round().clamp(-30, 30) if whole else values).to(dtype)


def added(terms):
    return sum(term.float() for term in terms)


def check_sum(tp, elements, dtype, empty=None):
    everyone = terms(tp, elements, dtype)
    own = empty([elements], dtype).copy_(everyone[tp.rank]) if empty else everyone[tp.rank].clone()
    assert torch.equal(tp.all_reduce(own), added(everyone).to(dtype)), (elements, dtype)


def captured(tp, tensor):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        total = tp.all_reduce(tensor)
    return graph, total


async def exact(ports, place, addresses, forced, resources):
    """Gives the algorithms that each dtype got."""
    if place.role == "decode":
        return None
    tp, used = resources.groups.tp, {}
    tp.prefer(forced)
    for dtype in DTYPES:
        tp.all_reduces.clear()
        # One block; several; slices of unequal length, in two stages; and one stage again.
        for elements in (8, 12_296, 1_200_008, 64):
            check_sum(tp, elements, dtype)
        used[str(dtype)] = list(tp.all_reduces)
        check_sum(tp, 7, dtype)
    # An address that is misaligned on one rank only.
    ones = torch.ones(9, dtype=torch.bfloat16, device=tp.device)
    assert tp.all_reduce(ones[tp.rank % 2 :][:8]).tolist() == [tp.size] * 8
    with tp.symmetric_pool() as empty:
        kept = empty([5], torch.float32).fill_(7)
        for elements in (1_200_008, 64):
            check_sum(tp, elements, torch.bfloat16, empty)
        check_sum(tp, 4096, torch.bfloat16)
        assert kept.tolist() == [7] * 5
    if tp.device.type == "cuda":
        for elements in (64, 1_200_008):
            tensor = torch.ones(elements, dtype=torch.bfloat16, device=tp.device)
            graph, total = captured(tp, tensor)
            for value in (1, 2, 3):
                tensor.fill_(value + tp.rank)
                torch.cuda.synchronize()
                with SideStream(tp.device).finished():
                    graph.replay()
                assert total.unique().tolist() == [sum(range(value, value + tp.size))]
            check_sum(tp, 64, torch.bfloat16)
    return used


async def copies(ports, place, addresses, forced, resources):
    """How often torch copies an ordinary tensor, and one from the pool, to sum it."""
    if place.role == "decode":
        return None
    tp, counts = resources.groups.tp, []
    tp.prefer(forced)
    with tp.symmetric_pool() as empty:
        pooled = empty([64], torch.bfloat16).zero_()
        for tensor in (pooled.clone(), pooled):
            with profile(activities=[ProfilerActivity.CPU]) as profiled:
                tp.all_reduce(tensor)
            counts.append([event.name for event in profiled.events()].count("aten::copy_"))
    return counts


async def deterministic(ports, place, addresses, resources):
    if place.role == "decode":
        return
    tp = resources.groups.tp
    tp.prefer("deterministic")
    everyone = terms(
        tp, 4_500_001, torch.float32, whole=False
    )  # past the custom all-reduce's limit
    assert not torch.equal(added(everyone), added(everyone.flip(0))), "the order has no effect"
    for elements in (3, 4096, 300_000, 4_500_001):
        total = tp.all_reduce(everyone[tp.rank, :elements].clone())
        assert torch.equal(total, added(everyone)[:elements])
    assert list(tp.all_reduces) == ["deterministic"]


def share_of_quick_bound(everyone, total):
    """The worst error, as a share of what `quick` allows. Rows are ranks."""
    ranks, elements = everyone.shape
    blocks = torch.nn.functional.pad(everyone.float(), (0, -elements % 32)).view(ranks, -1, 32)
    bound = (blocks.abs().amax(2).sum(0) / 127).repeat_interleave(32)[:elements]
    rounding = total.float().abs() * torch.finfo(total.dtype).eps / 2
    return ((total.float() - added(everyone)).abs() / (bound + rounding)).max().item()


async def quick(ports, place, addresses, resources):
    if place.role == "decode":
        return None
    tp, shares = resources.groups.tp, []
    tp.prefer("quick")
    for dtype in DTYPES[:2]:
        for elements in (8, 12_296, 9_000_008):  # the last takes two launches
            everyone = terms(tp, elements, dtype, whole=False)
            everyone[:, ::1000] *= 100
            total = tp.all_reduce(everyone[tp.rank].clone())
            shares.append(share_of_quick_bound(everyone, total))
            bits = total.view(torch.int16).sum().item()
            assert tp.all_gather_object(bits) == [bits] * tp.size
    assert list(tp.all_reduces) == ["quick"]
    check_sum(tp, 64, torch.float32)
    return max(shares)


async def replay_without_the_last_rank(ports, place, addresses, forced, resources):
    """The launcher then reports the first rank's timeout, which is all that this leaves behind."""
    if place.role == "decode":
        return
    tp = resources.groups.tp
    os.environ[TIMEOUT_VARIABLE] = "2"
    tp.prefer(forced)
    graph, _ = captured(tp, torch.ones(64, dtype=torch.bfloat16, device=tp.device))
    if tp.rank + 1 < tp.size:
        began_s = time.monotonic()
        for _ in range(10):
            graph.replay()
        torch.cuda.synchronize()
        assert time.monotonic() - began_s < 10, "later kernels waited all over again"
        with pytest.raises(RanksMissing):
            tp.raise_if_timed_out()
