"""The script that SGLang's interpreter runs: `main.py SOCKET_FD PDSIM_FOLDER`."""

import sys
from pathlib import Path
from types import ModuleType


def _mount(name: str, folder: Path) -> None:
    """pdsim is not installed here, and its neighbours must not shadow SGLang's packages."""
    package = sys.modules[name] = ModuleType(name)
    package.__path__ = [str(folder)]


if __name__ == "__main__":
    _mount("pdsim", Path(sys.argv[2]))
    _mount("pdsim_backends", Path(__file__).parents[3])

    from pdsim_backends.engines.sglang.inside.fork_server import serve

    serve(int(sys.argv[1]))
