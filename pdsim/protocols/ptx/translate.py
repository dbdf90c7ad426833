"""Turns a kernel's statements into instructions. Anything not understood refuses the kernel."""

import re
from collections.abc import Callable
from inspect import signature
from typing import NoReturn

from pdsim.core.errors import InputError
from pdsim.protocols.ptx.arithmetic import operation, reader, type_bits
from pdsim.protocols.ptx.floats import Function
from pdsim.protocols.ptx.instructions import (
    WINDOWS,
    Access,
    Barrier,
    Instruction,
    Kind,
    Order,
    Scope,
)
from pdsim.protocols.ptx.parse import Entry, Statement, declared

_SPECIAL = re.compile(
    r"%(n?(tid|ctaid|clusterid)\.[xyz]|cluster_n?ctaid\.[xyz]|cluster_n?ctarank|laneid)|WARP_SZ"
)
_ADDRESS = re.compile(r"\[\s*([%\w$]+)\s*(?:\+\s*(-?\w+))?\s*\]")
_SCOPES = {scope.name.lower(): scope for scope in Scope if scope} | {"gl": Scope.GPU}
_SPACES = {"global", "local", "param", "shared", "shared::cta"}
# They change speed, and no result.
_CACHE_HINTS = re.compile(r"ca|cg|cs|lu|cv|nc|wb|wt|weak|L[12]::(evict_\w+|no_allocate|\d+B)")
_ATOMICS: dict[str, Function] = {
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
    "inc": lambda old, limit: 0 if old >= limit else old + 1,
    "dec": lambda old, limit: limit if old == 0 or old > limit else old - 1,
}
_PLAIN = {
    "griddepcontrol.wait": Kind.WAIT,
    "griddepcontrol.launch_dependents": Kind.TRIGGER,
    "trap": Kind.TRAP,
    "ret": Kind.EXIT,
    "ret.uni": Kind.EXIT,
    "exit": Kind.EXIT,
}


def refuse(statement: Statement, problem: str) -> NoReturn:
    where = " from ".join(map(str, reversed(statement.frames))) or "an unknown line"
    raise InputError(
        f"kernels: the PTX `{str(statement)[:120]}` at {where} is not understood: {problem}. "
        "Nothing was checked"
    )


