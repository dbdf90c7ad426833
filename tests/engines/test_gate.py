"""The gate's own logic, on a made-up engine whose bugs are functions of the scenario."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import pytest

import pdsim
from pdsim.cli.main import main
from pdsim.core.findings import Finding
from pdsim.core.queues import PUSH
from pdsim.core.result import RunOptions
from pdsim.report.gate import markdown
from pdsim.scenario import faults
from pdsim.scenario.engine_profile import EngineProfile, EngineRun
from pdsim.scenario.resolve import resolve
from pdsim.sim.run import run
from pdsim.workloads import open_workload

# What a tree's step() returns is the mechanism of a leak.
SOURCE = """\
def step(scenario, has):
    if has("Abort") and len(scenario.workload.script) > 1:
        return "a room is left"
    if scenario.decode.tp_size == 2:
        return None
    if scenario.seed < 0:
        return None
    return None
"""


class Profile(EngineProfile):
    title = "Toy"
    fault_kinds = ("abort", "lose_leg")
    most_shrink_executions = 15

    def life_cycle(self, scenario):
        return PUSH

    def obstacles(self, deployment):
        return []

    def modes(self, base):
        return {"page_size": (1,)}

    def features(self, base):
        return {"TP 2": {"decode.tp_size": 2}}


class Engine:
    title, version, transport, profile, lines_at_import = "Toy", "1", "memory", Profile(), []
    trial = pdsim.load({"model": "toy", "workload": {"script": [{"input_tokens": 3}]}})

    def __init__(self, path, watched):
        self.names, self.watched, self.runs = {}, watched.get("__init__.py", []), 0
        exec(compile(Path(path, "vllm/__init__.py").read_text(), "tree", "exec"), self.names)

    def vet(self):
        return []

    def execute(self, scenario, is_fresh=False, logs=None):
        events, lines = [], {}
        options = RunOptions(observers=(lambda *stamped: events.append(stamped),))
        outcome = run(resolve(scenario), open_workload(scenario), options)

        def trace(frame, event, argument):
            if frame.f_code.co_filename == "tree":
                if event == "line" and frame.f_lineno in self.watched:
                    lines[f"__init__.py:{frame.f_lineno}"] = [0]
                return trace
            return None

        def has(kind):
            return any(isinstance(each, getattr(faults, kind)) for each in scenario.faults)

        self.names["is_fresh"], previous = is_fresh, sys.gettrace()
        sys.settrace(trace)
        mechanism = self.names["step"](scenario, has)
        sys.settrace(previous)
        finding = mechanism and Finding(verdict="leak", summary=mechanism, mechanism=mechanism)
        outcome.result.finding = finding
        return EngineRun(resolve(scenario), outcome, events, lines, 0.01)


@pytest.fixture
def trees(tmp_path, monkeypatch):
    @contextmanager
    def open_engine(name, scenario, options, purpose, watched):
        yield Engine(options.engine_path, watched)

    def write(old="", new="", base=SOURCE):
        for tree, text in (("base", base), ("branch", SOURCE.replace(old, new, 1))):
            Path(tree, "vllm").mkdir(parents=True)
            Path(tree, "vllm/__init__.py").write_text(text)
        return {"engine_path": "branch", "against_path": "base"}

    monkeypatch.setattr("pdsim.search.gate.hunt.open_engine", open_engine)
    monkeypatch.chdir(tmp_path)
    return write


def gate(paths, examples=40):
    return pdsim.fuzz({"model": "toy"}, backend="vllm", examples=examples, seed=1, **paths)


def statuses(result):
    return {bug.status for bug in result.findings}


def test_a_live_bug_does_not_fail_the_gate(trees):
    result = gate(trees())
    assert (result.verdict, statuses(result)) == ("ok", {"already there"})
    assert result.engine.changed_statements == 0


def test_a_live_bug_does_not_hide_a_new_one_that_looks_the_same(trees):
    result = gate(trees("> 1:", "> 0:"), examples=100)
    assert (result.verdict, statuses(result)) == ("leak", {"new", "already there"})
    assert {bug.finding.mechanism for bug in result.findings} == {"a room is left"}
    shrunk = pdsim.load(result.counterexample)
    assert (len(shrunk.workload.script), len(shrunk.faults)) == (1, 1)
    assert "--transport memory --engine-path branch" in result.finding.replay


def test_a_mended_bug_is_fixed_and_replays_on_the_base(trees):
    result = gate(trees('"a room is left"', "None"))
    assert (result.verdict, statuses(result)) == ("ok", {"fixed"})
    assert result.findings[0].finding.replay.endswith("--engine-path base")


def test_a_change_that_never_runs_is_inconclusive(trees):
    result = gate(trees("< 0:\n        return None", "< 0:\n        return 0"), examples=10)
    assert (result.verdict, result.not_exercised) == ("inconclusive", ["vllm/__init__.py:7"])


def test_a_feature_is_turned_on_to_reach_a_change(trees, monkeypatch):
    monkeypatch.setattr("pdsim.search.gate.steering._EXECUTIONS_BEFORE_FEATURES", 3)
    result = gate(trees("== 2:\n        return None", '== 2:\n        return "ranks differ"'))
    assert (result.finding.mechanism, result.engine.features) == ("ranks differ", ["TP 2"])


def test_a_long_search_tries_features_though_nothing_has_changed(trees, monkeypatch):
    monkeypatch.setattr("pdsim.search.gate.steering._EXECUTIONS_BEFORE_FEATURES", 3)
    monkeypatch.setattr("pdsim.search.gate.steering._EXECUTIONS_BEFORE_ANY_FEATURE", 3)
    monkeypatch.setattr("pdsim.search.gate.steering._ANY_FEATURE_SHARE", 0.5)
    assert gate(trees()).engine.features == ["TP 2"]


def test_what_a_fresh_process_does_not_show_is_only_noted(trees):
    result = gate(
        trees('has("Abort")', 'has("Abort") and not is_fresh', base="def step(*_): return None")
    )
    assert result.findings == []
    assert any("did not come back" in note for note in result.engine.notes)


def test_a_base_that_fails_only_after_other_runs_hides_nothing(trees):
    result = gate(trees(base=SOURCE.replace('has("Abort")', 'has("Abort") and not is_fresh')))
    assert (result.verdict, statuses(result)) == ("leak", {"new"})


def test_a_base_that_fails_without_faults_is_bad_input(trees):
    with pytest.raises(pdsim.InputError, match="fails a run without faults"):
        gate(trees(base="def step(*_): return 'always'"))


def test_ci_reports_fail_on_new_findings_alone(trees, capsys):
    trees("scenario.seed < 0:\n        return None", 'has("Abort"):\n        return "<b>|`\\x1b"')
    flags = "--engine-path branch --against-path base --junit out/j.xml --markdown out/m.md"
    with pytest.raises(SystemExit) as status:
        main(f"fuzz toy --backend vllm --examples 100 --seed 1 --json {flags}".split())
    assert (status.value.code, json.loads(capsys.readouterr().out)["verdict"]) == (1, "leak")
    suite = ElementTree.parse("out/j.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert r"| new | leak | \<b\>\|\`" in Path("out/m.md").read_text()


def test_an_inconclusive_gate_says_why_in_markdown(trees):
    result = gate(trees("< 0:\n        return None", "< 0:\n        return 0"), examples=3)
    assert "None of the changes ever ran" in markdown(result)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "vllm", "against_path": "."}, "needs --engine-path"),
        ({"backend": "vllm", "engine_path": ".", "against_path": "."}, "has no vllm/__init__.py"),
        ({"against_path": "."}, "--against-path needs --backend"),
        ({"engine_python": "python3"}, "--engine-python needs --backend"),
        ({"backend": "vllm", "against": "toy"}, "--against-path"),
        ({"backend": "vllm", "transport": "nccl"}, "use memory or nixl"),
    ],
)
def test_flags_that_do_not_go_together(options, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pdsim.InputError, match=cause):
        pdsim.fuzz("toy", examples=1, **options)
