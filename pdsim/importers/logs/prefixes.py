"""Takes off a line what collectors and terminals put on it: colours, labels, times and padding.

The engine's own header, such as `[2026-03-09 03:12:40 TP2]` or `(APIServer pid=1)`, stays.
"""

import re
from typing import NamedTuple

import msgspec

VLLM_PROCESS = r"(?:A(?:PI|pi)Server|EngineCore|Worker(?![a-zA-Z])|VllmWorker|DPCoordinator)"
PADDING = " \t\r\n│"

# A paste may keep the escape character, spell it out, or lose it.
_COLOUR = re.compile(
    r"(?:\x1b|\^\[|\\x1b|\\033|\\u001b|\\e|#033|\ufffd|\u241b|\bESC)\[[0-9;?]{0,24}[A-Za-z]"
    r"|\[\d{1,2}(?:;\d{1,3}){0,6}m(?!s?\])"
)
_MAY_BE_COLOURED = re.compile(r"\[[0-9;?]*+[mKJ]|\[[0-9;?]++[A-Za-z]")  # far quicker
_ISO_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_SYSLOG_TIME = r"[A-Z][a-z]{2} [ \d]?\d \d\d:\d\d:\d\d(?:\.\d+)?"
_WRAPPERS = (
    # journald and syslog
    rf"(?P<time>{_SYSLOG_TIME}|{_ISO_TIME}) (?P<source>(?P<host>[\w.-]+) [\w.@-]+)\[\d+\]:",
    # kubectl and docker with --timestamps, and the files of containerd and CRI-O
    rf"(?P<time>{_ISO_TIME})(?: std(?:out|err) [FP])?(?= |\t|$)",
    # kubectl --prefix
    r"\[pod/(?P<source>[^\]\s]+)\]",
    # Ray
    rf"\((?!{VLLM_PROCESS}[^,)]*\))"
    r"(?P<source>[^()]{0,80}?pid=\d+(?:, ip=(?P<host>[^)\s]+))?)\)",
    # compose
    r"(?P<source>[A-Za-z][\w.-]*) +\|(?= |$)",
    # srun --label
    r" {0,4}(?P<source>\d{1,5}):(?= |$)",
    # torchrun --tee, and mpirun --tag-output
    r"\[(?P<source>default\d+|\d+,\d+)\](?:<std(?:out|err)>)?:",
    # A script's own label
    r"\[(?P<source>(?i:[\w.-]*(?:prefill|decode)[\w.-]*))\]:?",
    # A quotation in a thread, and the frame of a k9s or tmux pane
    r"(?:>(?=[ >]|$)|│)",
)
_PATTERNS = tuple(re.compile(wrapper + r"[ \t]?") for wrapper in _WRAPPERS)
_ANY = re.compile("|".join(re.sub(r"\?P<\w+>", "?:", wrapper) for wrapper in _WRAPPERS))
_MOST_WRAPPERS = 6
_TEXT_KEYS = ("log", "message", "MESSAGE", "msg")
_TIME_KEYS = ("time", "asctime", "timestamp", "@timestamp")


class Unwrapped(NamedTuple):
    text: str  # several lines, if it was one record of a JSON log
    source: str = ""  # the pod, container, actor or task
    host: str = ""
    time: str = ""  # the collector's


def bare(line: str) -> str:
    """The line as the program wrote it."""
    return unwrap(line).text


def undecorated(line: str) -> str:
    """Without a terminal's colours, or the no-break spaces of a web page."""
    line = line.replace("\xa0", " ")
    return _COLOUR.sub("", line) if _MAY_BE_COLOURED.search(line) else line


def unwrap(line: str) -> Unwrapped:
    text, host, time = undecorated(line), "", ""
    sources = []
    for _ in range(_MOST_WRAPPERS):
        if text.startswith('{"') and (record := _json_record(text)):
            text, time = record.text, record.time or time
            continue
        if not _ANY.match(text):
            break
        match = next(found for pattern in _PATTERNS if (found := pattern.match(text)))
        parts = match.groupdict()
        if parts.get("source"):
            sources.append(parts["source"])
        host, time = parts.get("host") or host, parts.get("time") or time
        text = text[match.end() :]
    return Unwrapped(text.rstrip(PADDING), " ".join(sources), host, time)


def _json_record(line: str) -> Unwrapped | None:
    """Docker's json-file driver, journald's export and the engines' JSON formatters."""
    try:
        record = msgspec.json.decode(line)
    except (ValueError, RecursionError):
        return None
    strings = {key: value for key, value in record.items() if isinstance(value, str)}
    text = next((strings[key] for key in _TEXT_KEYS if key in strings), None)
    if text is None:
        return None
    if "exc_info" in strings:
        text += "\n" + strings["exc_info"]
    if re.match(VLLM_PROCESS, name := strings.get("processName", "")):
        process = f"({name} pid={record.get('process', 0)}) "
        text = "\n".join(process + part for part in text.splitlines())
    time = next((strings[key] for key in _TIME_KEYS if key in strings), "")
    return Unwrapped(undecorated(text), time=time)
