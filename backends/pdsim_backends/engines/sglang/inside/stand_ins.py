"""What it takes to start SGLang without a GPU. docs/sglang.md lists each of these."""

import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

import numpy as np
import torch

from pdsim_backends.engines.sglang.inside.hooks import around, rebind

_LAZY_ZEROS_ELEMENTS = 1 << 20
# SGLang imports these late, which every fork would then pay for. Not Mooncake: it starts threads.
_LATE_IMPORTS = (
    "prometheus_client",
    "sglang.srt.disaggregation.fake",
    "sglang.srt.distributed.device_communicators.custom_all_reduce",
    "sglang.srt.distributed.device_communicators.pynccl",
    "sglang.srt.distributed.device_communicators.shm_broadcast",
    "sglang.srt.layers.attention.torch_native_backend",
    "transformers.models.llama.configuration_llama",
)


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
        hollow = name.partition(".")[0] in self._names
        return ModuleSpec(name, loader, is_package=True) if hollow else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Hollow(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _NoWeights(torch.nn.Module):
    torchao_applied = True  # or SGLang imports torchao, to do nothing with it

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self) -> None:
        raise NotImplementedError("the toy forward pass runs in the worker")


def import_sglang() -> str:
    """Returns its version."""
    # transformers remembers the answer, and must not take the hollow package for the real one.
    import_module("transformers.utils").is_torchvision_available()
    missing = [] if find_spec("torchvision") else ["torchvision"]
    sys.meta_path.insert(0, _HollowPackages(["sgl_kernel", *missing]))
    _imitate_a_device()

    for name in ("managers.scheduler", "managers.tp_worker", "disaggregation.mooncake"):
        import_module(f"sglang.srt.{name}")
    late = list(_LATE_IMPORTS)
    if groups := find_spec("sglang.srt.arg_groups"):
        found = iter_modules(groups.submodule_search_locations, f"{groups.name}.")
        late += [module.name for module in found]
    for name in late:
        with suppress(ImportError):
            import_module(name)

    architecture = import_module("sglang.srt.model_loader.utils").get_model_architecture
    rebind("sglang", "get_model_architecture", architecture, _toy_architecture)
    return str(import_module("sglang").__version__)


def _toy_architecture(*args: Any, **kwargs: Any) -> tuple[type, str]:
    return _NoWeights, "LlamaForCausalLM"


def _imitate_a_device() -> None:
    around(torch.cuda, "synchronize", lambda original, *args, **kwargs: None)
    # From a GPU this copies. Without the copy, a queued chunk's page list is a view of a table row
    # that SGLang goes on to reuse.
    around(torch.Tensor, "cpu", lambda original, tensor: tensor.clone())
    around(torch, "zeros", _lazy_zeros)
    for name in ("empty", "tensor"):
        around(torch, name, lambda original, *a, **k: original(*a, **k | {"pin_memory": False}))


def _lazy_zeros(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The request table can be a gigabyte that is never touched. numpy leaves it unmapped."""
    shape = args[0] if len(args) == 1 else None
    dtype = kwargs.get("dtype")
    if not isinstance(shape, tuple) or dtype is None or np.prod(shape) < _LAZY_ZEROS_ELEMENTS:
        return original(*args, **kwargs)
    memory = np.zeros(int(np.prod(shape)) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)
