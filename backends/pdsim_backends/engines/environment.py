"""An engine's CPU environment in the user's cache: building it, and finding it again."""

import ctypes
import fcntl
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

from pdsim.core.errors import InputError
from pdsim_backends.engines.adapter import Adapter

OnStep = Callable[[str], None]

_PIP = ("-m", "pip", "install", "--disable-pip-version-check", "--no-input", "--no-compile")
_PROGRESS = ("Collecting", "Processing", "Downloading", "Installing")
_NO_CPU_TORCH = (
    "pip is offered no CPU build of torch, so it takes the usual one with some gigabytes of CUDA "
    "libraries; to avoid that, name PyTorch's CPU index in PIP_EXTRA_INDEX_URL"
)


class Environment:
    def __init__(self, adapter: Adapter, release: str) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        self.adapter, self.release = adapter, release
        self.folder = cache / "pdsim" / "engines" / f"{adapter.name}-{release}"
        self.python = self.folder / "bin" / "python"
        self._stamp = self.folder / "pdsim-requirements.sha256"
        self._with_needs = adapter.requirements / f"{release}.txt"
        self._without_needs = adapter.requirements / f"{release}.no-deps.txt"

    @property
    def is_ready(self) -> bool:
        """The stamp is written last, so an interrupted build has none."""
        has_both = self._stamp.exists() and self.python.exists()
        return has_both and self._stamp.read_text() == self._digest()

    @property
    def package_dir(self) -> Path:
        return next(self.folder.glob("lib/python*/site-packages")) / self.adapter.name

    def build(self, on_step: OnStep, check: Callable[[str], object]) -> None:
        """From nothing, since an interrupted pip may leave half a package that looks whole."""
        if problem := missing_libraries(self.adapter):
            raise InputError(problem)
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            lock = open(f"{self.folder}.lock", "w")  # noqa: SIM115
        except OSError as error:
            raise InputError(
                f"cannot write in {self.folder.parent}: {error.strerror}; "
                "set XDG_CACHE_HOME to another folder"
            ) from None
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.is_ready:
                return
            on_step(f"making an environment in {self.folder}")
            self._make_venv()
            self._install_cpu_torch(on_step)
            self._install(on_step, "--no-warn-conflicts", "-r", str(self._with_needs))
            self._install(on_step, "--no-deps", "-r", str(self._without_needs))
            on_step(f"importing {self.adapter.title} for the first time")
            check(str(self.python))
            self._stamp.write_text(self._digest())

    def _make_venv(self) -> None:
        command = [sys.executable, "-m", "venv", "--clear", str(self.folder)]
        made = subprocess.run(command, capture_output=True, text=True)
        if made.returncode:
            raise InputError(
                "Python could not make an environment; on Debian and Ubuntu, run "
                f"sudo apt-get install python3-venv\n{made.stdout}{made.stderr}".strip()
            )

    def _install_cpu_torch(self, on_step: OnStep) -> None:
        pins = [each for each in _lines(self._with_needs) if re.fullmatch(r"torch==[\d.]+", each)]
        try:
            for pin in pins:
                self._install(on_step, "--no-deps", f"{pin}+cpu")
        except InputError:
            on_step(_NO_CPU_TORCH)

    def _install(self, on_step: OnStep, *arguments: str) -> None:
        output = []
        with subprocess.Popen(
            [str(self.python), *_PIP, *arguments],
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as pip:
            for line in pip.stdout or ():
                output.append(line)
                if line.startswith(_PROGRESS):
                    on_step("  " + line.partition(" (from ")[0].strip()[:96])
        if pip.returncode:
            raise InputError(
                f"pip could not install {self.adapter.title} {self.release}:\n"
                + "".join(output[-8:]).rstrip()
            )

    def _digest(self) -> str:
        wanted = _lines(self._with_needs) + _lines(self._without_needs)
        return sha256("\n".join(wanted).encode()).hexdigest()


def _lines(requirements: Path) -> list[str]:
    lines = []
    for line in requirements.read_text().splitlines():
        if line.startswith("-r "):
            lines += _lines(requirements.with_name(line[3:].strip()))
        elif wanted := line.partition("#")[0].strip():
            lines.append(wanted)
    return lines


def missing_libraries(adapter: Adapter) -> str | None:
    if sys.platform != "linux":
        return f"{adapter.title} is built for Linux alone; use a Linux machine or container"
    missing = {}
    for library, package in adapter.system_libraries.items():
        try:
            ctypes.CDLL(library)
        except OSError:
            missing[library] = package
    if not missing:
        return None
    return (
        f"{adapter.title} needs {' and '.join(missing)}; "
        f"run sudo apt-get install {' '.join(missing.values())}"
    )


def find_python(adapter: Adapter, given: str | None, release: str | None) -> str:
    if given:
        if found := shutil.which(given):
            return os.path.abspath(found)
        raise InputError(
            f"--engine-python: {given} is no program; give an environment's bin/python"
        )
    environments = [Environment(adapter, each) for each in adapter.releases]
    for environment in environments:
        if release in (None, environment.release) and environment.is_ready:
            return str(environment.python)
    if python := adapter.other_python(release):
        return python
    raise InputError(
        f"{adapter.title} {release or adapter.releases[0]} is not installed; run `pdsim setup "
        f"{adapter.name}{f'=={release}' if release else ''}`, "
        f"or give the Python of your own {adapter.title} with --engine-python"
    )
