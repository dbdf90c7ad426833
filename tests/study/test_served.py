"""`validate --measured` on what bench_serving and `vllm bench serve` write."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import pdsim
from pdsim.core.errors import InputError
from pdsim.importers.benchmarks.served import read_served
from pdsim.report.validation import render_validation
from pdsim.scenario.schema import Scenario
from pdsim.study.validate.rebuild import rebuild

CASES = Path(__file__).parents[1] / "cases" / "served"
MEASURED = Path(__file__).parents[3] / "shared" / "measurements" / "sglang-h100"
FIGURES = {"output_throughput": 500.0, "median_ttft_ms": 40.0, "median_tpot_ms": 7.0}
SGLANG = FIGURES | {
    "backend": "sglang",
    "dataset_name": "random",
    "request_rate": float("inf"),
    "max_concurrency": None,
    "random_input_len": 100,
    "random_output_len": 10,
    "random_range_ratio": 1.0,
    "duration": 1.0,
    "completed": 8,
    "total_input_tokens": 800,
    "total_output_tokens": 80,
}
VLLM = FIGURES | {
    "model_id": "org/model",
    "num_prompts": 3,
    "request_rate": "inf",
    "burstiness": 1.0,
    "max_concurrency": None,
    "duration": 1.0,
    "completed": 3,
    "total_input_tokens": 600,
    "total_output_tokens": 31,
    "median_e2el_ms": 110.0,
}
TABLE = """\
[pod] ============ Serving Benchmark Result ============
[pod] Traffic request rate:                    2.0
[pod] Max request concurrency:                 not set
[pod] Successful requests:                     8
[pod] Benchmark duration (s):                  4.10
[pod] Total input tokens:                      800
[pod] Total generated tokens:                  80
[pod] Total generated tokens (retokenized):    77
[pod] Output token throughput (tok/s):         19.51
[pod] Peak output token throughput (tok/s):    99.00
[pod] ---------------Time to First Token----------------
[pod] Median TTFT (ms):                        40.00
[pod] Median E2E Latency (ms):                 110.00
[pod] ==================================================
[pod] Median TTFT (ms):                        1.00
"""


@pytest.fixture
def save(tmp_path):
    def save(*runs):
        (tmp_path / "runs.jsonl").write_text("".join(json.dumps(run) + "\n" for run in runs))
        return tmp_path / "runs.jsonl"

    return save


def sent(file, **keys):
    """The seconds, input and output of each request that needs no answer first, and the notes."""
    workload = rebuild(read_served(file)[0], pdsim.load(keys) if keys else Scenario(), 128256)
    requests = [
        (each.at_ns / 1e9, each.request.input_tokens, each.request.output_tokens)
        for each in workload.arrivals()
    ]
    return np.array(requests), " ".join(workload.notes)


def judged(validation):
    return {row.name for row in validation.metrics if row.tolerance}


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("bench-default-range", {"p99_ttft_ms", "median_tpot_ms"}),
        ("bench-older-keys", {"median_itl_ms"}),
    ],
)
def test_a_result_is_compared_on_the_figures_that_it_has(name, figures):
    scenario = CASES / "bench-default-range.yaml"
    validation = pdsim.validate(scenario, measured=CASES / f"{name}.jsonl")
    predicted = validation.predicted
    assert (predicted.total_input_tokens, predicted.total_output_tokens) == (26500, 6200)
    assert judged(validation) == figures | {"median_ttft_ms", "output_throughput"}


def test_the_clients_own_lengths_are_found_from_their_totals(save):
    """These are the totals that SGLang's client prints for 100 prompts with seed 1."""
    keys = {"random_input_len": 1024, "random_output_len": 1024, "random_range_ratio": 0.0}
    keys |= {"completed": 100, "total_input_tokens": 50561, "total_output_tokens": 52444}
    requests, notes = sent(save(SGLANG | keys))
    assert "the client's own draw" in notes
    assert list(requests[:3, 1]) == [38, 236, 909]
    requests, notes = sent(save(SGLANG | keys | {"total_output_tokens": 40000}))
    assert "own draw" not in notes
    assert list(requests.sum(axis=0)) == [0, 50561, 40000]


