"""What every command does before and after its own work."""

import json
import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pdsim.core.errors import InputError
from pdsim.core.files import prepare_folder, together
from pdsim.core.result import RunOptions
from pdsim.report.html import write_report
from pdsim.report.store import write_result
from pdsim.scenario.colocated import refuse_colocated
from pdsim.scenario.load import AnyScenario, Source, files_of
from pdsim.scenario.schema import Scenario

if TYPE_CHECKING:
    from pdsim.report.html.page import Outcome

FilePath = str | os.PathLike[str]
OnProgress = Callable[[int, int | None], None]  # how many are done, and the total if it is known
T = TypeVar("T")


def with_seed(overrides: Iterable[str], seed: int | None) -> list[str]:
    return [*overrides, *([] if seed is None else [f"seed={seed}"])]


def with_kernels(overrides: Iterable[str], kernels: FilePath | None) -> list[str]:
    if kernels is None:
        return list(overrides)
    if not os.fspath(kernels):  # as from a shell variable that is not set
        raise InputError("--kernels is empty; name FlashInfer's include tree")
    path = os.path.abspath(os.path.expanduser(kernels))
    return [*overrides, f"kernels={json.dumps(path, ensure_ascii=False)}"]


def serving(scenario: AnyScenario) -> Scenario:
    if not isinstance(scenario, Scenario):
        raise InputError("this is a protocol scenario; name a serving one, such as quickstart")
    return scenario


def deployable(scenario: AnyScenario) -> Scenario:
    """One that real processes can run."""
    refuse_colocated(scenario, "a real run")
    return serving(scenario)


def prepare_out(
    out: FilePath | None, names: Iterable[str], scenario: AnyScenario, *inputs: object
) -> None:
    """None of these names may stand for one of the scenario's files, or of `inputs`."""
    if out is not None:
        prepare_folder(Path(out), names, [*files_of(scenario), *inputs])


def store(out: FilePath | None, result: "Outcome", scenario: AnyScenario, source: Source) -> None:
    if out is not None:
        write_result(Path(out), result)
        write_report(Path(out), result, scenario, source)


@contextmanager
def delivering(result: T, on_done: Callable[[T], None] | None) -> Iterator[None]:
    """The body saves the result. It is handed over even if the disk turns out to be full."""
    try:
        with together():
            yield
    finally:
        if on_done:
            on_done(result)


def replay_command(
    scenario: FilePath,
    overrides: list[str],
    backend: str,
    trace: FilePath | None,
    options: RunOptions,
) -> str:
    flags = [
        ("--trace", trace),
        *(("--set", override) for override in overrides),
        ("--backend", None if backend == "sim" else backend),
        ("--transport", options.transport),
        ("--timeout", options.timeout_s),
        ("--sglang-python", options.sglang_python),
        ("--engine-python", options.engine_python),
        ("--engine-path", options.engine_path),
    ]
    words = [word for flag, value in flags if value is not None for word in (flag, str(value))]
    literal = ["--literal"] if options.literal else []
    return shlex.join(["pdsim", "run", os.fspath(scenario), *words, *literal])
