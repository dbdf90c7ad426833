"""Packages that SGLang imports, and of which a Llama in bf16 uses little or nothing."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Hollow(type):
    """A class, since SGLang writes some of these names in annotations."""

    def __getattr__(cls, name):
        return missing(cls.__name__)(name)

    def __call__(cls, *args, **kwargs):
        raise RuntimeError(f"SGLang called {cls.__name__}, which has no stand-in")


def missing(owner):
    """A __getattr__ whose every name imports, and fails when it is called."""

    def attribute(name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _Hollow(f"{owner}.{name}", (), {})

    return attribute


class _Submodules:
    def __init__(self, package):
        self._prefix = f"{package}."

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(self._prefix) else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = missing(module.__name__)


def hollow_out(package):
    """Every submodule that has no file imports too."""
    sys.meta_path.append(_Submodules(package))
    return missing(package)
