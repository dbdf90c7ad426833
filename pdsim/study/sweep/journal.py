"""Runs trials on the workers, and keeps each result as it comes, so that a sweep can resume.

A result is filed under a hash of all that decides it: the trial, the files that it reads, and
pdsim's own source. So it is only ever taken for the very same trial.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import msgspec

from pdsim.core.files import write_atomic
from pdsim.scenario.load import files_of
from pdsim.study.sweep.result import Bracket
from pdsim.study.sweep.trial import Trial, run_trial
from pdsim.workers.base import Workers
from pdsim.workers.bundle import stamp


class _Entry(msgspec.Struct):
    schema: int
    bracket: Bracket


class Journal:
    def __init__(self, folder: Path | None, workers: Workers, on_trial: Callable[[], None]) -> None:
        self.resumed = self.simulations = self.simulated_requests = 0
        self._folder = folder
        self._workers = workers
        self._on_trial = on_trial
        self._stamp = cache(stamp)

    def settle(self, trials: Sequence[Trial]) -> Generator[tuple[int, Bracket], None, None]:
        """Each trial's index and result, in any order."""
        paths = [self._path(trial) for trial in trials]
        pending = []
        for index, path in enumerate(paths):
            if bracket := _read(path):
                self.resumed += 1
                yield index, self._counted(bracket)
            else:
                pending.append(index)
        tasks = [trials[index] for index in pending]
        inputs = sorted({name for trial in tasks for name in files_of(trial.scenario)})
        with closing(self._workers.stream(run_trial, tasks, inputs)) as stream:
            for place, bracket in stream:
                if path := paths[pending[place]]:
                    write_atomic(path, msgspec.json.encode(_Entry(1, bracket)).decode())
                yield pending[place], self._counted(bracket)

    def _counted(self, bracket: Bracket) -> Bracket:
        self.simulations += bracket.simulations
        self.simulated_requests += bracket.simulated_requests
        self._on_trial()
        return bracket

    def _path(self, trial: Trial) -> Path | None:
        if self._folder is None:
            return None
        stamps = [self._stamp(name) for name in files_of(trial.scenario)]
        key = sha256(repr((source_stamp(), trial, stamps)).encode()).hexdigest()
        return self._folder / f"{key[:32]}.json"


def _read(path: Path | None) -> Bracket | None:
    """What cannot be read is done again."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Entry).bracket if path else None
    except (OSError, msgspec.MsgspecError):
        return None


@cache
def source_stamp() -> str:
    package = Path(str(files("pdsim")))
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.yaml")])
    return sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
