"""The public Python API. Each name in `__all__` is also an attribute of `pdsim`.

What only one command needs is imported when it is called, so that a short run starts fast.
"""

from pdsim.api.calibration import calibrate
from pdsim.api.description import describe
from pdsim.api.engines import confirm, differ
from pdsim.api.logs import triage
from pdsim.api.runs import load, run
from pdsim.api.searches import assert_no_findings, check, fuzz
from pdsim.api.sweeps import sweep
from pdsim.api.validation import validate
from pdsim.core.errors import InputError
from pdsim.report.store import read_result

__all__ = [
    "InputError",
    "assert_no_findings",
    "calibrate",
    "check",
    "confirm",
    "describe",
    "differ",
    "fuzz",
    "load",
    "read_result",
    "run",
    "sweep",
    "triage",
    "validate",
]
