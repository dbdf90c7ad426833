"""A checkpoint's JSON files: where they are, and which of their keys are the language model's."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct

from pdsim.core.errors import InputError
from pdsim.core.problems import BadKey, KeyPath, suggestion
from pdsim.core.text import open_text, read_text
from pdsim.scenario.bundled_models import BUNDLED_MODELS
from pdsim.scenario.document import read_document
from pdsim.scenario.models.hub import CONFIG_FILES, QUANTIZATION_FILES, hub_folder, is_hub_name

_LANGUAGE_MODEL = ("thinker_config", "text_config", "llm_config", "language_config")
_INDEX = "model.safetensors.index.json"
_TOWERS = ("vision_config", "audio_config", "vision_encoder", "visual")
_QUANTIZATION = ("quantization_config", "compression_config", "quantization")


class Files(Struct, frozen=True):
    """Equal for as long as the files are, so a model that was read from them can be kept."""

    name: str
    config: Path
    quantization: Path | None
    texts: tuple[str, ...]
    index_stamp: tuple[int, int] | None  # of the weights' index, which is too long to read often


def find_files(name: str) -> Files:
    place = hub_folder(name) if is_hub_name(name) else Path(name).absolute()
    config = _first(place, CONFIG_FILES) if os.path.isdir(place) else place
    if config is None:
        raise BadKey(("model",), f"the folder {name} has no config.json")
    if not os.path.isfile(config):
        raise BadKey(
            ("model",),
            f"{name!r} is no bundled model, config.json or model folder; "
            + suggestion(config.name, BUNDLED_MODELS),
        )
    # Configs that are collected in one folder go by a prefix: NAME_config.json.
    prefix = config.name.removesuffix("config.json") if config.name not in CONFIG_FILES else ""
    side = _first(config.parent, tuple(prefix + file for file in QUANTIZATION_FILES))
    label = name if is_hub_name(name) else prefix.removesuffix(".json").rstrip("_-.")
    texts = tuple(read_text(file) for file in (config, side) if file)
    index = (path := _first(config.parent, (_INDEX,))) and path.stat()
    stamp = (index.st_mtime_ns, index.st_size) if index else None
    return Files(label or config.parent.name, config, side, texts, stamp)


def _first(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if os.path.isfile(folder / name)), None)


class Checkpoint:
    def __init__(self, files: Files) -> None:
        self._document = read_document(files.config)
        self.keys: dict[str, Any] = self._document.data
        self.outer_keys: set[str] = set()  # of the towers and their glue
        self.has_towers = any(self.keys.get(name) for name in _TOWERS)
        self._paths: dict[str, KeyPath] = {}
        within: KeyPath = ()
        for name in _LANGUAGE_MODEL:
            if isinstance(inner := self.keys.get(name), dict):
                within = (*within, name)
                inner = {key: value for key, value in inner.items() if value is not None}
                if self.keys.get("tie_word_embeddings") is not None:  # the head is outside
                    inner.pop("tie_word_embeddings", None)
                self.outer_keys = (self.outer_keys | set(self.keys)) - set(inner)
                self._paths |= dict.fromkeys(inner, within)
                self.keys, self.has_towers = self.keys | inner, True
        side = read_document(files.quantization) if files.quantization else None
        own = next(filter(None, map(self.keys.get, _QUANTIZATION)), None)
        self._side = None if own else side
        if self._side:
            self.keys = self.keys | {"quantization_config": self._side.data}
        self.has_two_schemes = bool(side and own and _algorithm(side.data) != _algorithm(own))
        self._index = files.config.with_name(_INDEX)

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Adds the file and line to the errors raised inside."""
        try:
            yield
        except BadKey as error:
            top = str(error.key[0]) if error.key else ""
            if top == "model":
                raise
            document, key = self._document, (*self._paths.get(top, ()), *error.key)
            if self._side and top == "quantization_config":
                document, key = self._side, error.key[1:]
            with document.locating():
                raise BadKey(key, error.problem) from None

    def stored_bytes(self) -> int | None:
        """The size of the weights on disk, if their index is there to say."""
        try:
            with open_text(self._index) as file:
                return int(json.load(file)["metadata"]["total_size"])
        except (InputError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
            return None


def _algorithm(written: Any) -> Any:
    """ModelOpt's name for it."""
    if not isinstance(written, dict):
        return None
    return written.get("quant_algo") or _algorithm(written.get("quantization"))
