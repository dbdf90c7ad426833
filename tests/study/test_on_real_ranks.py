"""Calibration and validation on the CPU. Its timings are too noisy to hold to a tolerance."""

import json
from pathlib import Path

import pytest

import pdsim
from pdsim.cli.main import main
from pdsim.core.errors import InputError
from pdsim.core.queues import STAGES
from tests.backends.support import pool

pytestmark = pytest.mark.real

TINY = {
    "model": {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "num_attention_heads": 2,
        "vocab_size": 200,
        "max_position_embeddings": 512,
    },
    "dtype": "fp32",
    "shared_card": True,
    "prefill": {"max_total_tokens": 2048},
    "decode": {"max_total_tokens": 2048},
    "workload": {"requests": 6, "rate_per_s": 50, "input_tokens": 100, "output_tokens": 8},
}


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    out = tmp_path_factory.mktemp("calibration")
    return pdsim.calibrate(TINY, backend="cpu", out=out), out


def test_calibration_measures_every_part_and_refits_to_the_same_profile(calibrated, tmp_path):
    hardware, out = calibrated
    assert set(hardware.calibration.residuals) == {
        "prefill",
        "decode",
        "launch",
        "gloo",
        "mooncake",
    }
    timings = json.loads((out / "timings.json").read_text())
    assert {"tick_us", "turn_us", "host_copy_gb_per_s"} <= timings.keys()
    assert hardware.calibration.reach.prefill_context == 512
    assert pdsim.calibrate(TINY, timings=out / "timings.json", out=tmp_path) == hardware


def test_validation_compares_every_stage_and_can_be_predicted_again(calibrated, tmp_path):
    scenario = TINY | {"hardware": str(calibrated[1] / "profile.yaml")}
    validation = pdsim.validate(scenario, backend="cpu", transport="gloo", out=tmp_path)
    assert [(run.verdict, run.completed) for run in validation.measured] == [("ok", 6)] * 3
    assert [row.name for row in validation.stages] == list(STAGES)
    again = pdsim.validate(scenario, measured=tmp_path / "result.json")
    assert (again.metrics, again.stages) == (validation.metrics, validation.stages)


def test_a_profile_of_another_device_is_refused(calibrated, tmp_path):
    hardware, out = calibrated
    timings = (out / "timings.json").read_text().replace(hardware.calibration.device, "Other X1")
    (tmp_path / "timings.json").write_text(timings)
    pdsim.calibrate(TINY, timings=tmp_path / "timings.json", out=tmp_path)
    with pytest.raises(InputError, match="calibrated on Other X1, and this machine has"):
        pdsim.validate(TINY | {"hardware": str(tmp_path / "profile.yaml")}, backend="cpu")


def test_a_real_run_that_does_not_finish_is_no_pass():
    slow = {"model": "toy", "timing": {"decode_ms": 100}}
    slow["workload"] = {"requests": 1, "input_tokens": 8, "output_tokens": 5000}
    validation = pdsim.validate(slow, backend="cpu", transport="gloo", timeout_s=3)
    assert validation.verdict == "inconclusive"


def test_a_hang_is_the_verdict_and_exits_with_1(capsys):
    patch = Path(__file__).parents[1] / "backends" / "planted.py:SkipsAForwardPass"
    overrides = [f"patches=['{patch}']", "decode={tp_size: 2, disable_overlap_schedule: true}"]
    with pytest.raises(SystemExit) as exit:
        main(["validate", "toy", "--backend", "cpu", *(f"--set={each}" for each in overrides)])
    assert exit.value.code == 1
    assert capsys.readouterr().out.startswith("deadlock: ")


def test_all_reduce_is_timed_at_every_size():
    from pdsim_backends.calibration.measure import time_all_reduce

    timings = time_all_reduce(pool("cpu"), 2)
    assert {(each.ranks, each.algorithm) for each in timings} == {(2, "shm")}
    assert timings[-1].size_bytes == 2**26
    assert timings[-1].time_us > min(each.time_us for each in timings)
