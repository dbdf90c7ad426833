"""One installation of an engine, ready to run scenarios. This is what the rest of pdsim uses."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.findings import Finding, Verdict
from pdsim.core.result import Run, RunOptions
from pdsim.judge.judge import Judge
from pdsim.judge.view import WorldView
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.engine_profile import EngineProfile, EngineRun, foreign_features
from pdsim.scenario.load import scenario_from_dict
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim_backends.engines import wire
from pdsim_backends.engines.adapter import MEMORY, Adapter, find_adapter
from pdsim_backends.engines.environment import Environment, OnStep, find_python
from pdsim_backends.engines.worker import Fork, WatchedLines, Worker, WorkerDiedError

_SEARCH_TIMEOUT_S = 120  # for one execution
_EXECUTIONS_IN_A_FORK = 1000  # an engine is not built to give back all that it took
_RUN_TIMEOUT_S = 24 * 3600

_WORKERS: dict[tuple[str | None, ...], Worker] = {}  # kept from one run to the next
_keeps_every_import = False


@contextmanager
def unchanging_trees() -> Iterator[None]:
    """Within it, many searches of one tree import it once. Each still gets forks of its own."""
    global _keeps_every_import
    _keeps_every_import, before = True, set(_WORKERS)
    try:
        yield
    finally:
        _keeps_every_import = False
        for key in _WORKERS.keys() - before:
            atexit.unregister(_WORKERS[key].close)
            _WORKERS.pop(key).close()


class Engine:
    def __init__(
        self,
        name: str,
        scenario: Scenario,
        options: RunOptions,
        purpose: str,  # run, search or confirm
        watched: WatchedLines | None = None,
    ) -> None:
        self._adapter = adapter = find_adapter(name)
        self.name, self.title = name, adapter.title
        if options.transport not in (None, *adapter.transports):
            raise InputError(
                f"--backend {name} has no transport {options.transport!r}; "
                f"use {' or '.join(adapter.transports)}, or leave --transport out"
            )
        given = options.engine_python or options.sglang_python
        self.python = find_python(adapter, given, adapter.release_for(scenario))
        self._tree = options.engine_path and str(source_tree(name, options.engine_path))
        self._options, self._purpose, self._executions = options, purpose, 0
        # A tree may be edited between two runs.
        self._is_shared = _keeps_every_import or (purpose != "search" and not self._tree)
        key = name, self.python, self._tree, repr(watched)
        if self._is_shared and key in _WORKERS and _WORKERS[key].is_usable:
            self._worker = _WORKERS[key]
        else:
            self._worker = Worker(adapter, self.python, self._tree, watched or {})
            if self._is_shared:
                _WORKERS[key] = self._worker
                atexit.register(self._worker.close)
        self._warm = Fork(self._worker)

    @property
    def version(self) -> str:
        return self._worker.loaded.version

    @property
    def package_dir(self) -> str:
        return self._worker.loaded.package_dir

    @property
    def lines_at_import(self) -> list[str]:
        return self._worker.loaded.lines_at_import

    @cached_property
    def transport(self) -> str:
        if self._purpose == "confirm":
            return self._options.transport or self._adapter.real_transport
        is_search = self._purpose == "search"
        return self._options.transport or self._adapter.default_transport(self.version, is_search)

    @cached_property
    def profile(self) -> EngineProfile:
        return self._adapter.profile(self.version, self.transport)

    @property
    def trial(self) -> Scenario:
        scenario = scenario_from_dict(dict(self._adapter.trial))
        assert isinstance(scenario, Scenario)
        return scenario

    def as_searched(self) -> "Engine":
        """The same installation over the transport of a search. Only this one need be closed."""
        other = copy(self)
        other.transport = self._adapter.default_transport(self.version, True)
        other.profile = self._adapter.profile(self.version, other.transport)
        return other

    def vet(self) -> list[str]:
        """An installed release that pdsim does not know must first pass a run without faults."""
        if self.version in self._adapter.releases or self._tree:
            return []
        try:
            finding = self.execute(self.trial).run.result.finding
            failure = finding and f"{finding.verdict}: {finding.summary}"
        except InputError as error:
            failure = str(error)
        if failure:
            known = ", ".join(self._adapter.releases)
            raise InputError(
                f"{self.title} {self.version} is not a release that pdsim knows ({known}), "
                f"and it failed a run without faults: {failure}"
            )
        return ["pdsim does not know this release, but it passed a run without faults"]

    def execute(
        self, scenario: Scenario, is_fresh: bool = False, logs: str | None = None
    ) -> EngineRun:
        """`is_fresh`: in a process in which the engine has never run."""
        life_cycle = self.profile.life_cycle(scenario)
        deployment = replace(resolve(scenario), life_cycle=life_cycle)
        if found := foreign_features(deployment) or self.profile.obstacles(deployment):
            raise InputError(
                f"{self.title} cannot run this scenario on a CPU:\n  " + "\n  ".join(found)
            )
        if logs:
            logs = str(Path(logs).absolute())
            Path(logs).mkdir(parents=True, exist_ok=True)
        outcome = self._in_worker(deployment, is_fresh or self.transport != MEMORY, logs)
        outcome.run.result.transport = self.transport
        return outcome

    def close(self) -> None:
        self._warm.close()
        if not self._is_shared:
            self._worker.close()

    def _in_worker(self, deployment: Deployment, is_fresh: bool, logs: str | None) -> EngineRun:
        timeout_s = self._options.timeout_s
        if timeout_s is None:
            timeout_s = _SEARCH_TIMEOUT_S if self._purpose == "search" else _RUN_TIMEOUT_S
        self._executions += 1
        if self._executions % _EXECUTIONS_IN_A_FORK == 0:
            self._warm.close()
        fork = Fork(self._worker) if is_fresh else self._warm
        order = wire.Execute(deployment.scenario, self.transport, logs)
        try:
            done = fork.execute(order, timeout_s)
        except TimeoutError:
            why = f"the run took more than its {timeout_s:g} s of wall time"
            return self._cut_short(deployment, "inconclusive", why, "a budget ran out")
        except WorkerDiedError as died:
            why = f"the process that ran {self.title} died: {died}"
            return self._cut_short(deployment, "inconclusive", why, "the process died")
        finally:
            if is_fresh:
                fork.close()
        run = Run(done.result, done.requests, deployment.life_cycle)
        if self.transport != MEMORY and not self._worker.loaded.is_isolated:
            run.result.notes.append("no network namespace could be made for the transport")
        return EngineRun(deployment, run, done.events, done.lines, done.cpu_seconds)

    def _cut_short(
        self, deployment: Deployment, verdict: Verdict, summary: str, mechanism: str
    ) -> EngineRun:
        judge = Judge(deployment, WorldView(self.name))
        judge.report(Finding(verdict=verdict, summary=summary, mechanism=mechanism))
        return EngineRun(deployment, judge.conclude(), [], {}, 0)


def source_tree(name: str, given: str) -> Path:
    """The folder that holds the engine's package. SGLang's checkouts keep it under python/."""
    for folder in (Path(given), Path(given) / "python"):
        if (folder / name / "__init__.py").is_file():
            return folder.absolute()
    if not Path(given).is_dir():
        raise InputError(f"{given} is not a folder; give a checkout's path, not a branch's name")
    raise InputError(f"{given} has no {name}/__init__.py; name the folder that holds {name}/")


def set_up(name: str, release: str | None, on_step: OnStep) -> dict[str, str]:
    adapter = find_adapter(name)
    environment = Environment(adapter, _known_release(adapter, release))

    def check(python: str) -> None:
        worker = Worker(adapter, python, None, {})
        try:
            assert worker.loaded
        finally:
            worker.close()

    if not environment.is_ready:
        environment.build(on_step, check)
    return {
        "engine": name,
        "version": environment.release,
        "python": str(environment.python),
        "package_dir": str(environment.package_dir),
    }


def _known_release(adapter: Adapter, wanted: str | None) -> str:
    for release in adapter.releases:
        if wanted in (None, release) or release.startswith(f"{wanted}."):
            return release
    raise InputError(
        f"pdsim cannot set up {adapter.title} {wanted}; use one of {', '.join(adapter.releases)}, "
        "or install it yourself and name its Python with --engine-python"
    )
