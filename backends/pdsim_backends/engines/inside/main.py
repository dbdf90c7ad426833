"""The script that an engine's interpreter runs: `main.py BRIEF.json`."""

import json
import os
import shutil
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType


def _mount(name: str, folder: Path) -> None:
    """pdsim is not installed here, and its neighbours must not shadow the engine's packages."""
    package = sys.modules[name] = ModuleType(name)
    package.__path__ = [str(folder)]


if __name__ == "__main__":
    brief = json.loads(Path(sys.argv[1]).read_text())
    _mount("pdsim", Path(brief["pdsim"]))
    _mount("pdsim_backends", Path(__file__).parents[2])

    # A user's own environment may lack SimPy and the like, so pdsim's lends them. The engine
    # itself must see none of pdsim's packages.
    own_path = list(sys.path)
    sys.path += brief["lent_path"]
    serve = import_module("pdsim_backends.engines.inside.serve").serve
    for name in ("pdsim.sim.run", "greenlet"):
        with suppress(ImportError):
            import_module(name)
    sys.path[:] = [brief["tree"], *own_path] if brief["tree"] else own_path

    # Quietly if pdsim has gone, which may have been killed before it could tidy up.
    with suppress(ConnectionError):
        serve(brief["descriptor"], brief["engine"], brief["tree"], brief["watched"])
    shutil.rmtree(Path(sys.argv[1]).parent, ignore_errors=True)
    os._exit(0)
