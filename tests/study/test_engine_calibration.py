"""Calibration from another engine's timings. The figures are made up, in its files' formats."""

import json

import pytest

import pdsim
from pdsim.scenario.hardware import load_hardware

COLOCATED = {"colocated": True, "prefill": {"disable_radix_cache": True}}
ONE_LENGTH = [(1, 0.014, 0.0089), (8, 0.0547, 0.0093), (16, 0.1056, 0.0095)]


def one_batch(rows, input_len=256):
    keys = "batch_size", "prefill_latency", "median_decode_latency"
    lengths = {"input_len": input_len, "output_len": 32}
    return [dict(zip(keys, row, strict=True)) | lengths for row in rows]


def calibrated(folder, records):
    (file := folder / "result.jsonl").write_text("\n".join(map(json.dumps, records)))
    return pdsim.calibrate(COLOCATED, timings=file, out=folder / "fit")


def predicted(folder, **workload):
    keys = {"hardware": str(folder / "fit/profile.yaml"), "workload": {"requests": 1} | workload}
    return pdsim.run(COLOCATED | keys).result


def test_one_length_leaves_attention_at_its_base_and_says_so(tmp_path):
    profile = calibrated(tmp_path, one_batch(ONE_LENGTH))
    assert profile.efficiency.attention == load_hardware("h100-sxm").efficiency.attention
    assert "prefill attention" in profile.calibration.undetermined
    assert not profile.calibration.warnings
    result = predicted(tmp_path, input_tokens=4096, output_tokens=2)
    assert 110 <= result.median_ttft_ms <= 150
    assert "is measured" in result.trust[0] and "prefill attention" in result.trust[0]


def test_the_results_of_bench_one_batch_server(tmp_path):
    lengths = {"input_len": 1024, "output_len": 100}
    records = [
        {"batch_size": size, "latency": 1 + 0.03 * size, "last_ttft": 0.03 * size} | lengths
        for size in (1, 8, 32)
    ]
    assert "bench_one_batch_server" in calibrated(tmp_path, records).calibration.source
    result = predicted(tmp_path, input_tokens=1024, output_tokens=100)
    assert result.median_tpot_ms == pytest.approx(10, rel=0.15)


def test_a_slower_first_pass_is_left_out(tmp_path):
    first = [(size, 1.4 * prefill_s, decode_s) for size, prefill_s, decode_s in ONE_LENGTH]
    twice = calibrated(tmp_path, one_batch(first + ONE_LENGTH))
    assert twice.efficiency == calibrated(tmp_path, one_batch(ONE_LENGTH)).efficiency


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ([(size, each, 0.0046) for size, each, _ in ONE_LENGTH], "of the hardware's peak"),
        ([*ONE_LENGTH, (4, 0.09, 0.009), (12, 0.05, 0.009)], "the prefill fit is off by"),
    ],
)
def test_a_doubtful_fit_warns_now_and_in_every_prediction(tmp_path, rows, warning):
    assert warning in str(calibrated(tmp_path, one_batch(rows)).calibration.warnings)
    assert warning in str(predicted(tmp_path, input_tokens=8, output_tokens=2).trust)


def test_a_served_result_alone(tmp_path):
    lengths = {"random_input_len": 512, "random_output_len": 64, "random_range_ratio": 1.0}
    totals = {"completed": 16, "total_input_tokens": 8192, "total_output_tokens": 1024}
    load = {"dataset_name": "random-ids", "max_concurrency": 1, "request_rate": float("inf")}
    figures = {"duration": 13.4, "median_ttft_ms": 80, "median_tpot_ms": 12}
    calibrated(tmp_path, [lengths | totals | load | figures])
    result = predicted(tmp_path, input_tokens=512, output_tokens=64)
    assert result.median_ttft_ms == pytest.approx(80, rel=0.1)
    assert result.median_tpot_ms == pytest.approx(12, rel=0.05)
