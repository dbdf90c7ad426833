"""A simulation-first testbed for prefill/decode disaggregated LLM serving."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pdsim.core import aliases as _aliases

_aliases.install()

if TYPE_CHECKING:
    from pdsim.api import *  # noqa: F403
else:

    def __getattr__(name):
        """The API is imported on first use, so that importing one module stays cheap."""
        is_module = name.isidentifier() and find_spec(f"pdsim.{name}")
        if not is_module and (name == "__all__" or not name.startswith("_")):
            api = import_module("pdsim.api")
            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module 'pdsim' has no attribute {name!r}")

    def __dir__():
        return import_module("pdsim.api").__all__
