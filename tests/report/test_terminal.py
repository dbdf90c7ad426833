from pathlib import Path

from msgspec.structs import replace

from pdsim.core.findings import Finding, Moment, Stuck, Wait
from pdsim.report.store import read_result
from pdsim.report.terminal import render_finding, render_result

RESULT = read_result(Path(__file__).with_name("stored") / "result-v1.json")


def test_a_finding_reads_as_who_waits_for_whom():
    finding = Finding(
        verdict="deadlock",
        summary="two ranks wait for each other",
        mechanism="",
        requests=list(range(20)),
        waits=[Wait("rank0", ("rank1",), "all_reduce", ("a.py:1 in poll",))],
        stuck=[Stuck(2, "rank0", "transfer", "8 pages", "a vote")],
        timeline=[Moment(1.5, "rank0", "votes"), Moment(1000, "router", "aborts")],
        replay="pdsim run c.yaml",
    )
    assert render_finding(finding).splitlines() == [
        "deadlock: two ranks wait for each other",
        "  requests: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, and 8 more",
        "",
        "who waits for whom",
        "  rank0 waits for rank1: all_reduce",
        "      at a.py:1 in poll",
        "",
        "stuck requests",
        "  request 2 on rank0, in transfer: holds 8 pages; needs a vote",
        "",
        "timeline",
        "      1.500 ms  rank0   votes",
        "  1,000.000 ms  router  aborts",
        "",
        "replay: pdsim run c.yaml",
    ]


def test_users_text_cannot_drive_the_terminal():
    text = render_result(replace(RESULT, notes=["[red]é\x1b]0;x\x07\r\u202e"]))
    assert r"note: [red]é\x1b]0;x\x07\r\u202e" in text


def test_a_run_with_no_latencies_leaves_their_tables_out():
    missing = {name: None for name in RESULT.__struct_fields__ if name.startswith("mean_")}
    text = render_result(replace(RESULT, ttft_breakdown_ms={}, **missing))
    assert "latency" in render_result(RESULT)
    assert "latency" not in text and "TTFT" not in text
