"""Hugging Face names. The library's download is replaced, so nothing is fetched."""

import json
import sys
from types import SimpleNamespace

import pytest

import pdsim
from pdsim.core.errors import InputError
from pdsim.scenario.bundled_models import BUNDLED_MODELS


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub" / "models--org--name"


def store(folder, model):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(BUNDLED_MODELS[model]))
    return str(folder / "config.json")


def test_the_caches_main_revision_is_read_without_the_library(cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match="pip install huggingface_hub"):
        pdsim.describe({"model": "org/name"})
    store(cache / "snapshots" / "aaa", "qwen3-8b")
    store(cache / "snapshots" / "bbb", "llama-3.1-8b")
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("aaa")
    description = pdsim.describe({"model": "org/name"})
    assert (description.model, description.context_length) == ("org/name", 40960)


def test_a_folder_of_that_name_comes_first(cache, tmp_path):
    store(cache / "snapshots" / "aaa", "qwen3-8b")
    store(tmp_path / "org" / "name", "llama-3.1-8b")
    assert pdsim.describe({"model": "org/name"}).context_length == 131072


def test_it_is_fetched_once_with_its_side_files(cache, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    asked = []

    def download(name, file, cache_dir):
        asked.append(file)
        if file == "quant_config.json":  # as through a mirror
            cause = OSError()
            cause.response = SimpleNamespace(status_code=404)
            raise hub.errors.LocalEntryNotFoundError(file) from cause
        if file != "config.json":
            raise hub.errors.EntryNotFoundError(file)
        return store(cache / "snapshots" / "aaa", "qwen3-8b")

    monkeypatch.setattr(hub, "hf_hub_download", download)
    for _ in range(2):
        assert pdsim.describe({"model": "org/name"}).context_length == 40960
    assert asked.count("config.json") == asked.count("hf_quant_config.json") == 1


def test_a_failed_fetch_gives_its_cause(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")

    def download(name, file, cache_dir):
        raise hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(InputError, match="could not be fetched: offline"):
        pdsim.describe({"model": "org/name"})
