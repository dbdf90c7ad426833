"""SGLang's batch lines and vLLM's statistics lines, which are most of a long log.

Only the few that are kept get parsed.
"""

import re
from collections import deque

from pdsim.core.keys import Role
from pdsim.importers.logs.evidence import MAX_QUOTED_CHARACTERS, Line, Load, Series, Stream

_FIELD = re.compile(r"(?:^|[,.] )([#A-Za-z][\w ()/-]{0,40}): (\d{1,15}(?:\.\d+)?)")
_FETCHES = re.compile(r"KV fetch: (\d{1,9}) waiting to start, (\d{1,9}) in progress")
_VLLM_ENGINE = re.compile(r"Engine (\d{1,9}): ")
_PREFILL_FIELDS = re.compile(r"#(?:prealloc|bootstrap|unbootstrapped|inflight|transferring)-req")
_DECODE_FIELDS = re.compile(r"pre-allocated usage|#(?:prealloc|transfer|retracted)-req")
_IDLE = "prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 "
_PROBE = "#new-token: 1,"  # a health check, which needs no transfer
_KEPT = 32  # of the latest lines, of every 16th, of every 256th and so on
_THINNING = 16
_PAUSE_S = 30.0
_MOST_SPELLS = 64


def batch_kind(message: str) -> str | None:
    if message.startswith("Decode batch"):
        return "decode"
    if message.startswith("Prefill batch"):
        return "prefill"
    if "Avg prompt throughput: " in message:
        engine = _VLLM_ENGINE.match(message)
        return f"engine {int(engine[1]) if engine else 0}"
    return None


class Batches:
    """One rank's lines of one kind."""

    def __init__(self, stream: Stream, rank: str | None, kind: str, first: str) -> None:
        self._stream, self._rank, self._kind = stream, rank, kind
        self._role: Role | None = None
        if kind == "prefill" and _PREFILL_FIELDS.search(first):
            self._role = "prefill"
        elif kind == "decode" and _DECODE_FIELDS.search(first):
            self._role = "decode"
        stream.engine = "vllm" if kind.startswith("engine") else "sglang"
        if self._role:
            stream.roles.add(self._role)
        self._count = 0
        self._levels: list[deque[tuple[int, float | None, str]]] = [deque(maxlen=_KEPT)]
        self._spells: list[list[float]] = []

    def add(self, number: int, time_s: float | None, message: str) -> None:
        entry = (number, time_s, message[:MAX_QUOTED_CHARACTERS])
        self._levels[0].append(entry)
        rest, level = self._count, 1
        self._count += 1
        while rest % _THINNING == 0 and level < 7:
            if level == len(self._levels):
                self._levels.append(deque(maxlen=_KEPT))
            self._levels[level].append(entry)
            rest, level = rest // _THINNING, level + 1
        spells = self._spells
        if time_s is None or (spells and spells[-1][1] == time_s):
            return
        if _PROBE in message or _IDLE in message:
            return
        if spells and time_s - spells[-1][1] <= _PAUSE_S:
            spells[-1][1] = max(time_s, spells[-1][1])
            return
        spells.append([time_s, time_s])
        if len(spells) > _MOST_SPELLS:
            spells[0][1] = spells.pop(1)[1]

    def series(self) -> Series:
        entries = sorted({entry[0]: entry for level in self._levels for entry in level}.values())
        read = _vllm_load if self._kind.startswith("engine") else self._sglang_load
        loads = [read(Line(self._stream.file, *entry)) for entry in entries]
        return Series(self._stream, self._rank, self._role, loads, spells=self._spells)

    def _sglang_load(self, line: Line) -> Load:
        fields = _fields(line.text)

        def count(*names: str) -> int:
            return int(sum(fields.get(f"#{name}", 0) for name in names))

        usages = [value for name, value in fields.items() if name.endswith("token usage")]
        load = Load(
            line,
            running=count("running-req"),
            queued=count("queue-req"),
            usage=max(usages, default=None),
            is_working=_PROBE not in line.text,
        )
        if self._kind == "prefill":
            return load._replace(
                bootstrap=count("prealloc-req", "bootstrap-req", "unbootstrapped-req"),
                inflight=count("inflight-req", "transferring-req"),
                batch=(count("new-seq"), count("new-token"), count("cached-token")),
            )
        return load._replace(
            prealloc=count("prealloc-req"),
            transfer=count("transfer-req"),
            retracted=count("retracted-req"),
            preallocated=fields.get("pre-allocated usage", 0.0),
        )


def _vllm_load(line: Line) -> Load:
    fields = _fields(line.text)
    waiting = int(fields.get("Waiting", fields.get("Pending", 0)))
    fetches = _FETCHES.search(line.text)
    transfer = min(waiting, int(fetches[1]) + int(fetches[2])) if fetches else 0
    usage = next((value for name, value in fields.items() if "KV cache usage" in name), None)
    return Load(
        line,
        running=int(fields.get("Running", 0)),
        queued=waiting - transfer,
        transfer=transfer,
        usage=None if usage is None else usage / 100,
        is_working=_IDLE not in line.text,
    )


def _fields(text: str) -> dict[str, float]:
    """By name, since they come and go with releases and features."""
    return {name: float(value) for name, value in _FIELD.findall(text)}
