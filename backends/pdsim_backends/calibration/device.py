"""What this machine computes on."""

import os
import platform
from pathlib import Path

from pdsim.core.errors import InputError
from pdsim.core.timings import Device
from pdsim_backends.requirements import NO_GPU, require_libraries


def describe_device(backend: str) -> Device:
    require_libraries(backend)
    if backend == "cpu":
        memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return Device(_processor_name(), memory_gb=round(memory_bytes / 1e9, 1))
    import torch

    if not torch.cuda.is_available():
        raise InputError(NO_GPU)
    gpu = torch.cuda.get_device_properties(0)
    memory_gb = gpu.total_memory // 10**8 / 10
    return Device(gpu.name, torch.cuda.device_count(), memory_gb, (gpu.major, gpu.minor))


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
