import random

import pytest

pytestmark = pytest.mark.real

ROWS = 96


def random_region(rng, planes, row_bytes, rows):
    from pdsim_backends.transports.region import Region

    from pdsim.core.pages import join

    spare_bytes = rng.choice([0, 0, row_bytes, 3 * row_bytes])
    stride = row_bytes + spare_bytes
    chosen = rng.sample(range(ROWS), rows)
    runs = ()
    for row in rng.choice([chosen, sorted(chosen), range(7, 7 + rows)]):
        runs = join(runs, ((row, 1),))
    offset = rng.choice([0, ROWS * stride]) + rng.choice([0, spare_bytes])
    return Region("kv", offset, planes, ROWS * stride, stride, row_bytes, runs)


def byte_offsets(region):
    return [
        region.offset_bytes
        + plane * region.plane_stride_bytes
        + row * region.row_stride_bytes
        + byte
        for plane in range(region.planes)
        for first, count in region.runs
        for row in range(first, first + count)
        for byte in range(region.row_bytes)
    ]


@pytest.mark.parametrize("seed", range(60))
def test_every_way_of_moving_a_region_moves_its_bytes_and_no_others(seed):
    import torch
    from pdsim_backends.transports.region import copy, pieces

    rng = random.Random(seed)
    shape = rng.randint(1, 4), rng.choice([1, 6, 12, 16, 24, 32]), rng.randint(1, 80)
    source, target = random_region(rng, *shape), random_region(rng, *shape)
    # Any bit pattern, NaNs included, must survive being copied as a wider type.
    memory = torch.frombuffer(bytearray(rng.randbytes(70_000)), dtype=torch.uint8)
    expected, direct, staged, pieced = (torch.zeros_like(memory) for _ in range(4))
    expected[byte_offsets(target)] = memory[byte_offsets(source)]

    copy(source, memory, target, direct)
    for sent, received in zip(source.split(500), target.split(500), strict=True):
        staging = torch.empty(sent.size_bytes, dtype=torch.uint8)
        copy(sent, memory, sent.packed(), staging)
        copy(received.packed(), staging, received, staged)
    for start, to, length in zip(*pieces(source, target), strict=True):
        pieced[to : to + length] = memory[start : start + length]
    assert [torch.equal(each, expected) for each in (direct, staged, pieced)] == [True] * 3


def test_runs_that_are_contiguous_at_both_ends_are_one_piece():
    from pdsim_backends.transports.region import Region, pieces

    source = Region("kv", 0, 2, 1000, 10, 10, ((0, 8),))
    target = Region("kv", 0, 2, 2000, 10, 10, ((20, 5), (3, 3)))
    assert [part.tolist() for part in pieces(source, target)] == [
        [0, 50, 1000, 1050],
        [200, 30, 2200, 2030],
        [50, 30, 50, 30],
    ]
