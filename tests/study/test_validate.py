import json

import pytest

import pdsim
from pdsim.cli.main import main
from pdsim.core.errors import InputError
from pdsim.report.store import to_json

SCENARIO = {"workload": {"requests": 12, "input_tokens": 300, "output_tokens": 20}}
JUDGED = ("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "output_throughput")


@pytest.fixture(scope="module")
def exact():
    """What bench_serving would write if the prediction were right."""
    result = json.loads(to_json(pdsim.run(SCENARIO).result))
    kept = (*JUDGED, "completed", "total_input_tokens", "total_output_tokens")
    return {key: result[key] for key in kept} | {"backend": "sglang", "request_rate": float("inf")}


def write(folder, exact, *scales):
    runs = [exact | {key: exact[key] * by for key, by in each.items()} for each in scales]
    (folder / "bench.jsonl").write_text("".join(json.dumps(run) + "\n" for run in runs))
    return folder / "bench.jsonl"


@pytest.mark.parametrize("name", JUDGED)
@pytest.mark.parametrize("sign", [1, -1])
def test_each_figure_is_held_to_its_tolerance(tmp_path, exact, name, sign):
    tolerance = 0.15 if name == "p99_ttft_ms" else 0.05
    for error, missed in ((tolerance - 0.002, []), (tolerance + 0.002, [name])):
        measured = write(tmp_path, exact, {name: 1 / (1 + sign * error)})
        validation = pdsim.validate(SCENARIO, measured=measured)
        assert [row.name for row in validation.metrics if row.passed is False] == missed
        assert validation.verdict == ("mismatch" if missed else "ok")


def test_the_runs_own_spread_widens_the_tolerance_and_a_wide_one_is_noted(tmp_path, exact):
    measured = write(tmp_path, exact, *({"median_ttft_ms": by} for by in (1.0, 1.1, 1.22)))
    validation = pdsim.validate(SCENARIO, measured=measured)
    row = validation.metrics[0]
    assert (row.error, row.spread) == pytest.approx((1 / 1.1 - 1, 0.2))
    assert validation.verdict == "ok"
    assert any("differ by 20% in median_ttft_ms" in note for note in validation.notes)


@pytest.mark.parametrize(
    ("scales", "cause"),
    [
        ([], "holds no run"),
        ([{"total_output_tokens": 2}], "480 output tokens, but the scenario completes"),
        ([{}, {"completed": 2}], ":2: this run has other requests"),
        ([{"median_ttft_ms": float("nan")}], ":1: median_ttft_ms: expected a number"),
        ([{"completed": 0}], ":1: completed: expected a whole number from 1"),
    ],
)
def test_a_measurement_that_cannot_be_compared_is_refused(tmp_path, exact, scales, cause):
    with pytest.raises(InputError, match=cause):
        pdsim.validate(SCENARIO, measured=write(tmp_path, exact, *scales))


@pytest.mark.parametrize(("flags", "status"), [([], 1), (["--tolerance", "10"], 0)])
def test_the_command_exits_with_1_past_the_tolerance(tmp_path, capsys, exact, flags, status):
    (tmp_path / "scenario.json").write_text(json.dumps(SCENARIO))
    measured = write(tmp_path, exact, {"median_tpot_ms": 1.1})
    arguments = [tmp_path / "scenario.json", "--measured", measured, "--out", tmp_path / "out"]
    with pytest.raises(SystemExit) as exit:
        main(["validate", *map(str, arguments), *flags])
    assert exit.value.code == status
    assert ("MISSED 5%" in capsys.readouterr().out) == bool(status)
    assert json.loads((tmp_path / "out" / "result.json").read_text())["kind"] == "validation"
