"""Runs nvcc on an include tree, and keeps the PTX in the user's cache under the tree's content."""

import os
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from pdsim.core.errors import InputError
from pdsim.core.files import write_atomic
from pdsim.scenario.allreduce import AllReduceScenario

ARCHITECTURE = "compute_90"
HEADERS = {
    "fusion": "flashinfer/comm/trtllm_allreduce_fusion.cuh",
    "mnnvl": "flashinfer/comm/trtllm_mnnvl_allreduce.cuh",
}
_ELEMENTS = {"bf16": "__nv_bfloat16", "fp16": "__half", "fp32": "float"}
# Fast math is how FlashInfer builds them, and it decides how subnormals compare.
_FLAGS = ("-ptx", "-lineinfo", "-std=c++17", "-O3", "-use_fast_math", "--expt-relaxed-constexpr")
# From a checkout, an installed package, site-packages, or a folder inside the tree.
_WAYS_IN = (".", "include", "data/include", "flashinfer/data/include", "..", "../..")
_HEADER_SUFFIXES = (".h", ".hpp", ".cuh", ".inl", ".inc")
_TIMEOUT_S = 900
_MOST_ERROR_LINES = 12


def include_tree(keys: AllReduceScenario) -> Path:
    given, header = Path(keys.kernels).expanduser(), HEADERS[keys.kernel_family]
    for way in _WAYS_IN:
        if os.path.isfile(given / way / header):
            return (given / way).resolve()
    problem = f"has no {header}" if os.path.isdir(given) else "is not a folder"
    raise InputError(
        f"kernels: {keys.kernels!r} {problem}; name FlashInfer's include tree, which is `include` "
        "in a checkout and `flashinfer/data/include` in the installed package"
    )


def compile_ptx(keys: AllReduceScenario) -> str:
    """The tree's own files are named relative to it, so copies of a tree share one entry."""
    tree, nvcc = include_tree(keys), _find_nvcc()
    source = (files(__package__) / "instantiate.cu").read_bytes()
    defines = {
        "FUSION": int(keys.kernel_family == "fusion"),
        "ELEMENT": _ELEMENTS[keys.dtype],
        "RANKS": keys.ranks,
        "FP32_ACC": int(keys.fp32_acc and keys.dtype != "fp32"),
    }
    flags = (*_FLAGS, f"-arch={ARCHITECTURE}", *(f"-D{k}={v}" for k, v in defines.items()))
    added = [os.environ.get(f"NVCC_{where}_FLAGS") for where in ("PREPEND", "APPEND")]
    key = repr((_digest(tree), _version(nvcc), source, flags, added)).encode()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pdsim" / "kernels"
    entry = folder / f"{blake2b(key, digest_size=16).hexdigest()}.ptx"
    with suppress(OSError):
        return entry.read_text()
    ptx = _compile(nvcc, tree, source, flags)
    with suppress(OSError, InputError):  # without a cache it is only slower
        folder.mkdir(parents=True, exist_ok=True)
        write_atomic(entry, ptx)
    return ptx


def _find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc") or (home and shutil.which("nvcc", path=os.path.join(home, "bin")))
    if not nvcc:
        raise InputError(
            "--kernels needs nvcc, which is not on PATH or under CUDA_HOME; install the CUDA "
            "toolkit, which needs no GPU"
        )
    return nvcc


@cache
def _version(nvcc: str) -> str:
    return _run([nvcc, "--version"]).stdout


def _digest(tree: Path) -> str:
    digest = blake2b()
    for folder, inner, names in os.walk(tree, followlinks=True):
        inner.sort()
        if not Path(folder).is_relative_to(tree / "flashinfer"):  # results may be saved here too
            names = [name for name in names if name.endswith(_HEADER_SUFFIXES)]
        for path in filter(Path.is_file, (Path(folder, name) for name in sorted(names))):
            try:
                content = path.read_bytes()
            except OSError as error:
                raise InputError(f"kernels: cannot read {path}: {error.strerror}") from None
            digest.update(os.fsencode(f"{path.relative_to(tree)} {len(content)} ") + content)
    return digest.hexdigest()


def _compile(nvcc: str, tree: Path, source: bytes, flags: tuple[str, ...]) -> str:
    with TemporaryDirectory() as folder:
        Path(folder, "instantiate.cu").write_bytes(source)
        # nvcc hands its arguments to a shell, and splits them at commas; a link avoids both.
        Path(folder, "tree").symlink_to(tree)
        done = _run([nvcc, *flags, "-Itree", "instantiate.cu", "-o", "out.ptx"], folder)
        if done.returncode:
            lines = (done.stderr + done.stdout).replace("tree/", "").splitlines()
            errors = [line for line in lines if "error" in line.lower()] or lines
            raise InputError(
                f"the kernels in {tree} do not compile:\n" + "\n".join(errors[:_MOST_ERROR_LINES])
            )
        ptx = Path(folder, "out.ptx").read_text(errors="replace")
        return ptx.replace(f'"{Path(folder).resolve()}/tree/', '"')


def _run(command: list[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, cwd=folder, capture_output=True, errors="replace", timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"nvcc did not run: {error}") from None