@pytest.mark.skipif(not MEASURED.is_dir(), reason="needs the measurements of SGLang")
@pytest.mark.parametrize("rate", [4, 10, 16])
@pytest.mark.parametrize("changes", [{}, {"tag": None}, {"ttfts": None, "input_lens": None}])
def test_the_clients_own_arrivals_are_found(save, rate, changes):
    run = json.loads((MEASURED / f"served-{rate}.jsonl").read_text())
    script = yaml.load((MEASURED / f"arrivals-{rate}.yaml").read_text(), yaml.CSafeLoader)
    requests, notes = sent(save(run | changes))
    expected = [each["at_s"] for each in script["workload"]["script"]]
    assert requests[:, 0] == pytest.approx(expected, abs=1e-5)
    assert ("as its TTFTs show" in notes) == ("ttfts" not in changes)


def test_a_draw_that_outlasts_the_run_is_not_taken_for_the_clients(save):
    _, notes = sent(save(SGLANG | {"request_rate": 2.0, "duration": 0.1}))
    assert "another draw at 2 a second" in notes


def test_vllms_details_give_every_request(save):
    details = {"input_lens": [100, 9, 200, 300], "output_lens": [10, 0, 20, 1], "num_prompts": 4}
    details["start_times"] = [5000.0, 5000.1, 5000.25, 5001.0]
    requests, notes = sent(save(VLLM | details))
    assert requests.tolist() == [[0, 100, 10], [0.25, 200, 20], [1, 300, 1]]
    assert "1 of 4 requests failed" in notes


def test_totals_alone_are_met_exactly_and_the_assumption_is_named(save):
    requests, notes = sent(save(VLLM | {"request_rate": 4.0, "start_times": [7.0]}))
    assert list(requests.sum(axis=0)[1:]) == [600, 31]
    assert "assumed equal" in notes
    shaped = {"input_tokens": {"distribution": "exponential", "mean": 5000}}
    requests, notes = sent(save(VLLM), workload=shaped)
    assert requests[:, 1].sum() == 600
    assert len(set(requests[:, 1])) == 3


def test_shared_prefixes_are_rebuilt(save):
    keys = {"dataset_name": "generated-shared-prefix", "max_concurrency": 1}
    keys |= {"gsp_num_groups": 2, "gsp_system_prompt_len": 64}
    assert pdsim.validate({}, measured=save(SGLANG | keys)).predicted.total_cached_tokens == 6 * 64


def test_a_right_prediction_passes_and_each_benchmark_of_a_file_is_judged(save):
    scenario = {"colocated": True}
    predicted = pdsim.validate(scenario, measured=save(SGLANG)).predicted
    right = SGLANG | {name: getattr(predicted, name) for name in FIGURES}
    assert pdsim.validate(scenario, measured=save(right, right)).verdict == "ok"
    file = save(right, right | {"max_concurrency": 1}, right | {"completed": 0}, right)
    validation = pdsim.validate(scenario, measured=file)
    assert [each.verdict for each in validation.benchmarks] == ["ok", "mismatch"]
    assert validation.verdict == "mismatch"
    assert validation.benchmark.startswith("line 2, ")
    assert len(validation.benchmarks[0].metrics[0].runs) == 2
    text = render_validation(validation)
    assert "line 3 completed no request" in text
    assert text.endswith("mismatch: 1 of 2 benchmarks are ok")


def test_requests_that_the_scenario_rejects_are_a_mismatch(save, tmp_path):
    run = VLLM | {"input_lens": [100, 100, 400], "output_lens": [10, 10, 11]}
    validation = pdsim.validate({"context_length": 200}, measured=save(run), tolerance_percent=1e6)
    assert validation.verdict == "mismatch"
    assert any("completes 2 of the 3" in note for note in validation.notes)
    none = pdsim.validate({"context_length": 50}, measured=save(run), out=tmp_path / "out")
    assert none.verdict == "mismatch"
    assert "exceed the context of 50" in render_validation(none)


