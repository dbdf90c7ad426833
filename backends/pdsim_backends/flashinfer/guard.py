"""Adds three things to the kernels' PTX, and changes none of their own instructions.

Every loop now and then reads a word in host memory, and exits if the watchdog has set it. Threads
can be told to stall before one line's access to memory. And since one card cannot multicast to
itself, a store to the multicast address is repeated for every rank.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from pdsim.core.errors import InputError
from pdsim.protocols.ptx.parse import Entry, Frames, Module, Statement

# The parameters that are added, each of 64 bits. The first thread to be released writes the index
# of its loop's branch, plus one, at `report`. Rank r's buffers lie r + 1 sizes past `multicast`.
# `stall` counts the kernel's stall points from 1, and holds from `block` (0 or 1) and `thread` on.
PARAMETERS = ("released", "report", "multicast", "size", "stall", "block", "thread")
STALL_NS = 300_000  # long enough for peers to finish the call and start the next
_JUMPS_PER_LOOK = 4096
_KERNEL_POINTER = re.compile(r"^.*\bpdsim_kernel_\w+ = .*$", re.MULTILINE)
_PROLOGUE = """
.reg .b32 %pdsim_jumps, %pdsim_word, %pdsim_least, %pdsim_stall;
.reg .b64 %pdsim_at, %pdsim_size, %pdsim_offset;
.reg .pred %pdsim_test;
mov.u32 %pdsim_jumps, 0;
ld.param.u32 %pdsim_stall, [pdsim_stall];
mov.u32 %pdsim_word, %ctaid.x;
mov.u32 %pdsim_least, %ctaid.y;
or.b32 %pdsim_word, %pdsim_word, %pdsim_least;
ld.param.u32 %pdsim_least, [pdsim_block];
setp.lt.u32 %pdsim_test, %pdsim_word, %pdsim_least;
mov.u32 %pdsim_word, %tid.x;
ld.param.u32 %pdsim_least, [pdsim_thread];
setp.lt.or.u32 %pdsim_test, %pdsim_word, %pdsim_least, %pdsim_test;
@%pdsim_test mov.u32 %pdsim_stall, 0;
"""
Edit = tuple[int, int, str]  # replaces this span of the text


def plain_ptx(module: Module) -> bytes:
    return _loadable(module.text)


def guarded_ptx(module: Module, multicast_ranks: int) -> bytes:
    text = module.text
    for start, stop, new in sorted(_edits(module, multicast_ranks), reverse=True):
        text = text[:start] + new + text[stop:]
    # A declaration ahead of a kernel would no longer match it.
    return _loadable(re.sub(r"\.visible \.entry [\w$]+\s*\([^)]*\)[^{;]*;", "", text))


@lru_cache(maxsize=8)
def stall_points(entry: Entry) -> dict[Frames, int]:
    """The lines that access global memory, and the value of `stall` for each."""
    lines = (each.frames for each in entry.statements if _is_stall_point(each))
    return {frames: number for number, frames in enumerate(dict.fromkeys(lines), 1)}


def _loadable(text: str) -> bytes:
    return _KERNEL_POINTER.sub("", text).encode() + b"\0"


def _edits(module: Module, multicast_ranks: int) -> Iterator[Edit]:
    for entry in module.entries.values():
        added = "".join(f",\n.param .u64 pdsim_{name}" for name in PARAMETERS)
        yield entry.parameters_end, entry.parameters_end, added
        yield entry.body_start, entry.body_start, _PROLOGUE
        for index, statement in enumerate(entry.statements):
            start, stop = statement.span
            name, *suffixes = statement.opcode.split(".")
            if name == "multimem":
                raise InputError(f"kernels: `{statement.opcode}` needs several cards")
            if _is_stall_point(statement):
                yield start, start, _stalled(stall_points(entry)[statement.frames], index)
            if name == "bra" and _is_loop(entry, statement, index):
                yield start, stop, _watched(statement, index)
            elif name == "st" and multicast_ranks and _may_be_global(suffixes):
                yield stop, stop, _repeated(statement, multicast_ranks)


def _is_loop(entry: Entry, branch: Statement, index: int) -> bool:
    target = entry.target(branch)
    return target is not None and target <= index


def _may_be_global(suffixes: list[str]) -> bool:
    return not any(each.startswith(("local", "shared", "param")) for each in suffixes)


def _is_stall_point(statement: Statement) -> bool:
    name, *suffixes = statement.opcode.split(".")
    return (
        name in ("ld", "st", "atom", "red") and _may_be_global(suffixes) and bool(statement.frames)
    )


def _stalled(point: int, index: int) -> str:
    """A thread stalls once."""
    return f"""setp.ne.u32 %pdsim_test, %pdsim_stall, {point};
@%pdsim_test bra $pdsim_awake_{index};
mov.u32 %pdsim_stall, 0;
mov.u64 %pdsim_at, %globaltimer;
add.u64 %pdsim_at, %pdsim_at, {STALL_NS};
$pdsim_stalled_{index}:
mov.u64 %pdsim_offset, %globaltimer;
setp.lt.u64 %pdsim_test, %pdsim_offset, %pdsim_at;
@%pdsim_test bra $pdsim_stalled_{index};
$pdsim_awake_{index}:
"""


def _watched(branch: Statement, index: int) -> str:
    again, onward = branch.operands[0], f"$pdsim_onward_{index}"
    negated = f"!{branch.guard}".removeprefix("!!")
    return f"""{f"@{negated} bra {onward};" if branch.guard else ""}
add.u32 %pdsim_jumps, %pdsim_jumps, 1;
and.b32 %pdsim_word, %pdsim_jumps, {_JUMPS_PER_LOOK - 1};
setp.ne.u32 %pdsim_test, %pdsim_word, 0;
@%pdsim_test bra {again};
ld.param.u64 %pdsim_at, [pdsim_released];
ld.volatile.u32 %pdsim_word, [%pdsim_at];
setp.eq.u32 %pdsim_test, %pdsim_word, 0;
@%pdsim_test bra {again};
ld.param.u64 %pdsim_at, [pdsim_report];
atom.cas.b32 %pdsim_word, [%pdsim_at], 0, {index + 1};
exit;
{onward}:
"""


def _repeated(store: Statement, ranks: int) -> str:
    base, _, offset = store.operands[0].strip("[]").partition("+")
    values = ", ".join(store.operands[1:])
    guard = (".and", f", {store.guard}") if store.guard else ("", "")
    delivery = f"""add.u64 %pdsim_at, %pdsim_at, %pdsim_size;
@%pdsim_test {store.opcode} [%pdsim_at], {values};
"""
    return f"""
add.s64 %pdsim_at, {base}, {offset or 0};
ld.param.u64 %pdsim_offset, [pdsim_multicast];
ld.param.u64 %pdsim_size, [pdsim_size];
sub.u64 %pdsim_offset, %pdsim_at, %pdsim_offset;
setp.lt{guard[0]}.u64 %pdsim_test, %pdsim_offset, %pdsim_size{guard[1]};
{delivery * ranks}"""
