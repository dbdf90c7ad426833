import shlex
from typing import get_args

import pytest

import pdsim
from pdsim.scenario.bundled import bundled_scenarios
from pdsim.scenario.resolve import resolve
from pdsim.study.triage.candidates import known_bugs
from pdsim.study.triage.result import Category
from tests.triage.lines import crash, decode_batch, sglang, statistics, vllm

LEAK = "ValueError: pool memory leak detected!"


def test_every_known_bug_is_bundled():
    assert set(known_bugs()) <= set(bundled_scenarios())
    offered = {category for known in known_bugs().values() for category in known.categories}
    assert offered == set(get_args(Category))


@pytest.mark.parametrize(
    ("rank", "sizes"),
    [("TP3", (4, 1)), ("TP31", (8, 1)), ("DP1 TP7", (8, 2)), ("DP71 TP71", (8, 8))],
)
def test_a_command_runs_on_the_layout_or_on_a_smaller_one_like_it(rank, sizes, tmp_path):
    (tmp_path / "a.log").write_text(decode_batch(0, rank) + crash(1, rank, LEAK))
    result = pdsim.triage(tmp_path)
    _, _, name, *flags = shlex.split(result.candidates[0].command)
    scenario = pdsim.load(name, flags[1::2])
    resolve(scenario)
    assert (scenario.decode.tp_size, scenario.decode.dp_size) == sizes
    is_scaled = result.layout["decode.tp_size"] > sizes[0]
    assert any("scale" in note for note in result.notes) == is_scaled


@pytest.mark.parametrize(
    "arguments",
    [
        "ServerArgs(model_path='/m', tp_size=8, dp_size=2, enable_dp_attention=True, "
        "disaggregation_mode='decode')",
        "{'model_path': '/m', 'tp_size': 8, 'dp_size': 2, 'enable_dp_attention': True, "
        "'disaggregation_mode': 'decode'}",
    ],
)
def test_the_layout_is_that_of_the_logged_arguments(arguments, tmp_path):
    log = sglang(0, "", f"server_args={arguments}") + crash(1, "DP0 TP0", LEAK)
    (tmp_path / "a.log").write_text(log)
    result = pdsim.triage(tmp_path)
    assert result.candidates[0].command.endswith(
        "--set decode.tp_size=8 --set decode.dp_size=2 --set decode.enable_dp_attention=true"
    )
    assert result.notes == []


def test_vllms_side_may_come_from_the_files_name(tmp_path):
    log = vllm(0, "APIServer", "non-default args: {'model': '/m', 'tensor_parallel_size': 4}")
    (tmp_path / "prefill.log").write_text(log + statistics(1, 9, 1, 0))
    assert pdsim.triage(tmp_path).layout["prefill.tp_size"] == 4
