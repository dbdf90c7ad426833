import sys

import pytest
from pdsim_backends.engines.adapter import find_adapter
from pdsim_backends.engines.environment import Environment, find_python

import pdsim
from pdsim.backends.engines import set_up
from pdsim.scenario.resolve import resolve

VLLM = find_adapter("vllm")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """With a pip that installs nothing."""
    for name in ("0.35.0.txt", "0.35.0.no-deps.txt"):
        (tmp_path / name).write_text("torch==2.13.0\n")
    monkeypatch.setattr(VLLM, "requirements", tmp_path)
    environment = Environment(VLLM, "0.35.0")
    environment.installs = []

    def make_venv():
        environment.python.parent.mkdir(parents=True, exist_ok=True)
        environment.python.touch()

    environment._make_venv = make_venv
    environment._install = lambda on_step, *arguments: environment.installs.append(arguments)
    return environment


def test_an_interrupted_build_is_not_used_and_is_done_again(environment):
    def interrupt(python):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        environment.build(print, interrupt)
    with pytest.raises(pdsim.InputError, match="run `pdsim setup vllm`"):
        find_python(VLLM, None, None)
    environment.build(print, print)
    assert find_python(VLLM, None, None) == str(environment.python)
    environment.build(print, interrupt)  # nothing is left to do


def test_other_requirements_make_it_stale(environment, tmp_path):
    environment.build(print, print)
    assert environment.installs[0] == ("--no-deps", "torch==2.13.0+cpu")
    (tmp_path / "0.35.0.txt").write_text("# a comment\ntorch==2.13.0\n")
    assert environment.is_ready
    (tmp_path / "0.35.0.txt").write_text("torch==2.14.0\n")
    assert not environment.is_ready


def test_a_missing_system_package_is_named_before_any_download(environment, monkeypatch):
    monkeypatch.setattr(VLLM, "system_libraries", {"libabsent.so.1": "libabsent1"})
    with pytest.raises(pdsim.InputError, match="apt-get install libabsent1"):
        environment.build(print, print)
    assert environment.installs == []


@pytest.mark.parametrize(
    ("requirement", "cause"), [("vlm", "vllm"), ("vLLM==0.1", r"use one of 0\.35\.0")]
)
def test_what_cannot_be_set_up(requirement, cause):
    with pytest.raises(pdsim.InputError, match=cause):
        set_up(requirement, print)


@pytest.mark.slow
def test_a_python_without_the_engine_is_bad_input():
    with pytest.raises(pdsim.InputError, match="no package named vllm"):
        pdsim.run("toy", backend="vllm", engine_python=sys.executable)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("prefill.pp_size=2", "prefill.pp_size"),
        ("stand_ins.router_leave_prefill=true", "router_leaves_prefill"),
        ("decode.engine_args.tensor-parallel-size=2", "use tp_size"),
        ("decode.engine_args.block_size=big", "a whole number"),
        ("decode.engine_args.kv_transfer_config.kv_connector=Other", "only the NixlConnector"),
        ("faults=[{kind: clock_skew, role: decode, by_ms: 5}]", "cannot be given clock_skew"),
        ("faults=[{kind: abort, request: 0, when: {point: decode.prealloc}}]", "no such point"),
    ],
)
def test_what_vllm_cannot_be_given_is_named(override, cause):
    [obstacle] = VLLM.profile("0.35.0", "memory").obstacles(resolve(pdsim.load("toy", [override])))
    assert cause in obstacle


def test_the_simulator_says_that_it_ignores_an_engines_arguments():
    notes = pdsim.run("toy", ["decode.engine_args.watermark=0.1"]).result.notes
    assert any("engine_args" in note and "no effect" in note for note in notes)
