"""Compiles lamport.cu for a scenario's keys. This needs NVRTC, but no GPU."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from pdsim.core.errors import InputError
from pdsim.scenario.allreduce import AllReduceScenario
from pdsim_backends.lamport.driver import bindings, checked
from pdsim_backends.requirements import INSTALL_GPU

MOST_RANKS = 16
FUNCTIONS = ("one_shot", "two_shot", "one_shot_looped", "fill", "read_clock")
_HEADERS = ("ptx.cuh", "packets.cuh")
_LEAST_CAPABILITY = 80


def compile_kernels(keys: AllReduceScenario, capability: int, *, forced: bool = False) -> bytes:
    if keys.ranks > MOST_RANKS:
        raise InputError(f"ranks: the CUDA kernels take at most {MOST_RANKS}, not {keys.ranks}")
    if capability < _LEAST_CAPABILITY:
        raise InputError(
            f"the Lamport kernels need compute capability 8.0; this card has {capability / 10}"
        )
    source = (files("pdsim_backends.lamport") / "lamport.cu").read_bytes()
    return compile_cuda(source, "lamport.cu", capability, options(keys, forced=forced))


def compile_cuda(source: bytes, name: str, capability: int, flags: Sequence[str]) -> bytes:
    """A cubin. The source may include ptx.cuh and packets.cuh."""
    # With NVRTC 13.0's disk cache, a build with --ftz behaved like an earlier one without.
    return _compile(source, name, (f"--gpu-architecture=sm_{capability}", "--no-cache", *flags))


def options(keys: AllReduceScenario, *, forced: bool) -> list[str]:
    defines = {
        "RANKS": keys.ranks,
        "BUFFERS": keys.buffers,
        "DTYPE": keys.dtype.upper(),
        "POLL": keys.poll.upper().replace("-", "_"),
        "COMPARE": keys.compare.upper(),
        "NEGATIVE_SENTINEL": int(keys.sentinel == "negative-zero"),
        "SANITIZE": int(keys.sanitize),
        "SAME_CALL_CLEAR": int(keys.clear == "same-call"),
        "CLEAR_CURRENT_EXTENT": int(keys.clear_extent == "current"),
        "HOST_ROUND": int(keys.round_state == "host"),
        "ARRIVAL_COUNTER": int(keys.arrival_counter),
        "FORCED": int(forced),
    }
    flags = ["--std=c++17", f"--ftz={str(keys.fast_math).lower()}"]
    return flags + [f"-D{name}={value}" for name, value in defines.items()]


@cache
def _compile(source: bytes, name: str, flags: tuple[str, ...]) -> bytes:
    nvrtc = bindings("nvrtc")
    try:
        nvrtc.nvrtcVersion()
    except (RuntimeError, OSError) as error:
        raise InputError(f"NVRTC is missing; run {INSTALL_GPU}") from error
    folder = files("pdsim_backends.lamport")
    headers = [(folder / header).read_bytes() for header in _HEADERS]
    names = [header.encode() for header in _HEADERS]
    program = checked(nvrtc.nvrtcCreateProgram(source, name.encode(), len(names), headers, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        if int(status):
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"{name} did not compile:\n{log.decode()}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
