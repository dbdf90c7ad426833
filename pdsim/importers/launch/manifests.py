"""Finds launches in YAML: Kubernetes objects, compose files, and whatever else holds a command.

No kind of object is listed here. A container is any mapping with a `command` or `args`, and it
takes its number of replicas, its variables and its names from the mappings around it.
"""

import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pdsim.core.errors import InputError
from pdsim.core.problems import KeyPath, shown
from pdsim.importers.launch.containers import (
    compose_variables,
    environment_of,
    gpus_of,
    interpolated,
    words_of,
)
from pdsim.importers.launch.launch import Found, Launch
from pdsim.importers.launch.programs import NAMES_A_LAUNCH, FindFile, text_of
from pdsim.importers.launch.replicas import NODE_RANKS
from pdsim.importers.launch.shell.arithmetic import whole_number
from pdsim.importers.launch.shell.script import Script
from pdsim.importers.launch.shell.variables import Variables
from pdsim.importers.launch.unknown import described, is_known
from pdsim.scenario.document import parse_all

_START = re.compile(r"""---|%YAML|\{\{|\{\s*("|$)|(- +)?["']?[\w./-]+["']?:(\s|$)""")
_COMMAND_KEYS = ("entrypoint", "command", "args")
_NAME_KEYS = ("subComponentType", "componentType", "type", "role", "name", "container_name")
_REPLICA_KEYS = ("replicas", "replicaCount", "scale", "minReplicas")
# Each replica of these is one server on several pods.
_GROUP_KEYS = ("leaderWorkerTemplate", "leaderWorkerSet", "leaderWorkerPattern", "multinode")
_GROUP_SIZES = ("LWS_GROUP_SIZE", "RBG_LWP_GROUP_SIZE")
_POD_INDEXES = ("LWS_WORKER_INDEX", "RBG_LWP_WORKER_INDEX")
_NO_SERVERS = re.compile(r"\w*Probe|healthcheck|lifecycle|annotations|status|description|x-.*")
# llm-d's charts and KServe turn the keys of `parallelism` into vLLM's flags.
_PARALLELISM = {
    "tensor": "--tensor-parallel-size",
    "pipeline": "--pipeline-parallel-size",
    "data": "--data-parallel-size",
    "dataLocal": "--data-parallel-size-local",
    "expert": "--enable-expert-parallel",
}
_CHART_SETTING = re.compile(r"\w*parallel\w*", re.IGNORECASE)


class _Around(NamedTuple):
    environment: dict[str, str]
    copies: int = 1
    names: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    pods: int | None = None  # of one server, inside a group
    gpus: int | None = None
    is_compose: bool = False
    flags: tuple[tuple[str, str], ...] = ()  # that a chart adds to a vLLM server's own


def is_manifest(text: str) -> bool:
    lines = (line.strip() for line in text.splitlines())
    return bool(_START.match(next((line for line in lines if line and line[0] != "#"), "")))


def read_manifest(text: str, name: str, given: dict[str, str], find_file: FindFile) -> Found:
    try:
        documents = parse_all(text, name)
    except InputError as error:
        if re.search(r"\{\{|\{%", text):
            raise InputError(
                f"{name}: this is a template; render it, as by `helm template`"
            ) from None
        raise error
    manifest = _Manifest(name, given, find_file)
    for data, _ in documents:
        manifest.keep_config_maps(data)
    for data, manifest.lines in documents:
        is_compose = isinstance(data, dict) and "services" in data and "kind" not in data
        if is_compose:
            data = interpolated(data, compose_variables(given, find_file), manifest.found.unset)
        manifest.found.launches += manifest.walk(data, (), _Around(given, is_compose=is_compose))
    manifest.read_unused_scripts()
    return manifest.found


