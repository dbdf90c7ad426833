"""What it takes to start SGLang without a GPU. docs/sglang.md lists each of these."""

import builtins
import gc
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from math import prod
from pkgutil import iter_modules
from types import ModuleType, SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import psutil
import torch

from pdsim_backends.engines.inside.hooks import around, rebind, variant
from pdsim_backends.engines.sglang.inside.gate import current, gate_here
from pdsim_backends.engines.sglang.inside.libraries import (
    clock,
    collectives,
    http,
    mooncake,
    nixl,
    sockets,
    streams,
    threads,
    writes,
)
from pdsim_backends.engines.sglang.wire import Exited

_LAZY_ZEROS_ELEMENTS = 1 << 16
# SGLang imports these late, which every fork would then pay for.
_LATE_IMPORTS = (
    "prometheus_client",
    "sglang.srt.disaggregation.fake",
    "sglang.srt.disaggregation.nixl",
    "sglang.srt.distributed.device_communicators.custom_all_reduce",
    "sglang.srt.distributed.device_communicators.pynccl",
    "sglang.srt.distributed.device_communicators.shm_broadcast",
    "sglang.srt.distributed.device_communicators.hpu_communicator",
    "sglang.srt.distributed.device_communicators.pcie_ipc_ar",
    "sglang.srt.distributed.device_communicators.pymscclpp",
    "sglang.srt.distributed.device_communicators.torch_symm_mem",
    "sglang.srt.distributed.device_communicators.xpu_communicator",
    "sglang.srt.dllm.algorithm",
    "sglang.srt.hardware_backend.npu.kv_capability",
    "sglang.srt.hardware_backend.npu.memory_pool_npu",
    "sglang.srt.hardware_backend.npu.sparsity_driven_kv_offload.config",
    "sglang.srt.hardware_backend.npu.sparsity_driven_kv_offload.fused_budget",
    "sglang.srt.layers.attention.dsv4.unified_kv_gate",
    "sglang.srt.mem_cache.minimax_m3_nvfp4_pool",
    "sglang.srt.mem_cache.qsa_kv_pool",
    "sglang.srt.mem_cache.sdsa_kv_pool",
    "sglang.srt.speculative.ragged_verify",
    "sglang.srt.kernel_plugins.nvidia.kimi_k31_gb_runtime_optimization",
    "sglang.srt.layers.attention.torch_native_backend",
    "sglang.srt.layers.utils.training_free_loop",
    "sglang.srt.mem_cache.rust_tree_core.adapter",
    "sglang.srt.mem_cache.unified_cache.linker_config",
    "sglang.srt.mem_cache.unified_cache.unified_tree_core",
    "sglang.srt.model_executor.model_runner",
    "sglang.srt.sampling.sampling_pipeline",
    "transformers.models.llama.configuration_llama",
)
_LATE_PACKAGES = ("sglang.srt.arg_groups",)


class _Hollow(ModuleType):
    """Has every name, and fails if one is called."""

    def __getattr__(self, name: str) -> "_Hollow":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Hollow(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"SGLang called {self.__name__}, which pdsim only pretends to have")


