"""Finds the JSON files of a model that is named as on Hugging Face."""

import os
import re
from pathlib import Path

from pdsim.core.problems import BadKey, shorten
from pdsim.core.text import read_text

CONFIG_FILES = ("config.json", "params.json")  # the second is Mistral's own format
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_NAME = re.compile(r"\w[\w-]{0,95}/\w[\w.-]{0,95}(?<!\.json)", re.ASCII)


def is_hub_name(name: str, folder: Path = Path()) -> bool:
    """`org/model`, unless that is a path from `folder`."""
    return bool(_NAME.fullmatch(name)) and not os.path.exists(folder / name)


def hub_folder(name: str) -> Path:
    return cached_folder(name) or _fetch(name)


def cached_folder(name: str) -> Path | None:
    """Works without huggingface_hub, since the cache may be an engine's, in another environment."""
    repository = _cache() / f"models--{name.replace('/', '--')}"
    snapshots = sorted(repository.glob("snapshots/*"), key=os.path.getmtime, reverse=True)
    if os.path.isfile(main := repository / "refs" / "main"):
        revision = read_text(main).strip()
        snapshots.sort(key=lambda snapshot: snapshot.name != revision)
    return next((s for s in snapshots if any((s / f).is_file() for f in CONFIG_FILES)), None)


def _cache() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{caches}/huggingface"
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(os.path.expanduser(named or f"{home}/hub"))


def _fetch(name: str) -> Path:
    absent = f"{name!r} is no file or folder, and is not in the Hugging Face cache at {_cache()}"
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    except ImportError:
        problem = f"{absent}; `pip install huggingface_hub` to fetch it, or give its config.json"
        raise BadKey(("model",), problem) from None
    try:
        # The config comes last, so that a fetch that is cut short leaves no model half described.
        for file in (*QUANTIZATION_FILES, *CONFIG_FILES):
            try:
                path = hf_hub_download(name, file, cache_dir=_cache())
            except LocalEntryNotFoundError as error:
                # A mirror's plain 404 comes out as this too, and not only a failure to connect.
                response = getattr(error.__cause__, "response", None)
                if getattr(response, "status_code", None) != 404:
                    raise
                continue
            except EntryNotFoundError:
                continue
            if file in CONFIG_FILES:
                return Path(path).parent
        cause = "no such model has a config.json"
    except Exception as error:  # the library passes on its HTTP client's own errors
        cause = shorten(" ".join(str(error).split()), 300)
    raise BadKey(("model",), f"{absent}, and could not be fetched: {cause}")
