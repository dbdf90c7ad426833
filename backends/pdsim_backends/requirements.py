"""What the real backends need, and the command that supplies each. Imports no torch."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from pdsim.core.errors import InputError
from pdsim_backends.transports.catalog import TransportKind, find_transport

INSTALL_REAL = "pip install 'pdsim-testbed[real]'"
INSTALL_GPU = "pip install 'pdsim-testbed[real,gpu]'"
INSTALL_MOONCAKE = {"cpu": "pip install 'pdsim-testbed[mooncake-cpu]'", "gpu": INSTALL_GPU}
INSTALL_NIXL = "pip install 'pdsim-testbed[nixl]'"
INSTALL_VERBS = "sudo apt-get install libibverbs1 ibverbs-providers libnuma1 libcurl4"
NO_GPU = (
    "torch finds no GPU; check the driver with `nvidia-smi` and install a CUDA build of torch "
    "(pip install --force-reinstall torch), or use `--backend cpu`"
)


def is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package
        return False


def require_libraries(backend: str) -> None:
    if missing := [module for module in ("torch", "zmq") if not is_installed(module)]:
        raise InputError(
            f"--backend {backend} needs {' and '.join(missing)}; run "
            + (INSTALL_GPU if backend == "gpu" else INSTALL_REAL)
        )


def choose_transport(backend: str, name: str | None) -> TransportKind:
    """By default Mooncake, or where it is not installed, what torch brings."""
    has_mooncake = is_installed("mooncake.engine")
    fallback = "nccl" if backend == "gpu" else "gloo"
    kind = find_transport(name or ("mooncake" if has_mooncake else fallback))
    if kind.needs_gpu and backend != "gpu":
        raise InputError(
            f"the {kind.name} transport needs a GPU; use `--backend gpu`, or on a CPU "
            "`--transport mooncake` or `--transport gloo`"
        )
    if kind.mooncake_protocol and not has_mooncake:
        raise InputError(
            f"Mooncake is not installed; run {INSTALL_MOONCAKE[backend]}, "
            f"or use `--transport {fallback}`"
        )
    if kind.name == "nixl" and not is_installed("nixl"):
        raise InputError(f"NIXL is not installed; run {INSTALL_NIXL}")
    return kind


def import_mooncake(backend: str) -> ModuleType:
    try:
        return import_module("mooncake.engine")
    except ImportError as error:
        mend = INSTALL_VERBS
        if ".so" not in str(error) or "libcuda" in str(error):  # absent, or the wrong build
            mend = INSTALL_MOONCAKE[backend]
        raise InputError(
            f"Mooncake does not load ({error}); run {mend}, or use `--transport gloo`"
        ) from error


def import_nixl() -> ModuleType:
    try:
        return import_module("nixl")
    except ImportError as error:
        raise InputError(f"NIXL does not load ({error}); run {INSTALL_NIXL}") from error


def no_port(host: str, error: Exception) -> InputError:
    return InputError(
        f"no port could be opened on {host} ({error}); bring the interface up "
        "(`ip link set lo up`), or free some ports and raise `ulimit -n`"
    )