class _HollowPackages:
    def __init__(self, names: list[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        hollow = name in self._names or name.partition(".")[0] in self._names
        return ModuleSpec(name, loader, is_package=True) if hollow else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Hollow(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _NoWeights(torch.nn.Module):
    torchao_applied = True  # or SGLang imports torchao, to do nothing with it

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.start_layer, self.end_layer = gate_here().spec.layers

    def forward(self, pp_proxy_tensors: object = None) -> None:
        raise NotImplementedError("the toy forward pass runs in the worker")


class _Process(psutil.Process):
    def parent(self) -> Any:
        """A scheduler that has hit an exception logs it and signals its parent."""
        return SimpleNamespace(send_signal=lambda number: _die(sys.exception()), pid=os.getppid())


def import_sglang() -> str:
    """Returns its version."""
    # transformers remembers the answer, and must not take the hollow package for the real one.
    import_module("transformers.utils").is_torchvision_available()
    hollow = ["sgl_kernel"]
    if not find_spec("torchvision"):  # 1.0.1's image code calls it on import
        hollow += ["torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess"]
    sys.meta_path.insert(0, _HollowPackages(hollow))
    _imitate_a_device()
    collectives.install()
    _give_sglang(
        threads.stand_ins()
        | {
            "time": clock.stand_in(),
            "zmq": sockets.stand_in(),
            "requests": http.stand_in(),
            "psutil": variant(
                psutil, Process=_Process, virtual_memory=cache(psutil.virtual_memory)
            ),
            "gc": variant(gc, collect=lambda *args: 0),
            "mooncake.engine": mooncake.stand_in(),
            "nixl._api": nixl.stand_in(),
        }
    )
    around(os, "_exit", _exit)
    _remember_slow_answers()

    for name in ("managers.scheduler", "managers.tp_worker", "disaggregation.mooncake"):
        import_module(f"sglang.srt.{name}")
    late = list(_LATE_IMPORTS)
    for package in filter(None, map(find_spec, _LATE_PACKAGES)):
        found = iter_modules(package.submodule_search_locations, f"{package.name}.")
        late += [module.name for module in found]
    for name in late:
        with suppress(ImportError):
            import_module(name)
    streams.install()

    around(import_module("sglang.srt.disaggregation.common.utils").FastQueue, "get", writes.dequeue)
    _replace("model_loader.utils", "get_model_architecture", _toy_architecture)
    for name in ("configure_logger", "suppress_other_loggers", "kill_itself_when_parent_died"):
        _replace("managers.scheduler", name, _only_in_its_own_process)
    with suppress(AttributeError):  # from 0.5.23 on, it would leave a file in /dev/shm
        _replace("managers.scheduler", "create_load_snapshot_writer", lambda *a, **k: None)
    return str(import_module("sglang").__version__)


def _give_sglang(stand_ins: Mapping[str, ModuleType]) -> None:
    """From now on, SGLang's imports of these modules get the stand-ins. Nobody else's do."""
    real_import = builtins.__import__
    for name, module in stand_ins.items():
        if name in sys.modules:  # for submodules that are imported later
            vars(module)["__getattr__"] = partial(getattr, sys.modules[name])

    def import_(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        bound = name if fromlist else name.partition(".")[0]
        if (
            bound in stand_ins
            and not level
            and (globals or {}).get("__name__", "")[:7] == "sglang."
        ):
            if name not in stand_ins:
                real_import(name)
            return stand_ins[bound]
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_


def _remember_slow_answers() -> None:
    """A search starts thousands of schedulers, and each would ask these again."""
    vars(metadata)["entry_points"] = cache(metadata.entry_points)
    fields = cache(msgspec.structs.fields)
    around(
        msgspec.structs, "fields", lambda _, of: fields(of if isinstance(of, type) else type(of))
    )
    vars(torch)["manual_seed"] = torch.default_generator.manual_seed  # not for absent devices


def _replace(module: str, name: str, hook: Any) -> None:
    original = getattr(import_module(f"sglang.srt.{module}"), name)
    rebind("sglang", name, original, partial(hook, original))


def _toy_architecture(*args: Any, **kwargs: Any) -> tuple[type, str]:
    return _NoWeights, "LlamaForCausalLM"


def _only_in_its_own_process(original: Any, *args: Any, **kwargs: Any) -> None:
    if gate_here().spec.is_real:
        original(*args, **kwargs)


def _exit(original: Any, status: int) -> None:
    if not current():
        original(status)
    _die(sys.exception() or SystemExit(status))


def _die(error: BaseException | None) -> None:
    gate = gate_here()
    gate.note_crash(error or SystemExit("it signalled its parent"))
    gate.wait(Exited())


def _imitate_a_device() -> None:
    # From a GPU this copies. Without the copy, a queued chunk's page list is a view of a table row
    # that SGLang goes on to reuse.
    around(torch.Tensor, "cpu", lambda original, tensor: tensor.clone())
    around(torch.Tensor, "pin_memory", lambda original, tensor: tensor)
    around(torch, "zeros", _lazy_zeros)
    for name in ("empty", "tensor"):
        around(torch, name, _unpinned)


def _unpinned(original: Any, *args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def _lazy_zeros(original: Any, *args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
    """The request table can be a gigabyte that is never touched. numpy leaves it unmapped."""
    shape = args[0] if len(args) == 1 else None
    dtype = kwargs.get("dtype")
    if not isinstance(shape, tuple) or dtype is None or prod(shape) < _LAZY_ZEROS_ELEMENTS:
        return original(*args, **kwargs)
    memory = np.zeros(prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)
