"""The header with which an engine or one of its libraries starts a line: time, rank and process."""

import re
from functools import lru_cache
from typing import NamedTuple

from pdsim.importers.logs.evidence import Engine
from pdsim.importers.logs.prefixes import VLLM_PROCESS

_DATE_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
# People cut the time out of a paste, and a logging configuration may shorten it.
_SGLANG = re.compile(
    r"\[(?:((?:\d{4}-)?\d\d-\d\d \d\d:\d\d:\d\d)(?:[.,]\d+)?|[\d:.]{0,15}(?= ?[DPT]P\d))"
    r"((?: ?[A-Z][A-Z_]*\d{1,9})*)\] ?"
)
_VLLM_PROCESS = rf"\(({VLLM_PROCESS}[^(),]{{0,60}}?) pid=(\d{{1,9}})\) ?"
_VLLM = re.compile(
    r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) (\d\d-\d\d \d\d:\d\d:\d\d)\S* \[?[^\s\]]+\] ?"
)
_PROCESS = re.compile(_VLLM_PROCESS)
_OTHER = re.compile(
    r"(?:\[rank(?P<rank>\d{1,9})\]: ?)?(?:"
    # torch's C++, and glog as Mooncake uses it
    r"\[?[EWIF](?:\d{4})?(?P<glog>\d{3,4} \d\d:\d\d:\d\d)\.\d+ +(?:\d+ )?[^\s\]]+\] ?"
    # Python's default format, NIXL and the router
    rf"|\[?(?P<plain>{_DATE_TIME})(?:[.,]\d+)?\]? (?:- )?"
    # Dynamo, whose time came off with the collectors'
    r"| ?(?:DEBUG|INFO|WARN|ERROR) [\w.:<>]+: "
    r")?"
)
_RANK_PART = re.compile(r"(?<![A-Za-z])(DP|PP|ATTN_CP|MOE_DP|PCP|TP|DCP|EP)(\d{1,9})(?![A-Za-z\d])")
_FARTHEST = 400  # characters of prefix before a header


class Header(NamedTuple):
    prefix: str  # what a collector put before it
    message: str
    stamp: str = ""
    rank: str | None = None
    pid: str = ""
    engine: Engine | None = None
    is_error: bool = False  # by its level, which SGLang does not print


def engine_header(line: str) -> Header | None:
    """Found anywhere near the start, so that a prefix need not be of a known kind."""
    process = _PROCESS.search(line, 0, _FARTHEST) if " pid=" in line else None
    if not process and (match := _SGLANG.search(line, 0, _FARTHEST)):
        rank, pid = _sglang_rank(match[2])
        prefix, message = line[: match.start()], line[match.end() :]
        return Header(prefix, message, match[1] or "", rank, pid, "sglang")
    if not process:
        if match := _VLLM.search(line, 0, _FARTHEST):
            return _vllm_header(line[: match.start()], match, "", "")
        return None
    prefix, end = line[: process.start()], process.end()
    own_rank: str | None = rank_in_title(process[1])
    while other := _PROCESS.match(line, end):  # two processes wrote at once
        own_rank, end = None, other.end()
    if match := _VLLM.match(line, end):
        return _vllm_header(prefix, match, own_rank, process[2])
    inner = library_header(line[end:])
    return Header(prefix, inner.message, inner.stamp, own_rank, process[2], "vllm")


def _vllm_header(prefix: str, match: re.Match[str], rank: str | None, pid: str) -> Header:
    is_error = match[0].startswith(("ERROR", "CRITICAL"))
    return Header(prefix, match.string[match.end() :], match[1], rank, pid, "vllm", is_error)


def library_header(text: str) -> Header:
    """For a line without an engine's header. `rank3` is torch's global rank."""
    match = _OTHER.match(text)
    assert match
    rank = f"rank{int(match['rank'])}" if match["rank"] else None
    return Header("", text[match.end() :], match["glog"] or match["plain"] or "", rank)


@lru_cache(maxsize=4096)
def _sglang_rank(parts: str) -> tuple[str, str]:
    rank, _, pid = parts.partition(" PID")
    return rank.strip(), pid


@lru_cache(maxsize=4096)
def rank_in_title(title: str) -> str:
    """`sglang::scheduler_DP2_TP2` gives `DP2 TP2`."""
    if match := re.search(r"VllmWorker(?: rank=|-)(\d{1,9})", title):
        return f"rank{int(match[1])}"
    if match := re.search(r"EngineCore_(\d{1,9})\b", title):
        return f"DP{int(match[1])}"
    return " ".join(f"{name}{int(index)}" for name, index in _RANK_PART.findall(title))


def ranks_in_caption(caption: str) -> list[str]:
    """Of the line that someone wrote above a stack, as in `TP1-3 wait in:`."""
    if match := re.search(r"\b([DPT]P) ?(\d{1,3}) ?(?:-|\.\.|to) ?(?:\1)?(\d{1,3})\b", caption):
        return [f"{match[1]}{index}" for index in range(int(match[2]), int(match[3]) + 1)]
    names = _RANK_PART.findall(caption)
    if len({name for name, _ in names}) == 1:
        return [f"{name}{int(index)}" for name, index in names]
    return [rank_in_title(caption)] if names and len(dict(names)) == len(names) else []


def rank_parts(rank: str | None) -> dict[str, int]:
    return {name: int(index) for name, index in re.findall(r"([A-Za-z_]+)(\d+)", rank or "")}
