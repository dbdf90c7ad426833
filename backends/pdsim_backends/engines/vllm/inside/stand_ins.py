"""What it takes to import vLLM without a GPU. docs/engines.md lists each of these."""

import logging
import sys
import threading
from collections.abc import Callable
from copy import copy
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from greenlet import getcurrent

from pdsim_backends.engines.inside.hooks import rebind, variant
from pdsim_backends.engines.vllm.inside import nixl, process
from pdsim_backends.engines.vllm.inside.network import Network
from pdsim_backends.engines.vllm.inside.real_nixl import RealAgent

# vLLM imports these for features that no scenario turns on.
_UNUSED_PACKAGES = ("llguidance", "xgrammar", "cv2", "compressed_tensors")


class _AnyClass(type):
    def __getattr__(cls, name: str) -> str:
        if name.startswith("_"):
            raise AttributeError(name)
        return name


class _Hollow(ModuleType):
    """Has a class of every name, since vLLM derives from some."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, kind := _AnyClass(name, (), {}))
        return kind


class _HollowPackages:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        is_unused = name.partition(".")[0] in _UNUSED_PACKAGES
        return ModuleSpec(name, loader, is_package=True) if is_unused else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Hollow(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def import_vllm() -> str:
    """Returns its version."""
    sys.meta_path.append(_HollowPackages())
    process.install()
    _replace_nixl()
    vllm = import_module("vllm")
    _relax_cpu_platform()
    toy_model = import_module(f"{__package__}.toy_worker").ToyModel
    vllm.ModelRegistry.register_model(toy_model.__name__, toy_model)
    import_module("vllm.distributed.kv_transfer.kv_connector.v1.nixl")
    import_module(f"{__package__}.world")
    _replace(import_module("zmq"), Context=import_module(f"{__package__}.sockets").Context)
    # These suit a process that has one engine for life.
    for module, name in (("utils.gc_utils", "freeze_gc_heap"), ("envs", "enable_envs_cache")):
        rebind("vllm", name, getattr(import_module(f"vllm.{module}"), name), _nothing)
    models = import_module("vllm.config.model")  # reading the toy's takes a tenth of an execution
    _replace(models, get_config=_read_once(models.get_config))
    glue = import_module("vllm.v1.worker.gpu.kv_connector")
    _replace(glue, threading=variant(threading, get_ident=lambda: id(getcurrent())))
    logging.disable()
    return str(vllm.__version__)


def _replace_nixl() -> None:
    def agent(name: str, config: Any) -> nixl.Agent:
        return (RealAgent if process.here().part(Network).is_real else nixl.Agent)(name, config)

    for name in ("nixl", "nixl._api", "nixl._bindings"):
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(
            __spec__=ModuleSpec(name, None),
            nixl_agent=agent,
            nixlRemoteDisconnectError=nixl.RemoteDisconnectError,
        )


def _relax_cpu_platform() -> None:
    """It would turn asynchronous scheduling off, pin the process, and want blocks of 32."""
    _replace(
        import_module("vllm.platforms.cpu").CpuPlatform,
        check_and_update_config=classmethod(_nothing),
        update_block_size_for_backend=classmethod(_nothing),
        import_kernels=classmethod(_nothing),
        discover_numa_topology=classmethod(lambda cls: []),
    )
    any_size = [import_module("vllm.v1.attention.backend").MultipleOf(1)]
    _replace(
        import_module("vllm.v1.attention.backends.cpu_attn").CPUAttentionBackend,
        get_supported_kernel_block_sizes=staticmethod(lambda *arguments, **options: any_size),
    )


def _read_once(get_config: Callable[..., Any]) -> Callable[..., Any]:
    configs: dict[str, Any] = {}

    def remembering(*arguments: Any, **options: Any) -> Any:
        if (key := repr((arguments, options))) not in configs:
            configs[key] = get_config(*arguments, **options)
        return copy(configs[key])

    return remembering


def _replace(owner: object, **replacements: object) -> None:
    for name, replacement in replacements.items():
        getattr(owner, name)  # so that a hook on something that has gone fails
        setattr(owner, name, replacement)


def _nothing(*arguments: Any, **options: Any) -> None:
    pass
