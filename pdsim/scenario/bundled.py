"""The scenarios that come with pdsim, by name."""

from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path


@lru_cache
def bundled_scenarios() -> dict[str, Path]:
    return {file.stem: file for file in sorted(bundled_folder().rglob("*.yaml"))}


def bundled_folder() -> Path:
    spec = find_spec("pdsim_scenarios")
    if spec and spec.origin:
        return Path(spec.origin).parent
    return Path(__file__).parents[2] / "scenarios"
