import pytest
from pdsim_backends.groups.layout import group_layout

from pdsim.core.errors import InputError
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve


def test_every_kind_of_group():
    layout = group_layout(tp_size=8, pp_size=2, dp_size=2, cp_size=2, ep_size=4)
    of_rank_13 = {
        name: list(next(group for group in groups if 13 in group))
        for name, groups in layout.items()
    }
    assert of_rank_13 == {
        "tp": [8, 9, 10, 11, 12, 13, 14, 15],
        "pp": [5, 13],
        "attn_tp": [12, 13],
        "attn_cp": [13, 15],
        "moe_tp": [12, 13],
        "moe_ep": [9, 11, 13, 15],
        "moe_dp": [13, 15],
    }
    for groups in layout.values():
        assert sorted(rank for group in groups for rank in group) == list(range(16))


def test_experts_in_data_parallel_copies():
    layout = group_layout(tp_size=8, ep_size=2, moe_dp_size=2)
    firsts = [list(layout[name][0]) for name in ("moe_tp", "moe_ep", "moe_dp")]
    assert firsts == [[0, 1], [0, 2], [0, 4]]


@pytest.mark.parametrize(
    "prefill",
    [{"tp_size": 4, "pp_size": 2}, {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True}],
)
def test_it_agrees_with_the_simulator(prefill):
    deployment = resolve(load_scenario({"model": "toy", "prefill": prefill}))
    for place in deployment.replica("prefill", 0):
        layout = group_layout(place.layout.tp_size, place.layout.pp_size, place.layout.dp_size)
        for name in ("tp", "pp", "attn_tp"):
            assert place.group_ranks(name) in layout[name]


@pytest.mark.parametrize("sizes", [{"dp_size": 3}, {"dp_size": 4, "cp_size": 2}, {"ep_size": 8}])
def test_sizes_must_divide(sizes):
    with pytest.raises(InputError, match="tp_size 4 must be a multiple"):
        group_layout(4, **sizes)
