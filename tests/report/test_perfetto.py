import json
from collections import Counter, defaultdict
from itertools import pairwise

import pytest

import pdsim

SCENARIO = {
    "timing": {"prefill_ms": 50, "decode_ms": 10},
    "link": {"bandwidth_gb_per_s": 0.5},
    "prefill": {"tp_size": 2},
    "decode": {"tp_size": 2, "disable_overlap_schedule": True},
    "workload": {"script": [{"at_s": index / 100, "output_tokens": 6} for index in range(3)]},
}


def traced(folder, overrides=()):
    """The run, and its trace's entries with their process and thread named."""
    run = pdsim.run(SCENARIO, overrides, perfetto=folder / "trace.json")
    entries = json.loads((folder / "trace.json").read_text())["traceEvents"]
    ranks = {
        each["pid"]: each["args"]["name"] for each in entries if each["name"] == "process_name"
    }
    rows = {each["tid"]: each["args"]["name"] for each in entries if each["name"] == "thread_name"}
    return run, [each | {"track": (ranks[each["pid"]], rows.get(each["tid"]))} for each in entries]


def test_every_rank_has_its_passes_and_the_run_is_unchanged(tmp_path):
    run, entries = traced(tmp_path)
    assert run.requests == pdsim.run(SCENARIO).requests
    for rank in (0, 1):
        for side, length_us, tokens in (("prefill", 50_000, 3 * 1024), ("decode", 10_000, 3 * 5)):
            track = f"{side}0/rank{rank}", "stream"
            passes = [each for each in entries if each["ph"] == "X" and each["track"] == track]
            assert {each["dur"] for each in passes} == {length_us}
            assert sum(each["args"]["tokens"] for each in passes) == tokens


def test_flows_lead_from_prefill_over_the_link_to_decode(tmp_path):
    _, entries = traced(tmp_path)
    flows = defaultdict(list)
    for each in entries:
        if each["ph"] in "sf" and each["name"] == "request 0" and "rank1" in each["track"][0]:
            flows[each["id"]].append(each["track"])
    path = [
        ("prefill0/rank1", "stream"),
        ("prefill0/rank1", "link to decode0/rank1"),
        ("decode0/rank1", "scheduler"),
        ("decode0/rank1", "stream"),
    ]
    assert list(map(tuple, flows.values())) == list(pairwise(path))


@pytest.mark.parametrize("overrides", [[], ["faults=[{kind: crash, role: prefill, at_s: 0.15}]"]])
def test_slices_never_overlap_and_all_end(tmp_path, overrides):
    _, entries = traced(tmp_path, overrides)
    tracks = defaultdict(list)
    for each in entries:
        if each["ph"] == "X":
            tracks[each["track"]].append((each["ts"], each["ts"] + each["dur"]))
    assert ("prefill0/rank0", "link to decode0/rank0 #2") in tracks
    for spans in tracks.values():
        assert all(one[1] <= other[0] + 1e-6 for one, other in pairwise(sorted(spans)))
    begun, ended = (Counter(e["id2"]["local"] for e in entries if e["ph"] == ph) for ph in "be")
    assert begun == ended != Counter()


def test_a_trace_that_cannot_be_written_is_refused_first(tmp_path):
    (tmp_path / "scenario.yaml").write_text("model: toy")
    for scenario, path, cause in [
        ("toy", tmp_path, "it is a folder"),
        (tmp_path / "scenario.yaml", tmp_path / "scenario.yaml", "it is an input"),
        ("lamport", tmp_path / "trace.json", "serving scenarios"),
    ]:
        with pytest.raises(pdsim.InputError, match=cause):
            pdsim.run(scenario, perfetto=path)
