import json
import signal
import subprocess
import sys

import msgspec
import pytest

import pdsim
from pdsim.search.explore import Budget, Explorer
from pdsim.search.parallel import ParallelExplorer
from tests.search.test_serving_fuzz import LOST_COPY, SLOT_LEAK, patched
from tests.workers.support import children_of, dask_cluster, is_running, wait_until


class Lopsided:
    """Workers of which each ends before the next begins."""

    size = 3

    def __init__(self, order):
        self.order = order

    def stream(self, function, tasks, files=()):
        for index in self.order:
            for item in function(tasks[index]):
                yield index, item


def timeless(result):
    data = msgspec.to_builtins(result) | {"seconds": 0}
    return data | {"findings": [bug | {"first_cpu_seconds": 0} for bug in data["findings"]]}


def test_the_speed_of_the_workers_decides_nothing(tmp_path):
    scenario = pdsim.load(patched(tmp_path, SLOT_LEAK, LOST_COPY))
    budget = Budget(examples=200, shrinks=False)
    first, second = (
        ParallelExplorer(scenario, budget, Lopsided(order)).run()
        for order in ((0, 1, 2), (2, 1, 0))
    )
    assert first.cases and first.executions < 200
    for found in (first, second):
        for case in found.cases.values():
            case.cpu_seconds = 0
    assert first == second


def test_the_workers_share_the_examples_and_explore_differently():
    scenario = pdsim.load("toy")
    merged = ParallelExplorer(scenario, Budget(examples=31), Lopsided((0, 1, 2))).run()
    assert merged.executions == 31
    ten, eleven = (Explorer(scenario, Budget(examples=count)).run() for count in (10, 11))
    assert merged.events > eleven.events and merged.events != eleven.events + 2 * ten.events


def test_a_flag_protocol_is_searched_too(tmp_path):
    result = pdsim.fuzz("lamport-two-buffers", examples=2000, jobs=2, out=tmp_path)
    assert result.finding and pdsim.run(result.counterexample).result.verdict == result.verdict


def test_real_backends_are_refused():
    with pytest.raises(pdsim.InputError, match="search the simulator"):
        pdsim.fuzz("toy", jobs=2, backend="cpu")


@pytest.mark.slow
def test_a_cluster_finds_what_local_processes_do(tmp_path, monkeypatch):
    scenario = patched(tmp_path, SLOT_LEAK)
    keys = {"examples": 300, "against": "toy", "out": tmp_path / "out"}
    local = pdsim.fuzz(scenario, jobs=2, **keys)
    # Or the second search would begin with the first one's finding.
    monkeypatch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(tmp_path / "no past failures"))
    with dask_cluster(tmp_path) as cluster:
        remote = pdsim.fuzz(scenario, cluster=cluster.address, **keys)
    assert (local.verdict, len(local.lines_not_run)) == ("leak", 1)
    assert timeless(remote) == timeless(local)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_search_and_ctrl_c_keeps_its_findings(tmp_path, ending):
    # Only the process that shrinks runs a case a second time, so then it has a finding.
    shrinking = tmp_path / "shrinking"
    tells = f"""
class Front(Router):
    def setup(self):
        super().setup()
        import sys
        if "--jobs" in sys.argv:
            open({str(shrinking)!r}, "w").close()
"""
    (path := tmp_path / "scenario.json").write_text(
        json.dumps(patched(tmp_path, SLOT_LEAK + tells))
    )
    flags = ["--seconds", "600", "--keep-going", "--jobs", "2", "--json", "--out", tmp_path]
    with subprocess.Popen(
        [sys.executable, "-m", "pdsim", "fuzz", path, *flags],
        stdout=subprocess.PIPE,
    ) as search:
        try:
            wait_until(shrinking.exists)
            workers = children_of(search.pid)
            search.send_signal(ending)
            output = search.communicate(timeout=120)[0]
        finally:
            search.kill()
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_running, workers)))
    if ending == signal.SIGINT:
        result = json.loads(output)
        assert result["interrupted"] and result["verdict"] == "leak"
        assert pdsim.run(result["counterexample"]).result.verdict == "leak"
