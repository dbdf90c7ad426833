"""Recognises a server or a router in the words of a command, and reads its flags."""

import json
import re
from collections.abc import Callable
from itertools import product
from typing import Any

from pdsim.core.errors import InputError
from pdsim.importers.launch import sglang_flags, vllm_flags
from pdsim.importers.launch.launch import Launch, Program
from pdsim.importers.launch.unknown import described, is_known, is_wholly_unknown, unknowns_in
from pdsim.scenario.document import parse

_SERVERS: dict[Program, str] = {
    "sglang": r"sglang[./]launch_server(\.py)?|sglang(\.cli\.main)? serve|dynamo\.sglang(\.\w+)?",
    "vllm": r"vllm(\.entrypoints\.cli\.main)? serve|dynamo\.vllm(\.main)?"
    r"|vllm[./]entrypoints[./](openai[./])?api_server(\.py)?",
}
_ROUTERS = (
    r"sglang_router\.launch_router|sglang-router( launch)?|sgl-model-gateway( launch)?|smg launch"
    r"|vllm-router|dynamo\.frontend|[\w.]*(mini_lb|launch_lb)|\w*proxy\w*\.py"
)
_PATTERNS: dict[Program, str] = {**_SERVERS, "router": _ROUTERS}
_PROGRAMS = {name: re.compile(rf"(\S*/)?({pattern})") for name, pattern in _PATTERNS.items()}
NAMES_A_SERVER = re.compile("|".join(_SERVERS.values()).replace(" ", r"\s+"))
NAMES_A_LAUNCH = re.compile(
    rf"{NAMES_A_SERVER.pattern}|\b(?:{_ROUTERS})|--disaggregation[-_]mode|--kv[-_]transfer[-_]config"
)
# Images whose entry point is `vllm serve`.
_VLLM_IMAGE = re.compile(r"(\S*/)?(vllm|lmcache)/vllm-openai[\w-]*([:@]\S*)?")
_SERVER_FLAGS: dict[str, Program] = {
    "--kv-transfer-config": "vllm",
    "--disaggregation-mode": "sglang",
}
_FLAG = re.compile(r"--[A-Za-z]|-[A-Za-z]{1,4}([=.]|$)|-O\d$")
_SWITCH = re.compile(r"--((enable|disable|no|trust|skip|is|use|enforce|allow)-|headless$)")
_HOLDS_FLAGS = re.compile(r"\$(@|\*|\w*(ARGS|FLAGS|OPTS|OPTIONS|EXTRA|PARAMS))", re.IGNORECASE)
_ENVIRONMENT = {"sglang": ("SGLANG_", "SGL_"), "vllm": ("VLLM_",), "router": ("DYN_ROUTER_",)}

FindFile = Callable[[str], str | None]


def find_launch(
    words: list[str], environment: dict[str, str], find_file: FindFile
) -> Launch | None:
    """Whatever stands before the program, such as `docker run` or `srun`, is passed over."""
    program, start, doubts = _find_program(words)
    if program is None:
        return None
    for word in words[:start]:
        name, equals, value = word.removeprefix("--env=").partition("=")
        environment = environment | {name: value} if equals else environment
    own = {
        name: text for name, text in environment.items() if name.startswith(_ENVIRONMENT[program])
    }
    if program == "router":
        flags = _flags_of(words[start:], doubts, str, repeats=True)
        return Launch(program, {"program": words[start - 1]} | own | flags)
    engine = sglang_flags if program == "sglang" else vllm_flags
    flags = _flags_of(words[start:], doubts, engine.full_name)
    if not flags.keys().isdisjoint(("--help", "-h")):
        return None
    if config := flags.pop("--config", None):
        stored = _config_flags(config, flags.pop("--config-key", None), find_file, doubts)
        flags = {engine.full_name(name): value for name, value in stored.items()} | flags
    if model := flags.pop("", None):
        flags[engine.full_name("--model")] = model
    return Launch(program, flags | own, engine.role_of(flags), doubts=doubts)


def program_end(words: list[str]) -> int:
    """Where a launch's own flags begin; the length, if the words are no launch."""
    program, start, _ = _find_program(words)
    return start if program else len(words)


def unread_server(words: list[str]) -> str | None:
    """Why a command that looks like a server's is not read."""
    flags = [index for index, word in enumerate(words) if _FLAG.match(word)]
    if flags[:1] == [0] and words[0].startswith("--"):
        names = ", ".join(described(words[index].partition("=")[0]) for index in flags[:6])
        return f"{names} follow no command, and were not read; is a backslash missing above?"
    if any(_dashed(word) in _SERVER_FLAGS for word in words):
        return "this takes a server's flags, but is neither SGLang nor vLLM, and was not read"
    return None


def text_of(value: Any) -> str:
    """A YAML or logged value, as it would be typed after a flag."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _find_program(words: list[str]) -> tuple[Program | None, int, list[str]]:
    for start, (program, pattern), length in product(range(len(words)), _PROGRAMS.items(), (2, 1)):
        if pattern.fullmatch(" ".join(words[start : start + length]).removeprefix("-m")):
            return program, min(start + length, len(words)), []
    for index, word in enumerate(words[:-1]):
        if _VLLM_IMAGE.fullmatch(word) and "--entrypoint" not in words[:index]:
            is_served = words[index + 1] not in ("bash", "sh") and "-c" not in words[index:]
            if is_served and words[index - 1] not in ("pull", "tag", "push"):
                return "vllm", index + 1 + (words[index + 1] == "serve"), []
    # The program is in a variable or an image, but only one engine has this flag.
    own = [index for index, word in enumerate(words) if _dashed(word) in _SERVER_FLAGS]
    if own and not is_known(words[0]):
        program = _SERVER_FLAGS[_dashed(words[own[0]])]
        start = 1 + (words[1] == "serve")
        return program, start, [f"{unknowns_in(words[0])} is not known, and was read as {program}"]
    return None, 0, []


def _dashed(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def _flags_of(
    words: list[str], doubts: list[str], full_name: Callable[[str], str], repeats: bool = False
) -> dict[str, str]:
    """The words before any flag have the empty name. Of a repeated flag, the last counts."""
    flags: dict[str, list[str]] = {"": []}
    name, values = "", flags[""]
    for word in words:
        if _FLAG.match(word):
            name = full_name(_dashed(word))
            values = flags[name] = flags.get(name, []) if repeats else []
            values += word.split("=", 1)[1:]
        elif is_wholly_unknown(word) and (
            (values and not repeats) or _SWITCH.match(name) or _HOLDS_FLAGS.match(described(word))
        ):
            doubts.append(f"{unknowns_in(word)} is not known, and may hold more flags")
        elif word:
            values.append(word)
    return {name: " ".join(values) or "true" for name, values in flags.items() if name or values}


def _config_flags(
    path: str, key: str | None, find_file: FindFile, doubts: list[str]
) -> dict[str, str]:
    """Both engines take flags from a YAML file, and Dynamo from one block of it."""
    try:
        text = find_file(path)
        data = parse(text, described(path))[0] if text else None
    except InputError as error:
        doubts.append(f"the flags in --config were not read: {error}")
        return {}
    data = data.get(key) if key and isinstance(data, dict) else data
    if not isinstance(data, dict):
        doubts.append(f"the flags in --config {described(path)} were not read; put it beside this")
        return {}
    return {
        "--" + _dashed(name): text_of(value) for name, value in data.items() if value is not None
    }
