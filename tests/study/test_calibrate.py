import json
import os
import random
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

import pdsim
from pdsim.core.errors import InputError
from pdsim.core.timings import (
    AllReduceTiming,
    BatchTiming,
    Device,
    Timings,
    TransportTimings,
    WriteTiming,
)
from pdsim.scenario.hardware import (
    Efficiency,
    Overhead,
    Throttle,
    Tiles,
    for_own_executor,
    load_hardware,
)
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.sim.cost import CostModel
from pdsim.sim.power import Governor
from pdsim.study.calibrate.fit import fit_sum

HEADER = "kind,batch_size,new_tokens,cached_tokens,time_ms"
SHAPES = [("prefill", 1, new, cached) for new in (128, 512, 1024, 4096) for cached in (0, 8192)]
SHAPES += [("decode", size, 1, cached) for size in (1, 16, 64) for cached in (128, 2048)]
UNSEEN = [("prefill", 3, 256, 3072), ("decode", 40, 1, 700)]
TRUE_TERMS = {
    "efficiency": Efficiency(matmul=0.45, attention=0.25, memory=0.8, kv_memory=0.6),
}
OWN_OVERHEAD = Overhead(layer_us=30, request_us=5)


def time_ms(hardware, kind, size, new, cached):
    cost = CostModel(replace(resolve(load_scenario({})), hardware=hardware), kind)
    if kind == "prefill":
        return cost.prefill_ns([(cached, new)] * size, size * new) / 1e6
    return cost.decode_ns(size, size * (cached + 1), size)[0] / 1e6


def true_ms(*shape):
    return time_ms(replace(load_hardware("h100-sxm"), **TRUE_TERMS), *shape)


def own_ms(*shape, **terms):
    plain = for_own_executor(load_hardware("h100-sxm"))
    return time_ms(replace(plain, overhead=OWN_OVERHEAD, **TRUE_TERMS, **terms), *shape)


def host_ms(size):
    return CostModel(resolve(load_scenario({})), "decode").launch_ns(size, 0) / 1e6


def csv_text(scale=1):
    rows = [",".join(map(str, (*shape, f"{true_ms(*shape) * scale:.4f}"))) for shape in SHAPES]
    return "\n".join([HEADER, *rows])


