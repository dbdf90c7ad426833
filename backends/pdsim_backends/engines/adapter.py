"""What pdsim must be told of one engine: how to install it, start it, feed it and observe it."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from pdsim.core.request import Workload
from pdsim.core.result import Run, RunOptions
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.engine_profile import EngineProfile
from pdsim.scenario.schema import Scenario

MEMORY = "memory"  # the transport of a search: every library is in memory, in one process


class LoadedEngine(Protocol):
    """The engine, imported and hooked, in a worker process of its own environment."""

    version: str

    def run(self, deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
        """One whole execution: world, faults, router and judge. It is called again and again.

        The deployment has the profile's life cycle and no obstacle, and `options.transport` is
        set. The judge must be given `options.observers`. If `options.engine_logs` names a folder,
        each rank's log, stacks and metrics go there. What cannot be hooked or is not recognised
        raises InputError: any exception is exit status 2, and never a finding.
        """


class Adapter:
    """`engines/NAME/adapter.py` has one, called ADAPTER. It is imported on both sides."""

    name: str  # of the backend, and of the engine's top package
    title: str
    releases: tuple[str, ...]  # newest first
    # Has RELEASE.txt, and RELEASE.no-deps.txt for packages whose own needs would bring CUDA.
    requirements: Path
    system_libraries: Mapping[str, str] = {}  # each shared object, and Debian's package of it
    environment: Mapping[str, str] = {}  # of the worker process
    transports: tuple[str, ...] = (MEMORY,)
    real_transport: str  # of `confirm`
    # The keys of a scenario that nothing should go wrong in, to try an unknown release with.
    trial: Mapping[str, Any]

    def release_for(self, scenario: Scenario) -> str | None:
        """The release that the scenario asks for. With None, the newest that is set up runs."""
        return None

    def other_python(self, release: str | None) -> str | None:
        """An environment to use where `pdsim setup` has made none."""
        return None

    def default_transport(self, version: str, is_search: bool) -> str:
        return MEMORY

    def profile(self, version: str, transport: str) -> EngineProfile:
        """A version that is not among the releases is somebody's branch."""
        raise NotImplementedError

    def simulated_profile(self) -> EngineProfile | None:
        """For `fuzz.profile`: what the simulator may draw, if the engine is to confirm it."""
        return None

    def load(self) -> LoadedEngine:
        """In the worker, which then forks: so it must start no thread."""
        engine: LoadedEngine = import_module(f"{__package__}.{self.name}.inside.load").load()
        return engine


def find_adapter(name: str) -> Adapter:
    adapter: Adapter = import_module(f"{__package__}.{name}.adapter").ADAPTER
    return adapter
