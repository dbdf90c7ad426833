import os

import pytest


@pytest.fixture(autouse=True)
def no_past_failures(monkeypatch, tmp_path_factory):
    """Or what one test's search found would be tried first by another's."""
    folder = tmp_path_factory.getbasetemp() / f"hypothesis-{os.urandom(6).hex()}"
    monkeypatch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(folder))