def test_a_script_that_agrees_with_the_file_is_kept(save):
    script = [{"at_s": index, "input_tokens": 100, "output_tokens": 10} for index in range(8)]
    kept = pdsim.validate({"workload": {"script": script}}, measured=save(SGLANG))
    assert kept.predicted.duration > 7
    other = pdsim.validate({"workload": {"script": script[:2]}}, measured=save(SGLANG))
    assert other.predicted.completed == 8
    assert "but the scenario completes 2 requests" in other.notes[0]


def test_a_run_that_streamed_nothing_is_judged_on_its_whole_latency(save):
    run = SGLANG | {"median_ttft_ms": 0.0, "p99_ttft_ms": 0.0, "median_e2e_latency_ms": 99.0}
    validation = pdsim.validate({}, measured=save(run))
    assert judged(validation) == {"median_e2e_latency_ms", "output_throughput"}


def test_another_server_than_the_scenarios_is_noted(save):
    run = SGLANG | {"server_info": {"disaggregation_mode": "null", "tp_size": 2, "dp_size": 1}}
    notes = [note for note in pdsim.validate({}, measured=save(run)).notes if "server" in note]
    assert notes == [
        "that server was colocated, and the scenario is not",
        "that server had tp_size 2, and the scenario has decode.tp_size 1",
    ]


def test_the_printed_table_is_read(tmp_path):
    (tmp_path / "log.txt").write_text(f"Warmup completed\n{TABLE}")
    (run,) = read_served(tmp_path / "log.txt")
    assert (run.line, run.rate_per_s, run.max_concurrency) == (2, 2, None)
    assert (run.completed, run.total_output_tokens) == (8, 80)
    assert run.figures == {
        "output_throughput": 19.51,
        "median_ttft_ms": 40,
        "median_e2e_latency_ms": 110,
    }


@pytest.mark.parametrize(
    "saved",
    [
        lambda run: json.dumps(run, indent=2).encode("utf-16"),
        lambda run: json.dumps([run], indent=0).encode(),
        lambda run: json.dumps(run | {"completed": 3.0, "median_ttft_ms": "40"}).encode(),
        lambda run: gzip.compress(json.dumps(run).encode()),
        lambda run: f"tp 2, run 1\r\n[12:00] done\r\n{json.dumps(run)}\r\n<<<END>>>".encode(),
    ],
)
def test_however_it_was_saved(tmp_path, save, saved):
    run = VLLM | {"input_lens": [100, 200, 300], "output_lens": [10, 20, 1], "itls": [[1e-5], []]}
    (tmp_path / "saved").write_bytes(saved(run))
    (clean,), (other,) = read_served(save(run)), read_served(tmp_path / "saved")
    other.line = clean.line
    assert other == clean
    assert clean.figures["median_e2e_latency_ms"] == 110


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ({"batch_size": 1, "latency": 2}, "`pdsim calibrate --from` takes"),
        (SGLANG | dict.fromkeys(FIGURES), "no latency or throughput to compare"),
        (SGLANG | {"request_rate": -1}, "-1.0 is not a rate"),
        (SGLANG | {"completed": 10**9}, "completed: expected a whole number from 1 up to"),
        (VLLM | {"input_lens": [1], "output_lens": [1, 2]}, "differ in length"),
    ],
)
def test_refusals(save, run, cause):
    with pytest.raises(InputError, match=cause):
        pdsim.validate({}, measured=save(run))


def test_a_colocated_scenario_still_has_no_real_runs():
    with pytest.raises(InputError, match="a real run needs a disaggregated deployment"):
        pdsim.validate({"colocated": True}, backend="cpu")