def fit(folder, content, scenario=None, name="timings.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return pdsim.calibrate(scenario or {}, timings=folder / name, out=folder / "out")


def own_timings(device, scale=1, tiles=None, **keys):
    terms = {"tiles": tiles} if tiles else {}
    batches = [BatchTiming(*shape, own_ms(*shape, **terms) * scale) for shape in SHAPES]
    timings = Timings(source="a test", backend="gpu", device=device, batches=batches, **keys)
    return msgspec.json.encode(timings)


@pytest.fixture
def profile(tmp_path):
    fit(tmp_path, csv_text())
    return tmp_path / "out" / "profile.yaml"


def test_a_fit_finds_the_terms_and_predicts_other_shapes(tmp_path):
    hardware = fit(tmp_path, csv_text())
    for term in ("matmul", "attention", "kv_memory"):
        found, true = (getattr(x, term) for x in (hardware.efficiency, TRUE_TERMS["efficiency"]))
        assert found == pytest.approx(true, rel=0.03)
    for shape in UNSEEN:
        assert time_ms(hardware, *shape) == pytest.approx(true_ms(*shape), rel=0.01)
    assert hardware.calibration.residuals["prefill"].worst_percent < 1


def test_an_outlier_shows_in_the_residuals(tmp_path):
    hardware = fit(tmp_path, f"{csv_text()}\ndecode,8,1,500,20")
    assert hardware.calibration.residuals["decode"].worst_percent > 40


def test_a_spreadsheets_csv_gives_the_same_profile(tmp_path):
    plain = fit(tmp_path, csv_text())
    saved = csv_text().replace(",", ";").replace(".", ",").replace("\n", ";x\r\n\r\n")
    saved = "Timings\r\n" + saved.replace("batch_size", "Batch Size").replace("decode", "Decode")
    assert fit(tmp_path, saved.encode("utf-16")) == plain


def test_bench_one_batch_results(tmp_path):
    runs = [
        {
            "run_name": "default",
            "batch_size": size,
            "input_len": length,
            "output_len": 16,
            "prefill_latency": (true_ms("prefill", size, length, 0) + host_ms(size)) / 1e3,
            "median_decode_latency": (true_ms("decode", size, 1, length + 7) + host_ms(size)) / 1e3,
        }
        for size in (1, 8, 32)
        for length in (256, 2048)
    ]
    hardware = fit(tmp_path, "\n".join(map(json.dumps, runs)), name="result.jsonl")
    assert "bench_one_batch" in hardware.calibration.source
    for shape in UNSEEN:
        assert time_ms(hardware, *shape) == pytest.approx(true_ms(*shape), rel=0.03)


def test_tiles_transports_collectives_and_the_host(tmp_path):
    writes = [
        WriteTiming(size, pieces, 0.3 + pieces * 0.002 + size / 20e6, 0.1 + size / 1e9)
        for size in (10**5, 10**8)
        for pieces in (64, 1024)
    ]
    calls = [AllReduceTiming(2, "two-shot", size, 9 + size / 300e3) for size in (10**4, 10**7)]
    tiles = Tiles(128, 256, (1, 1, 1, 1.12))
    keys = {"transports": {"nccl": TransportTimings(80, writes, 0.233)}, "all_reduces": calls}
    keys |= {"token_multiple": 128, "tick_us": 123, "turn_us": 45}
    hardware = fit(tmp_path, own_timings(Device("NVIDIA H100 80GB HBM3"), tiles=tiles, **keys))
    assert msgspec.structs.astuple(hardware.transports["nccl"]) == (80, 100, 2, 20, 200, 100, 1000)
    assert [msgspec.structs.astuple(x) for x in hardware.all_reduce] == [(2, 9, 300, "two-shot")]
    assert (hardware.overhead.tick_us, hardware.overhead.turn_us) == (123, 45)
    padded = ("prefill", 1, 400, 0)
    assert time_ms(hardware, *padded) == pytest.approx(own_ms(*padded, tiles=tiles), rel=0.01)


@pytest.mark.parametrize(
    ("name", "scale", "base"),
    [("NVIDIA A100-SXM4-80GB", 3, "a100-sxm"), ("Other X1", 500, "other-x1")],
)
def test_the_peaks_are_those_of_the_measured_device(tmp_path, name, scale, base):
    hardware = fit(tmp_path, own_timings(Device(name), scale))
    assert hardware.name == f"{base}-llama-3.1-8b"
    assert time_ms(hardware, *UNSEEN[0]) == pytest.approx(scale * own_ms(*UNSEEN[0]), rel=0.02)


@pytest.mark.parametrize("throttle", [Throttle(0.12, 50), None])
def test_a_power_limit_is_found_from_the_order_of_passes(tmp_path, throttle):
    governor, noise = Governor(throttle or Throttle(0, 50)), random.Random(0)
    batches, now_ns = [], 0
    for shape in [shape for _ in range(4) for shape in noise.sample(SHAPES, len(SHAPES))]:
        time_ns = own_ms(*shape) * 1e6 * noise.gauss(1, 0.001)
        if shape[0] == "prefill":
            time_ns = governor.run(now_ns, time_ns)
            now_ns += 2 * time_ns
        batches.append(BatchTiming(*shape, time_ns / 1e6))
    timings = Timings(source="a test", backend="gpu", batches=batches)
    hardware = fit(tmp_path, msgspec.json.encode(timings), name="timings.json")
    if throttle:
        assert hardware.throttle == Throttle(pytest.approx(0.12, rel=0.1), 50)
    else:
        assert hardware.throttle is None
    assert time_ms(hardware, *UNSEEN[0]) == pytest.approx(own_ms(*UNSEEN[0]), rel=0.015)


def test_the_bundled_measured_profile_is_the_fit_of_the_stored_timings(tmp_path):
    timings = Path(__file__).parents[2] / "reports/latency/bundled/timings.json"
    fitted, bundled = (
        pdsim.calibrate({}, timings=timings, out=tmp_path),
        load_hardware("h100-measured"),
    )
    for shape in SHAPES:
        assert time_ms(fitted, *shape) == pytest.approx(time_ms(bundled, *shape), rel=0.002)
    assert fitted.throttle == bundled.throttle


def test_no_cost_is_negative():
    costs, residual = fit_sum([(1, 1), (1, 2), (1, 3)], [10, 9, 8])
    assert costs == [pytest.approx(8.85, abs=0.01), 0]
    assert residual.worst_percent > 10


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "Timings are a CSV with the columns"),
        (f"{HEADER}\nprefill,1,128,0,9", "1 shapes of batch"),
        (f"{HEADER}\nprefil,1,128,0,9", ":2: kind: .* did you mean prefill"),
        (f"{HEADER}\n\nprefill,1,128,0,fast", ":3: time_ms: 'fast' is not a number"),
        (f"{HEADER}\nprefill,1,128,0,-1", "time_ms: expected a number above 0"),
        (f"{HEADER}\nprefill,1,128,0", "4 cells where the header has 5"),
        (f"{HEADER}\ndecode,1,128,0,9", "a decode step has 1"),
        (csv_text(scale=0.01), "check the units"),
        (csv_text(scale=1000), "check the units"),
        ('{"batch_size": 1}', ":1: needs the key input_len"),
        ('\n{"batch_size": 1, "input_', ":2: not a whole JSON object"),
        (own_timings(Device("x"), model_shape="2 layers"), "timings are of another model"),
    ],
    ids=range(12),
)
def test_bad_timings_are_refused_and_the_old_profile_stays(tmp_path, profile, content, cause):
    old = profile.read_bytes()
    with pytest.raises(InputError, match=cause):
        fit(tmp_path, content)
    assert profile.read_bytes() == old


