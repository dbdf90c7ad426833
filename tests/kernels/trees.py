import os
import shutil
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import pytest

from tests.kernels.faults import ONE, TWO
from tests.protocols.cases import scenario

KERNELS = [(family, algorithm) for family in ("fusion", "mnnvl") for algorithm in (ONE, TWO)]
# With a fill of 16-bit sentinels. Fusion's one-shot polls elements, and its two-shot polls flags.
HALF_FILL = {
    (family, algorithm, dtype): "corruption"
    if family == "mnnvl" or (algorithm, dtype) == (ONE, "fp32")
    else "ok"
    for family, algorithm in KERNELS
    for dtype in ("bf16", "fp32")
}
INSTALL = "pip install --no-deps flashinfer-python==0.7.8"


def installed_tree():
    """Skips the test if the kernels cannot be compiled, except under `make test-kernels`."""
    give_up = pytest.fail if os.environ.get("PDSIM_REQUIRE_KERNELS") else pytest.skip
    if not shutil.which("nvcc"):
        give_up("needs nvcc")
    try:
        return Path(distribution("flashinfer-python").locate_file("flashinfer/data/include"))
    except PackageNotFoundError:
        give_up(f"needs FlashInfer's headers: {INSTALL}")


def real(family, algorithm, **keys):
    defaults = {"kernels": str(installed_tree()), "kernel_family": family, "algorithm": algorithm}
    return scenario(**defaults | keys)
