import re
import tracemalloc
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import pdsim
from pdsim.core import events
from pdsim.core.findings import Finding, Moment, Stuck, Wait
from pdsim.core.queues import DECODE_DONE, DECODE_RUNNING
from pdsim.report.html.lanes import lanes
from pdsim.report.html.page import render
from pdsim.report.html.recorder import MAX_INTERVALS, Recorder
from pdsim.report.html.run import run_sections
from pdsim.report.html.svg import picture
from pdsim.report.html.validation import error_grid
from pdsim.report.html.wait_graph import wait_graph
from pdsim.scenario.resolve import resolve
from pdsim.search.results import FoundBug, FuzzResult
from pdsim.study.validate.result import Comparison, Validation

HOSTILE = '</pre></title></style><script>alert(1)</script><img src="x">{{ 7 * 7 }}\x1b&'
TAGS = """html head meta title style body main div h1 h2 h3 p span b i section ul li pre code table
tr th td details summary svg rect line text polygon polyline path circle"""
TIMING = {"timing": {"prefill_ms": 50, "decode_ms": 10}}


class Page(HTMLParser):
    """Parsing it checks that it has nothing that could run or fetch."""

    def __init__(self, html):
        super().__init__()
        self.text = ""
        self.feed(html)
        assert not re.search(r"url\(|@import|\bnan\b|\binf\b", html)

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS.split()
        assert not [name for name, _ in attributes if re.match("on|src|href|style", name)]

    def handle_data(self, data):
        self.text += data


def report_of(folder):
    return Page((folder / "report.html").read_text(encoding="utf-8")).text


def drawn(figure, tag):
    return list(ElementTree.fromstring(str(figure.__html__())).iter(tag))


def finding(**fields):
    return Finding(**{"verdict": "deadlock", "summary": "", "mechanism": ""} | fields)


def validation(name="median_ttft_ms", **fields):
    numbers = {"predicted": 110, "measured": 100, "runs": [99, 100, 101], "error": 0.1}
    row = Comparison(name=name, unit="ms", spread=0.02, tolerance=0.05, passed=False, **numbers)
    unknown = Comparison(
        name="x", unit="ms", runs=[], **dict.fromkeys(["spread", *numbers.keys() - {"runs"}])
    )
    rows = {"metrics": [row, unknown], "stages": [unknown], "measured": []}
    where = {"backend": "cpu", "transport": None, "hardware": name}
    predicted = pdsim.run("toy", ["workload.requests=1"]).result
    return Validation(
        verdict="mismatch", finding=None, predicted=predicted, **rows, **where, **fields
    )


def test_a_run_shows_its_latencies_and_its_slowest_request(tmp_path):
    script = [{"at_s": index, "output_tokens": 3 + 90 * (index == 7)} for index in range(9)]
    scenario = TIMING | {"workload": {"script": script}, "decode": {"replicas": 2}}
    result = pdsim.run(scenario | {"description": HOSTILE}, out=tmp_path).result
    text = report_of(tmp_path)
    assert f"median TTFT{result.median_ttft_ms:.2f} ms" in text
    assert re.search(r"Slowest from end to end\s+request[^\n]*\s+77\.00\s+1,024093", text)
    for words in ("Requests in decode's queues", "KV use on prefill", "decode1", HOSTILE[:-2]):
        assert words in text
    assert result.digest == pdsim.run(scenario).result.digest


@pytest.mark.parametrize(
    "overrides",
    [
        ["workload.requests=1", "workload.output_tokens=1"],
        ["workload.requests=2", "workload.input_tokens=9000"],
        ["faults=[{kind: crash, role: decode, at_s: 0.1}]"],
    ],
)
def test_thin_runs_have_a_report(tmp_path, overrides):
    result = pdsim.run("toy", overrides, out=tmp_path).result
    assert f"completed{result.completed}of {result.submitted}" in report_of(tmp_path)


def test_a_run_shows_the_figures_of_its_features(tmp_path):
    result = pdsim.run("toy", ["speculative={}"], out=tmp_path).result
    assert f"accept length{result.features['accept_length']:.2f}" in report_of(tmp_path)


def test_run_check_and_fuzz_draw_their_finding(tmp_path):
    results = {
        "check": pdsim.check("lamport-two-buffers", out=tmp_path / "check"),
        "fuzz": pdsim.fuzz("lamport-two-buffers", examples=500, out=tmp_path / "fuzz"),
    }
    results["run"] = pdsim.run(results["check"].counterexample, out=tmp_path / "run").result
    for name, result in results.items():
        text = report_of(tmp_path / name)
        assert result.finding.summary in text
        assert result.finding.replay in text
        assert "What each rank did" in text


def test_a_validation_shows_both_figures_and_the_miss():
    text = Page(render(validation(notes=[HOSTILE]), "x", pdsim.load({}), "", None)).text
    assert "110.0 ms100.0 ms" in text
    assert "+10.0%outside 5.0%" in text
    assert HOSTILE[:-2] in text
    [dot] = drawn(error_grid({"a": validation()}), "circle")
    assert dot.get("class") == "c3"


def test_only_what_is_on_a_cycle_is_red():
    edges = {"late": "a", "a": "b", "b": "c", "c": "a", "d": "idle"}
    graph = wait_graph(finding(waits=[Wait(one, (other,), "recv") for one, other in edges.items()]))
    assert [box.get("class") for box in drawn(graph, "rect")].count("box cycle") == 3
    paths = [path.get("class").strip() for path in drawn(graph, "path")]
    assert (paths.count("edge cycle"), paths.count("edge")) == (3, 2)


