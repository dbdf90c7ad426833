"""Reads and writes scenario files."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec
import yaml

from pdsim.core.errors import InputError
from pdsim.core.problems import BadKey, closest, shown, suggestion
from pdsim.scenario.bundled import bundled_scenarios
from pdsim.scenario.bundled_models import BUNDLED_MODELS
from pdsim.scenario.convert import convert
from pdsim.scenario.document import Document, plain_scalar, read_document
from pdsim.scenario.hardware import bundled_hardware
from pdsim.scenario.models.checkpoint import find_files
from pdsim.scenario.models.hub import is_hub_name
from pdsim.scenario.overrides import apply_override, flag_of
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario

if TYPE_CHECKING:
    from pdsim.scenario.protocol import ProtocolScenario

AnyScenario: TypeAlias = "Scenario | ProtocolScenario"
Source: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | AnyScenario"


def load_scenario(
    source: Source,
    overrides: Iterable[str] = (),
    *,
    trace: str | os.PathLike[str] | None = None,
    validate: bool = True,
) -> AnyScenario:
    """Reads a file, a bundled name, plain data or another scenario. Its paths become absolute.

    `trace` takes the place of the workload. With `validate`, a serving scenario is also resolved,
    so that the file and line can be named if it cannot be deployed.
    """
    with open_scenario(source, overrides, trace=trace) as scenario:
        if validate and isinstance(scenario, Scenario):
            resolve(scenario)
        return scenario


@contextmanager
def open_scenario(
    source: Source, overrides: Iterable[str] = (), *, trace: str | os.PathLike[str] | None = None
) -> Iterator[AnyScenario]:
    """Like `load_scenario`, and a BadKey raised in the body gets its file and line too."""
    original, overrides = _document_of(source), list(overrides)
    if trace is not None:
        _use_trace(original, os.fspath(trace))
    document = _overridden(original, overrides)
    with document.locating():
        try:
            yield scenario_from_dict(document.data)
        except BadKey as error:
            if not document.flag_for(error.key) and (cause := _cause(error, original, overrides)):
                document.overridden[error.key] = flag_of(cause)
            raise


def _overridden(original: Document, overrides: list[str]) -> Document:
    data = deepcopy(original.data) if overrides else original.data
    document = Document(original.name, data, original.lines)
    document.overridden |= original.overridden
    for override in overrides:
        apply_override(document, override)
    _map_paths(document.data, _absolute)
    return document


def _cause(error: BadKey, original: Document, overrides: list[str]) -> str | None:
    """The override that brought the error. A rule over several keys names only one of them."""

    def arises(count: int) -> bool:
        try:
            scenario = scenario_from_dict(_overridden(original, overrides[:count]).data)
            if isinstance(scenario, Scenario):
                resolve(scenario)
        except InputError as other:
            return isinstance(other, BadKey) and other.key == error.key
        return False

    if overrides and arises(len(overrides)):
        return next((overrides[n] for n in reversed(range(len(overrides))) if not arises(n)), None)
    return None


def scenario_from_dict(data: Mapping[str, Any]) -> AnyScenario:
    kind = data.get("kind", "serving")
    if kind == "serving":
        return convert(data, Scenario)
    from pdsim.scenario.protocol import PROTOCOL_KINDS

    if not isinstance(kind, str) or kind not in PROTOCOL_KINDS:
        fix = suggestion(str(kind), ["serving", *PROTOCOL_KINDS])
        raise BadKey(("kind",), f"{shown(kind)} is not known; {fix}")
    try:
        return convert(data, PROTOCOL_KINDS[kind])
    except BadKey:
        raise
    except InputError as error:
        raise BadKey((), str(error)) from None


def dump_scenario(
    scenario: AnyScenario, relative_to: Path | None = None, always: Iterable[str] = ()
) -> str:
    """Short YAML without defaults. Paths are absolute unless given the folder it will lie in."""
    data = {"version": 1} | {key: getattr(scenario, key) for key in always} | _plain(scenario)
    if "schedule" in data:  # long, so it goes below the keys that people read
        data["schedule"] = data.pop("schedule")
    if relative_to is not None:
        _map_paths(data, lambda path: _relative(path, relative_to))
    return "".join(
        yaml.dump(
            {key: value},
            Dumper=_Dumper,
            sort_keys=False,
            allow_unicode=True,
            width=100,
            default_flow_style=None if isinstance(value, dict | list) else False,
        )
        for key, value in data.items()
    )


def files_of(scenario: AnyScenario) -> list[str]:
    """The user's files that a run of it reads: patches, trace, profile and the model's files."""
    data = _plain(scenario)
    model = data.get("model")
    model = model.get("base") if isinstance(model, dict) else model
    paths: list[str] = []

    def note(path: str) -> str:
        if path == model and os.path.exists(path):
            files = find_files(path)
            paths.extend(str(file) for file in (files.config, files.quantization) if file)
        elif not os.path.isdir(path):
            paths.append(path)
        return path

    _map_paths(data, note)
    return paths


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quotes what would be read back as a number, such as `1e4`, or as another text."""
        is_safe = isinstance(plain_scalar(data), str) and data.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_safe else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def _plain(value: Any) -> Any:
    """Plain data without defaults. msgspec's own omission goes by identity, and misses many."""
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        data = {config.tag_field: config.tag} if config.tag_field else {}
        for field in msgspec.structs.fields(value):
            factory = field.default_factory
            if getattr(value, field.name) != (factory() if callable(factory) else field.default):
                data[field.encode_name] = _plain(getattr(value, field.name))
        return data
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _document_of(source: Source) -> Document:
    if not isinstance(source, str | os.PathLike):
        return Document("scenario", _plain(source), {})
    path = _find(os.fspath(source))
    document = read_document(path)
    _map_paths(document.data, lambda name: _absolute(name, path.parent), path.parent)
    return document


