"""A container's command, variables and GPUs, as Kubernetes and compose work them out."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from pdsim.importers.launch.programs import FindFile, text_of
from pdsim.importers.launch.shell.script import Script
from pdsim.importers.launch.shell.variables import Variables
from pdsim.importers.launch.unknown import unknown

_KUBERNETES_VARIABLE = re.compile(r"\$\$(?=\()|\$\(([A-Za-z_]\w*)\)")
_COMPOSE_VARIABLE = re.compile(r"\$\$|\$([A-Za-z_]\w*)|\$\{(\w+)(?::?([-+?])([^{}]*))?\}")
# A value that a person, a chart or envsubst is to fill in.
_BLANK = re.compile(r"<[A-Za-z][\w ./-]*>|\{\{[^{}\"]*\}\}|\$\{?\w+\}?")
_PROGRAM = re.compile(r"(^|/)(eval|python[\d.]*|\w*sh|sglang|vllm|env|exec|uv)$|\.(sh|py)$")


def compose_variables(given: dict[str, str], find_file: FindFile) -> dict[str, str]:
    return env_file(".env", find_file) | given


def env_file(path: str, find_file: FindFile) -> dict[str, str]:
    script = Script(Variables({}, assumes_unset=True), find_file)
    script.read_file(find_file(path) or "", path)
    return {name: text for name, text in script.variables.values.items() if isinstance(text, str)}


def interpolated(data: Any, values: dict[str, str], unset: list[str]) -> Any:
    """A compose file, whose variables are the host's and never a service's own."""

    def value_of(match: re.Match[str]) -> str:
        name, operator, operand = match[1] or match[2], match[3], match[4]
        if not name:
            return "$"
        if values.get(name):
            return operand if operator == "+" else values[name]
        if operator in ("-", "+"):
            unset.append(name)
            return operand if operator == "-" else ""
        return values.get(name, unknown(f"${name}"))

    match data:
        case dict():
            return {key: interpolated(item, values, unset) for key, item in data.items()}
        case list():
            return [interpolated(item, values, unset) for item in data]
        case str():
            for _ in range(3):  # a default may hold another variable, so the innermost go first
                data = _COMPOSE_VARIABLE.sub(lambda m: value_of(m) if m[2] else m[0], data)
            return _COMPOSE_VARIABLE.sub(value_of, data)
    return data


def words_of(container: dict[str, Any], environment: dict[str, str], is_compose: bool) -> list[str]:
    words: list[str] = []
    for key in ("entrypoint", "command", "args"):
        value = container.get(key) or []
        texts = [text_of(item) for item in (value if isinstance(value, list) else [value])]
        texts = texts if is_compose else [_expanded(text, environment) for text in texts]
        words += _split(texts[0], is_compose) if isinstance(value, str) else texts
    if not words or container.get("entrypoint" if is_compose else "command"):
        return words
    # The image's own entry point comes first.
    image = text_of(container.get("image", ""))
    if "vllm-openai" in image:
        return [image, *words]
    is_program = _PROGRAM.search(words[0]) or len(words[0].split()) > 1
    return words if is_program else [unknown("the image's entry point"), *words]


def environment_of(
    data: dict[str, Any],
    around: dict[str, str],
    config_maps: dict[str, dict[str, str]],
    find_file: FindFile,
) -> dict[str, str]:
    values = dict(around)
    for source in _listed(data.get("envFrom")) + _listed(data.get("env_file")):
        match source:
            case {"configMapRef": {"name": str(name)}}:
                values |= config_maps.get(name, {})
            case str(path) | {"path": str(path)}:
                values |= env_file(path, find_file)
    for entry in _entries(data):
        match entry:
            case {"name": str(name), "value": value}:
                values[name] = _expanded(text_of(value), values)
            case {"name": str(name), "valueFrom": source} if name not in around:
                values[name] = _looked_up(name, source, config_maps)
    return values


def gpus_of(data: dict[str, Any]) -> int | None:
    match data:
        case {"resources": {"limits": dict(limits)}}:
            counts = (text_of(count) for name, count in limits.items() if name.endswith("gpu"))
            return next((int(text) for text in counts if re.fullmatch(r"\d{1,4}", text)), None)
        case {"deploy": {"resources": {"reservations": {"devices": [dict(device)]}}}}:
            count = device.get("count")
            return (
                count if type(count) is int else len(_listed(device.get("device_ids", []))) or None
            )
    return None


def _entries(data: dict[str, Any]) -> Iterator[Any]:
    """In Kubernetes' form, whichever they were written in."""
    for key in ("envs", "env", "environment"):
        block = data.get(key)
        if isinstance(block, dict):
            block = [{"name": k, "value": v} for k, v in block.items() if v is not None]
        for entry in _listed(block):
            name, equals, value = entry.partition("=") if isinstance(entry, str) else ("", "", "")
            yield {"name": name, "value": value} if equals else entry


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _looked_up(name: str, source: Any, config_maps: dict[str, dict[str, str]]) -> str:
    match source:
        case {"configMapKeyRef": {"name": str(of), "key": str(key)}} if key in config_maps.get(
            of, {}
        ):
            return config_maps[of][key]
    return unknown(f"${name} (set by the cluster)")


def _expanded(text: str, values: dict[str, str]) -> str:
    def value_of(match: re.Match[str]) -> str:
        if not match[1]:
            return "$"
        # One that is not set is left for a shell, to which `$(hostname)` is a command.
        return values.get(match[1], unknown(f"${match[1]}") if match[1].isupper() else match[0])

    if _BLANK.fullmatch(text):
        name = text.strip("${}")
        return values.get(name, unknown(f"${name}" if text[0] == "$" else text))
    return _KUBERNETES_VARIABLE.sub(value_of, text)


def _split(command: str, is_compose: bool) -> list[str]:
    """Compose splits a command itself, and other tools hand it to a shell."""
    try:
        return shlex.split(command.replace("\\\n", " ")) if is_compose else ["eval", command]
    except ValueError:
        return ["eval", command]