def test_an_interrupt_while_writing_leaves_the_old_profile(tmp_path, profile, monkeypatch):
    old = {file.name: file.read_bytes() for file in profile.parent.iterdir()}

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, csv_text(scale=2))
    assert {file.name: file.read_bytes() for file in profile.parent.iterdir()} == old


def test_a_profile_cut_short_anywhere_is_refused(profile):
    text = profile.read_text().rstrip()
    for length in range(0, len(text), 23):
        profile.write_text(text[:length])
        with pytest.raises(InputError, match=r"profile\.yaml"):
            load_scenario({"hardware": str(profile)})


def test_an_edit_is_refused_until_the_checksum_is_removed(profile):
    lines = profile.read_text().replace("gpus_per_node: 8", "gpus_per_node: 4").splitlines()
    profile.write_text("\n".join(lines))
    with pytest.raises(InputError, match=r":2: checksum: .* cut short or changed"):
        load_scenario({"hardware": str(profile)})
    profile.write_text("\n".join(lines[2:]))
    assert resolve(load_scenario({"hardware": str(profile)})).hardware.gpus_per_node == 4


def test_a_scenario_may_name_the_profile_that_is_to_replace_a_damaged_one(tmp_path, profile):
    whole = profile.read_text()
    profile.write_text(whole[:300])
    fit(tmp_path, csv_text(), {"hardware": str(profile)})
    assert profile.read_text() == whole


@pytest.mark.parametrize("keys", [{"model": "qwen3-8b"}, {"quantization": "fp8"}])
def test_a_profile_of_another_model_is_refused(profile, keys):
    with pytest.raises(InputError, match=r"calibrated for llama-3\.1-8b"):
        load_scenario(keys | {"hardware": str(profile)})


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ([], None),
        (["workload.input_tokens=5000"], "a prefill of 5,000 new tokens, against 4,096"),
        (["workload.requests=70", "workload.rate_per_s=100"], "batch of 70 requests, against 64"),
        (["decode.tp_size=2"], "tp_size 2, against 1"),
    ],
)
def test_a_run_that_leaves_the_calibrated_range_says_so(profile, overrides, warning):
    scenario = {"hardware": str(profile), "workload": {"requests": 1, "input_tokens": 64}}
    notes = pdsim.run(scenario, overrides).result.notes
    assert [warning in note for note in notes] == ([True] if warning else [])
