"""Each feature of the scheduler, and all together, gives the simulator's tokens on real ranks."""

import pytest

from pdsim.scenario.resolve import resolve
from tests.backends.support import world
from tests.backends.test_matrix import check_against_simulator
from tests.engine.features import FEATURES, busy

WORLDS = [world("cpu", "mooncake"), world("gpu", "mooncake")]


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("backend", WORLDS)
def test_tokens_at_tp1to1(backend, feature, record_property):
    record_property("row", feature)
    check_against_simulator(backend, resolve(busy(feature)), record_property)


@pytest.mark.parametrize("backend", [*WORLDS, world("cpu", "gloo"), world("gpu", "nccl")])
def test_tokens_at_tp2to1(backend, record_property):
    record_property("row", "all, TP 2 to 1")
    check_against_simulator(backend, resolve(busy("all", "prefill.tp_size=2")), record_property)


@pytest.mark.parametrize("backend", WORLDS)
def test_tokens_of_mixed_batches_at_dp2(backend, record_property):
    record_property("row", "all_mixed, DP attention")
    groups = "decode.tp_size=2", "decode.dp_size=2", "decode.enable_dp_attention=true"
    check_against_simulator(backend, resolve(busy("all_mixed", *groups)), record_property)