def _find(name: str) -> Path:
    if os.path.exists(name) and not os.path.isdir(name):
        return Path(name)
    if name in bundled_scenarios():
        return bundled_scenarios()[name]
    if os.path.isdir(name):
        raise InputError(f"{name} is a folder; name a scenario file in it")
    if Path(name).suffix in (".yaml", ".yml", ".json") or os.sep in name:
        return Path(name)
    match = closest(name, [*bundled_scenarios(), *map(str, Path().glob("*.yaml"))])
    raise InputError(
        f"{shown(name)} is neither a file nor a bundled scenario; "
        + (f"did you mean {match}?" if match else "`pdsim list` shows the bundled ones")
    )


def _use_trace(document: Document, trace: str) -> None:
    """A scenario that already replays a trace keeps its window and its speed."""
    workload = document.data.get("workload")
    kept = workload if isinstance(workload, dict) and workload.get("trace") else {}
    document.data["workload"] = kept | {"trace": trace}
    document.overridden[("workload", "trace") if kept else ("workload",)] = "--trace"


def _absolute(name: str, folder: Path = Path()) -> str:
    return name if "\0" in name else str(folder.absolute() / os.path.expanduser(name))


def _relative(name: str, folder: Path) -> str:
    relative = os.path.relpath(os.path.realpath(name), os.path.realpath(folder))
    return relative if os.sep in relative else f".{os.sep}{relative}"  # never a bundled name


def _map_paths(data: dict[str, Any], change: Callable[[str], str], folder: Path = Path()) -> None:
    """Changes every value that is a path. Whatever has the wrong type is left for the schema."""

    def file(block: Any, key: str, bundled: Iterable[str] = ()) -> None:
        name = block.get(key) if isinstance(block, dict) else None
        if isinstance(name, str) and name and name not in bundled:
            block[key] = change(name)

    def model(block: Any, key: str) -> None:
        name = block.get(key) if isinstance(block, dict) else None
        if isinstance(name, str) and not is_hub_name(name, folder):
            file(block, key, BUNDLED_MODELS)

    def code(reference: Any) -> Any:
        if not isinstance(reference, str):
            return reference
        path, separator, name = reference.rpartition(".py:")
        return f"{change(path + '.py')}:{name}" if separator else reference

    model(data, "model")
    model(data.get("model"), "base")
    file(data, "kernels")
    file(data, "hardware", bundled_hardware())
    file(data.get("workload"), "trace")
    for key in ("scheduler", "protocol"):
        if key in data:
            data[key] = code(data[key])
    if isinstance(data.get("patches"), list):
        data["patches"] = [code(patch) for patch in data["patches"]]
