import os
import signal

import pytest


@pytest.fixture(autouse=True)
def no_past_failures(monkeypatch, tmp_path_factory):
    """Or what one test's search found would be tried first by another's."""
    folder = tmp_path_factory.getbasetemp() / f"hypothesis-{os.urandom(6).hex()}"
    monkeypatch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(folder))


@pytest.fixture(autouse=True, scope="session")
def heeds_interrupts():
    """A shell's background job ignores SIGINT, and would hand that on to the tests' processes."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
