import socket
from pathlib import Path

import pytest

from pdsim.cli.main import main
from pdsim.core.errors import InputError
from pdsim.workers import bundle as bundle
from pdsim.workers.bundle import FileBundle, moved_back
from pdsim.workers.choice import open_workers
from pdsim.workers.process import WorkerError
from tests.workers import support
from tests.workers.support import dask_cluster, is_running, wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster


@pytest.fixture(params=["local", pytest.param("dask", marks=pytest.mark.slow)])
def workers(request):
    address = request.getfixturevalue("cluster").address if request.param == "dask" else None
    with open_workers(2, address) as workers:
        yield workers


def test_a_lost_process_starts_again_and_nothing_arrives_twice(workers, tmp_path):
    (tmp_path / "life").touch()
    tasks = [(name, str(tmp_path)) for name in ("first", "frail", "last")]
    arrived = list(workers.stream(support.count_and_die, tasks))
    assert not list(tmp_path.iterdir())
    for index, (name, _) in enumerate(tasks):
        assert [item for at, item in arrived if at == index] == [(name, n) for n in range(4)]


def test_a_task_that_kills_every_process_is_given_up(workers, tmp_path):
    for life in "abcd":
        (tmp_path / life).touch()
    with pytest.raises(InputError, match="3 worker processes died"):
        list(workers.stream(support.count_and_die, [("frail", str(tmp_path))]))


def test_errors_come_back(workers):
    with pytest.raises(InputError, match="bad input"):
        list(workers.stream(support.fail, ["input"]))
    with pytest.raises(WorkerError, match=r"(?s)in fail.*KeyError: 'a bug'"):
        list(workers.stream(support.fail, ["bug"]))


def test_closing_the_stream_ends_its_processes(workers):
    stream = workers.stream(support.tell_pid_and_hang, [0, 1])
    pids = [next(stream)[1], next(stream)[1]]
    assert all(map(is_running, pids))
    stream.close()
    wait_until(lambda: not any(map(is_running, pids)))


def test_a_bundle_moves_the_paths_of_its_files_and_no_others(tmp_path):
    (model := tmp_path / "model").mkdir()
    files = [model / "config.json", tmp_path / "patch.py"]
    for file in files:
        file.write_text(file.name)
    root, paths = str(tmp_path / "worker"), [str(model), f"{files[1]}:Name"]
    value = {"moved": paths, "kept": str(tmp_path / "other")}
    there = FileBundle.of(map(str, files)).unpack(root, value)
    assert there == value | {"moved": [root + path for path in paths]}
    assert Path(there["moved"][0], "config.json").read_text() == "config.json"
    assert moved_back(root, there) == value


def test_a_file_too_large_to_send_must_be_there_already(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_SHIPPED_BYTES", 4)
    (trace := tmp_path / "trace.csv").write_text("12345")
    sent = FileBundle.of([str(trace)])
    assert sent.unpack(str(tmp_path / "worker"), str(trace)) == str(trace)
    trace.write_text("54321")
    with pytest.raises(InputError, match="copy it to that path on every worker"):
        sent.unpack(str(tmp_path / "worker"), str(trace))


@pytest.mark.slow
def test_a_cluster_works_on_copies_of_the_files(cluster, tmp_path):
    (file := tmp_path / "trace.csv").write_text("rows")
    with open_workers(None, cluster.address) as workers:
        [(_, (path, depth, text))] = workers.stream(support.read, [str(file)], [str(file)])
    assert (workers.size, path, text) == (2, str(file), "rows")
    assert depth > str(tmp_path).count("/")


@pytest.mark.slow
def test_an_unreachable_cluster_is_bad_input(capsys):
    pytest.importorskip("distributed")
    with socket.socket() as closed, pytest.raises(SystemExit) as ended:
        closed.bind(("127.0.0.1", 0))  # and it never listens
        main(["fuzz", "toy", "--cluster", f"tcp://127.0.0.1:{closed.getsockname()[1]}"])
    assert ended.value.code == 2
    assert "no Dask scheduler answers" in capsys.readouterr().err


@pytest.mark.slow
def test_a_cluster_without_workers_is_bad_input(tmp_path):
    with (
        dask_cluster(tmp_path, workers=0) as empty,
        pytest.raises(InputError, match="no worker"),
        open_workers(None, empty.address),
    ):
        pass


@pytest.mark.slow
def test_a_lost_scheduler_is_reported(tmp_path):
    with dask_cluster(tmp_path, workers=1) as own, open_workers(None, own.address) as workers:
        stream = workers.stream(support.tell_pid_and_hang, [0])
        _, pid = next(stream)
        own.scheduler.kill()
        with pytest.raises(InputError, match="connection to the scheduler was lost"):
            next(stream)
        wait_until(lambda: not is_running(pid))