class Translator:
    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._slots: dict[object, int] = {}
        self.initial: list[int] = []  # of each slot
        self.masks: list[int] = []  # each register's; 0 for what never changes
        self.specials: dict[str, int] = {}
        self.space_bytes = dict.fromkeys(WINDOWS, 0)
        self.offsets: dict[str, int] = {}  # of each variable, within its space
        self._addresses: dict[str, int] = {}
        for space, name, size_bytes, alignment in (*entry.parameters, *entry.variables):
            self.offsets[name] = offset = -(-self.space_bytes[space] // alignment) * alignment
            self.space_bytes[space] = offset + size_bytes
            self._addresses[name] = offset

    def translate(self, statement: Statement) -> Instruction:
        self._statement = statement
        instruction = self._dispatch(*statement.opcode.split("."))
        if statement.guard:
            instruction.guard = self._source(statement.guard.removeprefix("!"))
            instruction.skips_on = int(statement.guard.startswith("!"))
        return instruction

    def _dispatch(self, name: str, *suffixes: str) -> Instruction:
        statement = self._statement
        if statement.opcode in _PLAIN:
            return Instruction(statement, _PLAIN[statement.opcode])
        if statement.opcode in ("bra", "bra.uni"):
            target = self._entry.target(statement)
            if target is None:
                self._refuse("its label is missing")
            return Instruction(statement, Kind.BRANCH, target=target)
        if name == "nanosleep":  # any thread may pause anywhere
            return Instruction(statement, Kind.COMPUTE, compute=lambda registers: None)
        if name == "multimem" and suffixes[0] == "st":  # as a store to a multicast address is
            return self._access("st", list(suffixes[1:]))
        if name in ("ld", "st", "atom", "red"):
            return self._access(name, list(suffixes))
        if name in ("bar", "barrier"):
            return self._barrier(set(suffixes) - {"aligned", "cta"})
        if name in ("fence", "membar"):
            scope = ".".join(each for each in suffixes if each not in ("sc", "acq_rel"))
            if scope not in _SCOPES:
                self._refuse("only sc and acq_rel fences are modelled")
            return Instruction(statement, Kind.FENCE, order=Order(_SCOPES[scope], True, True))
        if name == "cvta":
            return self._compute(self._address_conversion(*suffixes))
        return self._compute(operation(statement.opcode))

    def _compute(self, function: Function | None) -> Instruction:
        statement = self._statement
        if function is None:
            self._refuse("the interpreter has no such instruction")
        target, *sources = statement.operands
        if statement.opcode.startswith("mov.") and "{" in target + sources[0]:
            return self._move_vector(target, sources[0])
        reads, written = tuple(map(self._source, sources)), self._target(target)
        try:
            signature(function).bind(*reads)
        except TypeError:
            self._refuse("it has an unexpected number of operands")
        compute = _bound(function, written, self.masks[written], reads)
        return Instruction(statement, Kind.COMPUTE, reads, (written,), compute=compute)

    def _move_vector(self, target: str, source: str) -> Instruction:
        """Packs several registers into one, or unpacks one."""
        writes = tuple(map(self._target, _elements(target)))
        reads = tuple(map(self._source, _elements(source)))
        bits = type_bits(self._statement.opcode.removeprefix("mov.")) or 0
        read_bits, written_bits = bits // len(reads), bits // len(writes)

        def compute(registers: list[int]) -> None:
            whole = 0
            for slot in reversed(reads):
                whole = whole << read_bits | registers[slot] & (1 << read_bits) - 1
            for slot in writes:
                registers[slot] = whole & (1 << written_bits) - 1
                whole >>= written_bits

        return Instruction(self._statement, Kind.COMPUTE, reads, writes, compute=compute)

    def _address_conversion(self, *suffixes: str) -> Function | None:
        space = suffixes[-2].removesuffix("::cta")
        if space != "global" and space not in WINDOWS:
            return None
        shift = WINDOWS.get(space, 0) * (-1 if suffixes[0] == "to" else 1)
        return lambda address: address + shift

    def _access(self, name: str, suffixes: list[str]) -> Instruction:
        statement = self._statement
        type_name = suffixes.pop()
        bits = type_bits(type_name)
        space = next((each for each in suffixes if each in _SPACES), "global").removesuffix("::cta")
        is_atomic = name in ("atom", "red")
        order, rest = self._order(suffixes, is_atomic)
        operands = list(statement.operands)
        results = _elements(operands.pop(0)) if name in ("ld", "atom") else []
        address = _ADDRESS.fullmatch(operands.pop(0))
        if not bits or bits < 8 or not address or len(rest) != is_atomic:
            self._refuse("its type, address or modifiers are not modelled")
        base = self._source(address[1])
        offset = int(address[2] or "0", 0) + WINDOWS.get(space, 0)
        writes = tuple(map(self._target, results))
        given = tuple(self._source(each) for operand in operands for each in _elements(operand))
        kind = {"ld": Kind.LOAD, "st": Kind.STORE}.get(name, Kind.ATOMIC)
        values = writes if name == "ld" else given
        access = Access(base, offset, values, type_name, bits // 8, space == "local")
        if (
            name == "atom"
            and rest in (["add"], ["or"])
            and operands == ["0"]
            and not order.releases
        ):
            kind, access = Kind.LOAD, access._replace(values=writes)
        elif is_atomic:
            update = _ATOMICS.get(rest[0]) or operation(f"{rest[0]}.{type_name}")
            if update is None or bits != 32 or len(given) != 1 + (rest == ["cas"]):
                self._refuse("only atomics on one 32-bit word are modelled")
            access = access._replace(update=update)
        return Instruction(statement, kind, (base, *given), writes, access=access, order=order)

    def _order(self, suffixes: list[str], is_atomic: bool) -> tuple[Order, list[str]]:
        """The order that the suffixes give, and those of them that mean something else."""
        strengths = {"relaxed", "acquire", "release", "acq_rel"}
        known = {*strengths, *_SCOPES, *_SPACES, "volatile", "v2", "v4"}
        rest = [each for each in suffixes if each not in known and not _CACHE_HINTS.fullmatch(each)]
        given = set(suffixes)
        scope = next((_SCOPES[each] for each in suffixes if each in _SCOPES), Scope.NONE)
        if given & {"volatile", "cv"}:
            scope = Scope.SYS
        elif is_atomic and not scope:
            scope = Scope.GPU
        acquires, releases = (bool(given & {each, "acq_rel"}) for each in ("acquire", "release"))
        return Order(scope, acquires, releases), rest

    def _barrier(self, suffixes: set[str]) -> Instruction:
        operands = self._statement.operands
        arrives, waits = "wait" not in suffixes, "arrive" not in suffixes
        if suffixes == {"warp", "sync"}:
            barrier = Barrier("warp", True, True, self._source(operands[0]))
        elif suffixes - {"acquire", "release", "relaxed"} in (
            {"cluster", "arrive"},
            {"cluster", "wait"},
        ):
            barrier = Barrier("cluster", arrives, waits, orders_memory="relaxed" not in suffixes)
        elif suffixes in ({"sync"}, {"arrive"}) and operands[0].isdigit():
            threads = self._source(operands[1]) if operands[1:] else None
            barrier = Barrier(f"block {operands[0]}", True, waits, threads)
        else:
            self._refuse("this form of barrier is not modelled")
        reads = () if barrier.members is None else (barrier.members,)
        return Instruction(self._statement, Kind.BARRIER, reads, barrier=barrier)

    def _target(self, name: str) -> int:
        key = declared(self._entry.register_bits, self._statement.scope, name)
        if key is None and name != "_":
            self._refuse(f"{name} is no register")
        return self._slot(key, 0, (1 << self._entry.register_bits[key]) - 1 if key else 1)

    def _source(self, name: str) -> int:
        if declared(self._entry.register_bits, self._statement.scope, name):
            return self._target(name)
        if _SPECIAL.fullmatch(name):
            return self.specials.setdefault(name, self._slot(name, 0, 0))
        if name in self._addresses:
            value = self._addresses[name]
        elif re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", name):
            value = int(name[2:], 16)
        elif re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0|[1-9]\d*)U?", name):
            value = int(name.removesuffix("U"), 0)
            type_name = self._statement.opcode.rpartition(".")[2]
            if self._statement.opcode.startswith(("atom", "red")):
                value = reader(f"b{type_bits(type_name)}")(value)
        else:
            self._refuse(f"{name[:60]} is no register, parameter, or local or shared variable")
        return self._slot(value, value % 2**64, 0)

    def _slot(self, key: object, initial: int, mask: int) -> int:
        if key not in self._slots:
            self._slots[key] = len(self.initial)
            self.initial.append(initial)
            self.masks.append(mask)
        return self._slots[key]

    def _refuse(self, problem: str) -> NoReturn:
        refuse(self._statement, problem)


def _elements(operand: str) -> list[str]:
    return [each.strip() for each in operand.strip("{}").split(",")]


def _bound(
    function: Function, written: int, mask: int, reads: tuple[int, ...]
) -> Callable[[list[int]], None]:
    """This is the inner loop, so the common arities avoid building a list."""
    a, b = reads[0], reads[-1]

    def unary(registers: list[int]) -> None:
        registers[written] = function(registers[a]) & mask

    def binary(registers: list[int]) -> None:
        registers[written] = function(registers[a], registers[b]) & mask

    def general(registers: list[int]) -> None:
        registers[written] = function(*[registers[slot] for slot in reads]) & mask

    return {1: unary, 2: binary}.get(len(reads), general)
