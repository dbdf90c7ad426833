"""scripts/check_install.py tries real installs. This is the part of it that needs no index."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_data_file_is_packaged():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    patterns = ["*.py", "__pycache__/*", ".*", *setup["package-data"]["*"]]
    files = [
        file for folder in setup["package-dir"].values() for file in (ROOT / folder).rglob("*")
    ]
    assert all(name.startswith("pdsim") for name in setup["package-dir"])
    assert [f for f in files if f.is_file() and not any(map(f.match, patterns))] == []
