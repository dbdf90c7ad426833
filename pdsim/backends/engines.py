"""Outside engines, as the rest of pdsim sees them. Their adapters are imported late."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Literal, Protocol

from pdsim.core.errors import InputError
from pdsim.core.problems import BadKey, suggestion
from pdsim.core.request import Workload
from pdsim.core.result import Run, RunOptions
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.engine_profile import EngineProfile, EngineRun
from pdsim.scenario.schema import Scenario

ENGINES = ("sglang", "vllm")

_HOME = "pdsim_backends.engines"


class Engine(Protocol):
    """One installation over one transport. pdsim_backends/engines/engine.py has the details."""

    name: str
    title: str
    python: str
    version: str
    package_dir: str
    lines_at_import: list[str]
    transport: str
    profile: EngineProfile
    trial: Scenario

    def as_searched(self) -> "Engine": ...

    def vet(self) -> list[str]: ...

    def execute(
        self, scenario: Scenario, is_fresh: bool = False, logs: str | None = None
    ) -> EngineRun: ...

    def close(self) -> None: ...


@contextmanager
def open_engine(
    name: str,
    scenario: Scenario,
    options: RunOptions,
    purpose: Literal["run", "search", "confirm"],
    watched: Mapping[str, Sequence[int]] | None = None,
) -> Iterator[Engine]:
    """It returns at once, and the engine is imported in the background."""
    kind = import_module(f"{_HOME}.engine").Engine
    with closing(kind(name, scenario, options, purpose, watched)) as engine:
        yield engine


def run(name: str, deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
    """The engine's own process opens the workload anew."""
    with open_engine(name, deployment.scenario, options, "run") as engine:
        notes = engine.vet()
        outcome = engine.execute(deployment.scenario, is_fresh=True, logs=options.engine_logs)
        outcome.run.result.notes += [what_ran(engine), *notes]
    for observer in options.observers:
        for stamped in outcome.events:
            observer(*stamped)
    return outcome.run


def what_ran(engine: Engine) -> str:
    return f"{engine.title} {engine.version} ran; times are the scenario's, not measurements"


def simulated_profile(name: str) -> EngineProfile | None:
    adapter = import_module(f"{_HOME}.adapter").find_adapter(name)
    profile: EngineProfile | None = adapter.simulated_profile()
    return profile


def profile_of(name: str) -> EngineProfile:
    """Of its newest release, in memory."""
    adapter = import_module(f"{_HOME}.adapter").find_adapter(name)
    profile: EngineProfile = adapter.profile(adapter.releases[0], adapter.transports[0])
    return profile


def engine_modelled_by(scenario: Scenario) -> str:
    adapters = map(import_module(f"{_HOME}.adapter").find_adapter, ENGINES)
    for adapter in adapters:
        if adapter.release_for(scenario):
            return str(adapter.name)
    problem = "name the model of a release, as `pdsim list` shows them, or set transfer.mode=pull"
    raise BadKey(("scheduler",), problem)


def source_tree(name: str, given: str) -> Path:
    tree: Path = import_module(f"{_HOME}.engine").source_tree(name, given)
    return tree


def set_up(requirement: str, on_step: Callable[[str], None]) -> dict[str, str]:
    name, _, release = (part.strip() for part in requirement.lower().partition("=="))
    if name not in ENGINES:
        raise InputError(f"there is no engine {name!r}; {suggestion(name, ENGINES)}")
    made: dict[str, str] = import_module(f"{_HOME}.engine").set_up(name, release or None, on_step)
    return made


def refuse_stray_options(
    backend: str, options: RunOptions, against_path: str | None = None
) -> None:
    """Or a run that never touched the user's engine could pass for one that did."""
    if options.sglang_python is not None and backend != "sglang":
        raise InputError("--sglang-python needs --backend sglang")
    flags = {"--engine-python": options.engine_python, "--engine-path": options.engine_path}
    for flag, value in (flags | {"--against-path": against_path}).items():
        if value is not None and backend not in ENGINES:
            raise InputError(f"{flag} needs --backend {' or '.join(ENGINES)}")


def unused_keys(backend: str, scenario: Scenario) -> list[str]:
    """A note, if the scenario has keys that only an engine reads."""
    has_any = scenario.prefill.engine_args or scenario.decode.engine_args or scenario.stand_ins
    if has_any and backend not in ENGINES:
        return [f"engine_args and stand_ins are for {' and '.join(ENGINES)}, and had no effect"]
    return []
