"""A container's command, variables and GPUs, as Kubernetes and compose work them out."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from pdsim.importers.launch.programs import text_of
from pdsim.importers.launch.unknown import unknown

_KUBERNETES_VARIABLE = re.compile(r"\$\$(?=\()|\$\(([A-Za-z_]\w*)\)")
_COMPOSE_VARIABLE = re.compile(r"\$\$|\$([A-Za-z_]\w*)|\$\{(\w+)(?:(:?[-+?])([^{}]*))?\}")
_PLACEHOLDER = re.compile(r"<[A-Za-z][\w ./-]*>|\{\{[^{}\"]*\}\}")


def words_of(
    container: dict[str, Any], environment: dict[str, str], is_compose: bool, unset: list[str]
) -> list[str]:
    words: list[str] = []
    for key in ("entrypoint", "command", "args"):
        value = container.get(key) or []
        items = [text_of(item) for item in (value if isinstance(value, list) else [value])]
        texts = [_interpolated(item, environment, is_compose, unset) for item in items]
        words += _split(texts[0]) if isinstance(value, str) else texts
    if not words or container.get("entrypoint" if is_compose else "command"):
        return words
    # The image's own entry point comes first.
    image = text_of(container.get("image", ""))
    if "vllm-openai" in image:
        return [image, *words]
    return [unknown("the image's entry point"), *words] if words[0].startswith("--") else words


def environment_of(
    data: dict[str, Any],
    around: dict[str, str],
    config_maps: dict[str, dict[str, str]],
    is_compose: bool,
    unset: list[str],
) -> dict[str, str]:
    values: dict[str, str] = {}
    for source in _listed(data.get("envFrom")):
        match source:
            case {"configMapRef": {"name": str(name)}}:
                values |= config_maps.get(name, {})
    for entry in _entries(data):
        match entry:
            case {"name": str(name), "value": value}:
                values[name] = _interpolated(text_of(value), around | values, is_compose, unset)
            case {"name": str(name), "valueFrom": source}:
                if name not in around:
                    values[name] = _looked_up(name, source, config_maps)
    return values


def gpus_of(data: dict[str, Any]) -> int | None:
    match data:
        case {"resources": {"limits": dict(limits)}}:
            counts = (text_of(count) for name, count in limits.items() if name.endswith("gpu"))
            return next((int(count) for count in counts if re.fullmatch(r"\d{1,4}", count)), None)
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
    return value if isinstance(value, list) else []


def _looked_up(name: str, source: Any, config_maps: dict[str, dict[str, str]]) -> str:
    match source:
        case {"configMapKeyRef": {"name": str(of), "key": str(key)}} if key in config_maps.get(
            of, {}
        ):
            return config_maps[of][key]
    return unknown(f"${name} (set by the cluster)")


def _interpolated(text: str, values: dict[str, str], is_compose: bool, unset: list[str]) -> str:
    def for_kubernetes(match: re.Match[str]) -> str:
        if not match[1]:
            return "$"
        # One that is not set is left for a shell, to which `$(hostname)` is a command.
        return values.get(match[1], unknown(f"${match[1]}") if match[1].isupper() else match[0])

    def for_compose(match: re.Match[str]) -> str:
        name, operator = match[1] or match[2], (match[3] or "")[-1:]
        if not name:
            return "$"
        if name in values:
            return match[4] if operator == "+" else values[name]
        if operator in ("-", "+"):
            unset.append(name)
            return match[4] if operator == "-" else ""
        return unknown(f"${name}")

    if is_compose:
        return _COMPOSE_VARIABLE.sub(for_compose, text)
    text = _KUBERNETES_VARIABLE.sub(for_kubernetes, text)
    return (
        unknown(text)
        if _PLACEHOLDER.fullmatch(text) or re.fullmatch(r"\$\{?\w+\}?", text)
        else text
    )


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\\n", " "))
    except ValueError:
        return ["eval", command]
