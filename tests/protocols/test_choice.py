from itertools import product
from typing import get_args

import pytest
from msgspec.structs import replace

from pdsim.protocols.choice import Fabric, choose_all_reduce, custom_stages
from pdsim.scenario.hardware import AllReduceFit, load_hardware
from pdsim.scenario.schema import AllReduceChoice, Link
from pdsim.sim.interconnect import Interconnect

MIB = 2**20


def fabric(world_size=4, capability=9, **changes):
    given = {"multicast": True, "nccl_version": 22809} | changes
    return Fabric(world_size=world_size, compute_capability=capability, **given)


@pytest.mark.parametrize(
    ("group", "dtype", "size_bytes", "alignment_bytes", "expected"),
    [
        (fabric(), "bf16", 4096, 16, "custom"),
        (fabric(3, 8, multicast=False), "fp32", 16 * MIB, 16, "custom"),
        (fabric(2, nvlink=False), "fp16", 4096, 16, "custom"),
        (fabric(4, nvlink=False), "fp16", 4096, 16, "nccl"),
        (fabric(), "bf16", 16 * MIB + 16, 16, "nccl"),
        (fabric(), "bf16", 4104, 16, "nccl"),
        (fabric(), "bf16", 4096, 2, "nccl"),
        (fabric(), "int64", 4096, 16, "nccl"),
        (fabric(), "bf16", 0, 16, "nccl"),
        (fabric(16), "bf16", 4096, 16, "nccl"),
        (fabric(peer_access=False), "bf16", 4096, 16, "nccl"),
        (fabric(custom_kernels=False), "bf16", 4096, 16, "nccl"),
        (fabric(capability=0), "bf16", 6, 2, "shm"),
        (fabric(capability=0), "int64", 4096, 16, "gloo"),
        (fabric(capability=0, peer_access=False), "bf16", 4096, 16, "gloo"),
    ],
)
def test_the_default_is_sglangs(group, dtype, size_bytes, alignment_bytes, expected):
    assert choose_all_reduce(group, dtype, size_bytes, alignment_bytes) == expected


@pytest.mark.parametrize(
    ("capability", "world_size", "most_kib"),
    [(9, 2, 2048), (9, 4, 128), (9, 8, 64), (10, 4, 640), (10, 8, 256), (8, 4, 1024)],
)
def test_where_custom_goes_to_two_stages(capability, world_size, most_kib):
    group = fabric(world_size, capability)
    assert [custom_stages(group, most_kib * 1024 + more) for more in (0, 16)] == [1, 2]


@pytest.mark.parametrize("capability", [9, 10])
@pytest.mark.parametrize(
    ("world_size", "algorithm", "below_mib"),
    [(2, "two-shot", 64), (4, "multimem", 64), (6, "multimem", 128), (8, "multimem", 128)],
)
def test_symmetric_memory_takes_over_from_custom_strictly_below_its_limit(
    capability, world_size, algorithm, below_mib
):
    chosen = [
        choose_all_reduce(fabric(world_size, capability), "bf16", size, forced="torch-symm-mem")
        for size in (16 * MIB, below_mib * MIB - 4, below_mib * MIB)
    ]
    assert chosen == ["custom", algorithm, "nccl"]


@pytest.mark.parametrize(
    ("group", "dtype"),
    [
        (fabric(multicast=False), "bf16"),
        (fabric(3), "bf16"),
        (fabric(capability=8), "bf16"),
        (fabric(), "fp32"),
    ],
)
def test_what_symmetric_memory_is_not_tuned_for(group, dtype):
    assert choose_all_reduce(group, dtype, 20 * MIB, forced="torch-symm-mem") == "nccl"


@pytest.mark.parametrize(
    "forced", sorted({*get_args(AllReduceChoice)} - {"auto", "shm", "torch-symm-mem"})
)
def test_a_scenario_can_force_one(forced):
    assert choose_all_reduce(fabric(2), "bf16", 4096, forced=forced) == forced


def test_deterministic_does_not_depend_on_the_size_or_the_fabric():
    groups = fabric(), fabric(16, peer_access=False), fabric(capability=0)
    for group, size_bytes in product(groups, (2, 4096, 2**30)):
        assert choose_all_reduce(group, "bf16", size_bytes, 2, "deterministic") == "deterministic"


def test_a_forced_choice_falls_back():
    assert choose_all_reduce(fabric(), "fp32", 64, forced="quick") == "custom"
    assert choose_all_reduce(fabric(), "bf16", 64, forced="shm") == "custom"
    assert choose_all_reduce(fabric(capability=0), "bf16", 64, forced="custom") == "gloo"
    assert choose_all_reduce(fabric(multicast=False), "bf16", 64, forced="multimem") == "two-shot"
    assert choose_all_reduce(fabric(), "fp16", 64, forced="two-shot") == "nccl"
    assert choose_all_reduce(fabric(), "bf16", 72, forced="lamport") == "nccl"
    assert choose_all_reduce(fabric(nccl_version=22702), "bf16", 64, forced="nccl-window") == "nccl"


def test_without_multicast_nothing_chooses_multimem():
    for world_size, capability, forced, dtype in product(
        range(2, 17), range(7, 13), get_args(AllReduceChoice), ("bf16", "fp16", "fp32")
    ):
        group = fabric(world_size, capability, multicast=False)
        assert choose_all_reduce(group, dtype, 4096, forced=forced) != "multimem"


def test_the_simulator_times_the_algorithm_that_is_chosen():
    fits = (AllReduceFit(4, 20, 1e9), AllReduceFit(4, 5, 1e9, "multimem"))
    hardware = replace(load_hardware("h100-sxm"), all_reduce=fits)

    def microseconds(size_bytes, dtype="bf16", forced="multimem", **changes):
        wires = Interconnect(replace(hardware, **changes), Link(), dtype, forced)
        return round(wires.all_reduce_ns(4, size_bytes) / 1e3)

    assert microseconds(MIB) == 5
    assert microseconds(64 * MIB) == 20
    assert microseconds(MIB, dtype="fp16") == 20
    assert microseconds(MIB, forced="nccl") == 20
    assert microseconds(MIB, multicast=False) == 20
