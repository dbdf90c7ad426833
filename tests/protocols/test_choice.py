from itertools import product
from typing import get_args

import pytest
from msgspec.structs import replace

from pdsim.protocols.choice import Fabric, choose_all_reduce
from pdsim.scenario.hardware import AllReduceFit, load_hardware
from pdsim.scenario.schema import AllReduceChoice, Link
from pdsim.sim.interconnect import Interconnect

MIB = 2**20


def fabric(world_size=4, capability=9, **changes):
    given = {"multicast": True, "nccl_version": 22809} | changes
    return Fabric(world_size=world_size, compute_capability=capability, **given)


@pytest.mark.parametrize(
    ("capability", "world_size", "algorithm", "below_mib"),
    [
        (9, 2, "two-shot", 64),
        (9, 4, "multimem", 32),
        (9, 6, "multimem", 64),
        (9, 8, "multimem", 64),
        (10, 2, "two-shot", 64),
        (10, 4, "two-shot", 32),
        (10, 6, "multimem", 128),
        (10, 8, "multimem", 128),
    ],
)
def test_symmetric_memory_is_chosen_strictly_below_its_limit(
    capability, world_size, algorithm, below_mib
):
    group = fabric(world_size, capability, nccl_version=0)
    assert choose_all_reduce(group, "bf16", below_mib * MIB - 4) == algorithm
    assert choose_all_reduce(group, "bf16", below_mib * MIB) == "nccl"


@pytest.mark.parametrize(
    ("group", "dtype", "size_bytes", "alignment_bytes", "expected"),
    [
        (fabric(multicast=False), "bf16", 4096, 16, "nccl-window"),
        (fabric(multicast=False, nccl_version=22703), "bf16", 4096, 16, "nccl-window"),
        (fabric(multicast=False, nccl_version=22702), "bf16", 4096, 16, "nccl"),
        (fabric(), "fp32", 4096, 16, "nccl-window"),
        (fabric(), "bf16", 4098, 16, "nccl-window"),
        (fabric(), "bf16", 4096, 2, "nccl-window"),
        (fabric(3), "bf16", 4096, 16, "nccl-window"),
        (fabric(capability=8), "bf16", 4096, 16, "nccl-window"),
        (fabric(), "bf16", 65 * MIB, 16, "nccl"),
        (fabric(), "int64", 4096, 16, "nccl"),
        (fabric(), "bf16", 0, 16, "nccl"),
        (fabric(peer_access=False), "bf16", 4096, 16, "nccl"),
    ],
)
def test_what_symmetric_memory_cannot_take(group, dtype, size_bytes, alignment_bytes, expected):
    assert choose_all_reduce(group, dtype, size_bytes, alignment_bytes) == expected


@pytest.mark.parametrize("forced", get_args(AllReduceChoice)[1:])
def test_a_scenario_can_force_one(forced):
    assert choose_all_reduce(fabric(2), "fp32", 4096, forced=forced) == forced


def test_a_forced_choice_falls_back():
    assert choose_all_reduce(fabric(multicast=False), "bf16", 64, forced="multimem") == "two-shot"
    assert choose_all_reduce(fabric(), "fp16", 64, forced="two-shot") == "nccl"
    assert choose_all_reduce(fabric(), "bf16", 72, forced="lamport") == "nccl"
    assert choose_all_reduce(fabric(nccl_version=0), "bf16", 64, forced="nccl-window") == "nccl"


def test_without_multicast_nothing_chooses_multimem():
    for world_size, capability, forced, dtype in product(
        range(2, 17), range(7, 13), get_args(AllReduceChoice), ("bf16", "fp16", "fp32")
    ):
        group = fabric(world_size, capability, multicast=False)
        assert choose_all_reduce(group, dtype, 4096, forced=forced) != "multimem"


def test_the_simulator_times_the_algorithm_that_is_chosen():
    fits = (AllReduceFit(4, 20, 1e9), AllReduceFit(4, 5, 1e9, "multimem"))
    hardware = replace(load_hardware("h100-sxm"), all_reduce=fits)

    def microseconds(size_bytes, dtype="bf16", forced="auto", **changes):
        wires = Interconnect(replace(hardware, **changes), Link(), dtype, forced)
        return round(wires.all_reduce_ns(4, size_bytes) / 1e3)

    assert microseconds(MIB) == 5
    assert microseconds(32 * MIB) == 20
    assert microseconds(MIB, dtype="fp32") == 20
    assert microseconds(MIB, forced="nccl") == 20
    assert microseconds(MIB, multicast=False) == 20