def test_ranks_that_stand_alike_share_a_box():
    waits = [Wait(f"rank {rank}", ("rank 0",), "all_reduce") for rank in range(1, 64)]
    graph = wait_graph(finding(waits=waits))
    assert len(drawn(graph, "rect")) == 2
    assert drawn(graph, "text")[0].text == "rank 1 and 62 more"


def test_each_rank_has_a_lane_and_its_own_dots():
    timeline = [
        Moment(1.0, "decode0/rank2,10", "request 0 moves"),
        Moment(2.0, "router, prefill0/rank0", "request 0 ends"),
    ]
    waits = [Wait("decode0/rank10 courier", (), "send")]
    figure = lanes(finding(timeline=timeline, waits=waits), 10)
    rails = [rail.get("x1") for rail in drawn(figure, "line")]
    assert [rails.index(dot.get("cx")) for dot in drawn(figure, "circle")] == [2, 3, 0, 1, 3]


def test_huge_hostile_findings_stay_text_and_under_5_mb():
    words = HOSTILE + '"' * 5000
    names = [f"{index} {words}" for index in range(101)]
    ranks = ",".join(map(str, range(100)))
    big = finding(
        summary=words,
        mechanism=words,
        replay=words * 9,
        details=names,
        waits=[Wait(name, tuple(names[:12]), name, (words,) * 20) for name in names],
        stuck=[Stuck(0, name, name, name, name) for name in names],
        timeline=[Moment(1.0, f"decode0/rank{ranks}", name) for name in names],
    )
    counts = {"requests": 1, "faults": 1, "hits": 1, "first_execution": 1, "first_cpu_seconds": 1}
    bugs = [FoundBug(finding=big, counterexample=words, **counts)] * 100
    result = FuzzResult(
        verdict="deadlock", executions=1, seconds=1, findings=bugs, not_reached=names
    )
    html = render(result, HOSTILE, pdsim.load({}), words * 99, None)
    assert len(html.encode()) < 5_000_000
    assert HOSTILE[:-2] + "\\x1b&" in Page(html).text
    svg = ElementTree.fromstring(picture(HOSTILE, words, [wait_graph(big), lanes(big, 5)]))
    assert not [each for each in svg.iter() if each.tag.endswith(("script", "img"))]


def test_recorded_levels_add_up_to_the_time_that_requests_spent():
    scenario = pdsim.load("toy", ["prefill.tp_size=2", "decode.replicas=2"])
    recorder = Recorder(resolve(scenario))
    run = pdsim.run(scenario, observers=[recorder])
    edges = recorder.edges_ns()
    means = recorder.means()
    area_ns = sum(
        mean * (edges[i + 1] - edges[i]) for i, mean in enumerate(means["decode.transfer"])
    )
    assert area_ns / 1e6 == pytest.approx(run.result.stages["decode_transferred"].mean_ms * 20)
    assert means["prefill.cache"][-1] == run.result.total_input_tokens


def test_a_crash_empties_the_levels():
    scenario = pdsim.load(
        "toy", ["timing.decode_ms=10", "faults=[{kind: crash, role: decode, at_s: 0.2}]"]
    )
    recorder = Recorder(resolve(scenario))
    pdsim.run(scenario, observers=[recorder])
    for name in ("decode.pages", "decode.running"):
        assert max(recorder.means()[name]) > 0
        assert recorder.means()[name][-1] == 0


def test_the_recorder_does_not_grow_with_the_run():
    recorder = Recorder(resolve(pdsim.load({})))
    tracemalloc.start()
    for rid in range(20_000):
        recorder(rid**3, 2, events.Moved(rid, DECODE_RUNNING))
        recorder(rid**3 + 1, 2, events.Moved(rid, DECODE_DONE))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 50_000
    assert MAX_INTERVALS // 2 <= len(recorder.means()["decode.running"]) <= MAX_INTERVALS


def test_the_charts_show_a_stall_that_follows_the_last_move(tmp_path):
    overload = {
        "model": "toy",
        "scheduler": "sglang-0.5.3",
        "timing": {"prefill_ms": 20, "decode_ms": 25},
        "decode": {"max_total_tokens": 1000, "num_reserved_decode_tokens": 32},
        "timeouts": {"bootstrap_s": 5, "waiting_s": 5},
        "workload": {"requests": 120, "rate_per_s": 64, "input_tokens": 64, "output_tokens": 64},
    }
    recorder = Recorder(resolve(pdsim.load(overload)))
    run = pdsim.run(overload, out=tmp_path, observers=[recorder])
    assert run.result.verdict == "stall" and "nothing moves" in report_of(tmp_path)
    decode_queues = run_sections(run, recorder)["timelines"][1].figure
    timed_out_s, quiet_s = run.result.finding.timeline[-1].at_ms / 1e3, recorder.changed_ns / 1e9
    assert recorder.edges_ns()[-1] / 1e9 == pytest.approx(timed_out_s) and timed_out_s > quiet_s + 4
    assert recorder.means()["decode.transfer"][-1] == 10
    (band,) = [each for each in drawn(decode_queues, "rect") if each.get("class") == "still"]
    assert float(band.get("width")) > decode_queues.width / 4
