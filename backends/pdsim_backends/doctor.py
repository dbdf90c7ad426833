"""What can run here. Libraries are loaded in a child process, so a broken one is only reported."""

import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from msgspec import Struct

from pdsim.core.errors import InputError
from pdsim.protocols.choice import FIRST_NCCL_WITH_WINDOWS
from pdsim_backends import requirements as needs
from pdsim_backends.engines.adapter import find_adapter
from pdsim_backends.engines.environment import find_python, missing_libraries
from pdsim_backends.transports.catalog import NIXL_WARNING, TRANSPORTS, TransportKind

_SURVEY_TIMEOUT_S = 120
_RDMA_DEVICES = Path("/sys/class/infiniband")


class Check(Struct, frozen=True):
    name: str  # as it is written on a command line or in a scenario
    ok: bool
    detail: str  # what was found, or the command that mends it


def examine(engines: Sequence[str] = ("sglang", "vllm")) -> list[Check]:
    found = _survey_in_child()
    checks = [Check("--backend sim", True, f"Python {sys.version.split()[0]}")]

    def check(name: str, detail: str, *problems: str | None) -> str | None:
        problem = next(filter(None, problems), None)
        checks.append(Check(name, not problem, problem or detail))
        return problem and f"needs {name}"

    no_cpu = check("--backend cpu", f"torch {found.get('torch')}", found.get("error"), _no_port())
    gpus = found.get("gpus", [])
    cards = ", ".join(gpus) + ("; ranks will share the card" if len(gpus) == 1 else "")
    no_gpu = check("--backend gpu", cards, no_cpu, None if gpus else needs.NO_GPU)
    checks += map(_check_engine, engines)
    for kind in TRANSPORTS.values():
        problems = no_cpu, no_gpu if kind.needs_gpu else None, _transport_problem(kind, found)
        warning = "its engine listens on every interface, with no authentication"
        detail = warning if kind.mooncake_protocol else NIXL_WARNING * (kind.name == "nixl")
        check(f"--transport {kind.name}", detail, *problems)
    check(
        "all_reduce: nccl-window",
        "",
        no_gpu,
        None if needs.is_installed("nccl.core") else "run pip install nccl4py",
        None
        if found.get("nccl", 0) >= FIRST_NCCL_WITH_WINDOWS
        else "needs NCCL 2.27.3 or later; run pip install --upgrade torch",
    )
    multicast = found.get("multicast") and len(gpus) > 1
    check(
        "all_reduce: multimem",
        "",
        no_gpu,
        None if multicast else "needs several GPUs with multicast; two-shot is used instead",
    )
    no_compiler = None if needs.is_installed("cuda.bindings") else f"run {needs.INSTALL_GPU}"
    for name in ("custom", "quick", "lamport"):
        check(f"all_reduce: {name}", "", no_gpu, no_compiler)
    tools = " and ".join(tool for tool in ("nvcc", "ninja") if not shutil.which(tool))
    no_tools = f"needs {tools} on the PATH" if tools else None
    check("all_reduce: mooncake", "compiled at first use", no_gpu, found.get("mooncake"), no_tools)
    return checks


def _check_engine(name: str) -> Check:
    adapter, pythons, problem = find_adapter(name), dict[str, None](), ""
    for release in (None, *adapter.releases):
        try:
            pythons[find_python(adapter, None, release)] = None
        except InputError as error:
            problem = problem or str(error)
    lack = missing_libraries(adapter)
    detail = lack or ", ".join(pythons) or problem
    return Check(f"--backend {name}", bool(pythons) and not lack, detail)


def _transport_problem(kind: TransportKind, found: dict[str, Any]) -> str | None:
    if kind.mooncake_protocol and found.get("mooncake"):
        return str(found["mooncake"])
    if kind.name == "nixl":
        return found.get("nixl")
    if kind.mooncake_protocol == "rdma" and not any(_RDMA_DEVICES.glob("*")):
        return "no RDMA device was found; check with `ibv_devices`"
    return None


def _no_port() -> str | None:
    try:
        socket.create_server(("127.0.0.1", 0)).close()
    except OSError as error:
        return str(needs.no_port("127.0.0.1", error))
    return None


def _survey_in_child() -> dict[str, Any]:
    if problem := _refusal(lambda: needs.require_libraries("cpu")):
        return {"error": problem}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", __name__]
    try:
        child = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_SURVEY_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return {"error": "torch did not load in time; check the driver with `nvidia-smi`"}
    if child.returncode:
        cause = (child.stderr.strip().splitlines() or [f"status {child.returncode}"])[-1]
        return {"error": f"a library does not load ({cause}); run {needs.INSTALL_REAL}"}
    found: dict[str, Any] = json.loads(child.stdout.splitlines()[-1])
    return found


def _refusal(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except InputError as error:
        return str(error)
    return None


def _survey() -> dict[str, Any]:
    import_module("zmq")
    torch = import_module("torch")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    found = {
        "torch": torch.__version__,
        "gpus": [torch.cuda.get_device_name(index) for index in range(count)],
        "mooncake": _refusal(lambda: needs.import_mooncake("gpu" if count else "cpu")),
        "nixl": _refusal(needs.import_nixl),
    }
    if count:
        all_reduce = import_module("pdsim_backends.groups.all_reduce")
        found |= {"nccl": all_reduce.nccl_version(), "multicast": all_reduce.has_multicast(0)}
    return found


if __name__ == "__main__":
    print(json.dumps(_survey()))
