"""Runs the entries of hangs.yaml on the real engines, and marks what triage says of them."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import yaml
from pdsim_backends.engines.adapter import find_adapter
from pdsim_backends.engines.environment import Environment

import pdsim
from tests.interop.releases import with_statements

SHARED = Path(__file__).parents[3] / "shared"


class Hang(NamedTuple):
    engine: str
    name: str
    scenario: str | None = None
    keys: dict | None = None
    edit: list | None = None
    undo: str | None = None
    category: str | None = None
    suspects: tuple = ()
    is_silent: bool = False

    def __str__(self):
        return f"{self.engine}-{self.name}".replace(" ", "-").replace("'", "")

    @property
    def environment(self):
        adapter = find_adapter(self.engine)
        return Environment(adapter, adapter.releases[0])

    @property
    def obstacle(self):
        if not self.environment.is_ready:
            return f"run `pdsim setup {self.engine}`"
        return "needs ../shared" if self.undo and not SHARED.exists() else None

    def run(self, folder):
        """Returns pdsim's own verdict, and leaves the engine's output in `folder/engine`."""
        return pdsim.run(
            self.scenario or {"model": "toy", "timing": {}, **self.keys},
            backend=self.engine,
            engine_python=str(self.environment.python),
            engine_path=self._edited(folder / "tree"),
            out=folder,
        ).result.verdict

    def has_right_category(self, triage):
        return triage.category == self.category or (
            self.is_healthy and triage.category == "unknown"
        )

    def has_wrong_suspect(self, triage):
        return triage.suspect not in (None, *self.suspects)

    @property
    def is_healthy(self):
        return self.category in (None, "overload")

    def _edited(self, tree):
        if not self.edit and not self.undo:
            return None
        tree.mkdir(parents=True)
        if self.edit:
            return str(with_statements(tree, [self.edit]))
        tool, listing = SHARED / "tools/undo_fix.py", SHARED / "incidents/undone-fixes.json"
        command = [sys.executable, tool, listing, self.undo, self.environment.package_dir, tree]
        subprocess.run(command, check=True, capture_output=True)
        return str(tree)


HANGS = [
    Hang(engine, name, **entry)
    for engine, entries in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text()).items()
    for name, entry in entries.items()
]