class _Manifest:
    def __init__(self, name: str, given: dict[str, str], find_file: FindFile) -> None:
        self.found = Found()
        self.lines: dict[KeyPath, int] = {}
        self._name, self._given, self._find_file = name, given, find_file
        self._config_maps: dict[str, dict[str, str]] = {}
        self._opened: set[str] = set()

    def keep_config_maps(self, data: Any) -> None:
        match data:
            case {"kind": "ConfigMap", "metadata": {"name": str(name)}, "data": dict(entries)}:
                self._config_maps[name] = {key: text_of(value) for key, value in entries.items()}
            case {"items": list(items)}:
                for item in items:
                    self.keep_config_maps(item)

    def read_unused_scripts(self) -> None:
        for entries in self._config_maps.values():
            for key, text in entries.items():
                if key not in self._opened and NAMES_A_LAUNCH.search(text):
                    doubt = "no container here was seen to run it, and it was counted once"
                    around = _Around(self._given, names=(key,), doubts=(doubt,))
                    words = ["eval", text]
                    self.found.launches += self._run(words, f"{self._name}: {key}", around)

    def walk(self, data: Any, key: KeyPath, around: _Around) -> list[Launch]:
        match data:
            case str() if NAMES_A_LAUNCH.search(data) and len(data.split()) > 2:
                return self._run(["eval", data], self._place(key), around)
            case list():
                items = enumerate(data)
                return [each for at, item in items for each in self.walk(item, (*key, at), around)]
            case dict() if data.get("kind") != "ConfigMap":
                return self._mapping(data, key, self._inside(data, key, around))
        return []

    def _mapping(self, data: dict[str, Any], key: KeyPath, around: _Around) -> list[Launch]:
        found: dict[str, list[Launch]] = {}
        if around.is_compose and "extends" in data:
            fix = "`docker compose config` prints the file with it filled in"
            self.found.warnings.append(f"{self._place(key)}: `extends` was not followed; {fix}")
        if own := next((name for name in _COMMAND_KEYS if data.get(name)), None):
            words = words_of(data, around.environment, around.is_compose)
            found[own] = self._run(words, self._place((*key, own)), around)
        for name, value in data.items():
            if name not in _COMMAND_KEYS and not _NO_SERVERS.fullmatch(name):
                found[name] = self.walk(value, (*key, name), around)
        found = {name: launches for name, launches in found.items() if launches}
        if around.pods and "template" in str(found.keys()).lower() and len(found) > 1:
            # The leader and the workers are one server, so one of their templates is enough.
            return found[min(found, key=_distance_from_leader)]
        return [launch for launches in found.values() for launch in launches]

    def _inside(self, data: dict[str, Any], key: KeyPath, around: _Around) -> _Around:
        environment = environment_of(data, around.environment, self._config_maps, self._find_file)
        names = (*_names_of(data), *map(str, key[-1:]), *around.names)
        copies, doubts, pods = around.copies, around.doubts, around.pods
        deploy = data.get("deploy")
        counts = data | deploy if isinstance(deploy, dict) else data
        if name := next((name for name in _REPLICA_KEYS if name in counts), None):
            count = text_of(counts[name])
            if count.isdecimal() and len(count) < 9:
                copies *= int(count)
            else:
                doubts += (f"its {name} is {shown(described(count))}, and it was counted once",)
        if data.get("kind") == "DaemonSet" or data.get("profiles"):
            doubts += ("the file does not say how many of it run, and it was counted once",)
        flags, sizes = around.flags, data.get("parallelism")
        if isinstance(sizes, dict) and sizes.keys() <= _PARALLELISM.keys():
            flags = tuple((_PARALLELISM[name], text_of(size)) for name, size in sizes.items())
        elif key and (setting := next(filter(_CHART_SETTING.fullmatch, data), None)):
            doubts += (f"the key {setting} beside its command was not read",)
        for group in (data[name] for name in _GROUP_KEYS if isinstance(data.get(name), dict)):
            size = text_of(group.get("size", group.get("nodeCount", 1)))
            pods = whole_number(size) or 1
            environment = dict.fromkeys(_POD_INDEXES, "0") | environment
            environment = dict.fromkeys(_GROUP_SIZES, size) | environment
        gpus = gpus_of(data) or around.gpus
        return _Around(environment, copies, names, doubts, pods, gpus, around.is_compose, flags)

    def _run(self, words: list[str], where: str, around: _Around) -> list[Launch]:
        script = Script(Variables(around.environment, assumes_unset=True), self._text_of)
        script.until("exit", lambda: script.execute(words, where))
        launches = script.found.launches
        if launches and not around.copies:
            self.found.warnings.append(f"{where}: it has no replicas, and was left out")
            return []
        for launch in launches:
            launch.copies *= around.copies
            launch.names += around.names
            launch.doubts += around.doubts
            if launch.engine == "vllm":
                launch.settings = dict(around.flags) | launch.settings
            elif around.flags and not launch.is_router:
                launch.doubts.append("the key parallelism beside its command was not read")
            if around.gpus and len(launches) == 1:
                launch.gpus = around.gpus
            if around.pods:
                launch.pods = around.pods
                for rank in NODE_RANKS:
                    if not is_known(launch.settings.get(rank, "")):
                        launch.settings[rank] = "0"
        self.found.warnings += script.found.warnings + script.missed()
        self.found.unset += script.variables.defaulted if launches else ()
        return launches

    def _text_of(self, path: str) -> str | None:
        name = posixpath.basename(path)
        self._opened.add(name)
        texts = (entries[name] for entries in self._config_maps.values() if name in entries)
        return next(texts, None) or self._find_file(path)

    def _place(self, key: KeyPath) -> str:
        return f"{self._name}:{self.lines[key]}" if key in self.lines else self._name


def _names_of(data: dict[str, Any]) -> Iterator[str]:
    yield from (data[key] for key in _NAME_KEYS if isinstance(data.get(key), str))
    if isinstance(metadata := data.get("metadata"), dict):
        if isinstance(labels := metadata.get("labels"), dict):
            yield " ".join(map(text_of, labels.values()))
        yield text_of(metadata.get("name", ""))


def _distance_from_leader(key: str) -> int:
    key = key.lower()
    return 0 if "leader" in key else 2 if "worker" in key else 1
