"""A kernel that is ready to run: its instructions, its live registers and its spin loops."""

from collections.abc import Callable, Iterable
from functools import cache

from pdsim.protocols.ptx.instructions import Instruction, Kind, Scope
from pdsim.protocols.ptx.parse import Entry, Line
from pdsim.protocols.ptx.translate import Translator


class Kernel:
    def __init__(self, entry: Entry) -> None:
        translator = Translator(entry)
        self.entry = entry
        self.code = list(map(translator.translate, entry.statements))
        self.initial_registers = translator.initial
        self.masks = translator.masks
        self.specials = translator.specials
        self.space_bytes = translator.space_bytes
        self.offsets = translator.offsets
        self.barriers = sorted({each.barrier.name for each in self.code if each.barrier})
        self.releases_to_peers = any(
            each.order.releases and each.order.scope == Scope.SYS for each in self.code
        )
        self._successors = list(map(self._successors_of, range(len(self.code))))
        self._live = self._liveness()
        self.live = cache(self._live_slots)
        self.spin = cache(self._spin)
        self._quietly_reached = cache(self._reach_quietly)

    def lines(self, indices: Iterable[int]) -> set[Line]:
        return {line for index in indices for line in self.code[index].statement.frames}

    def _live_slots(self, index: int) -> tuple[int, ...]:
        """The registers whose values may yet be read, from before this instruction on."""
        live = self._live[index]
        return tuple(slot for slot, mask in enumerate(self.masks) if mask and live >> slot & 1)

    def _spin(self, load: int) -> frozenset[int]:
        """The loop without effects that this load is in, or whose first test was moved above it."""
        loop = self._loop(load)
        if loop or not self.code[load].order.scope:
            return loop
        lead = _reached([load], lambda at: () if self._loop(at) else self._quiet_successors(at))
        loops = {self._loop(index) for index in lead}
        polling = [each for each in loops if any(self.code[at].order.scope for at in each)]
        inside = frozenset().union(*polling)
        return inside | {index for index in lead if self._quietly_reached(index) & inside}

    def _loop(self, index: int) -> frozenset[int]:
        reached = self._quietly_reached(index)
        if index not in reached:
            return frozenset()
        before: dict[int, list[int]] = {each: [] for each in reached}
        for each in reached:
            for following in self._quiet_successors(each):
                before[following].append(each)
        return _reached([index], before.__getitem__)

    def _reach_quietly(self, index: int) -> frozenset[int]:
        return _reached(self._quiet_successors(index), self._quiet_successors)

    def _quiet_successors(self, index: int) -> list[int]:
        return [each for each in self._successors[index] if _is_quiet(self.code[each])]

    def _successors_of(self, index: int) -> list[int]:
        instruction = self.code[index]
        leaves = instruction.kind in (Kind.BRANCH, Kind.EXIT, Kind.TRAP)
        following = [] if leaves and instruction.guard is None else [index + 1]
        targets = [instruction.target] if instruction.kind is Kind.BRANCH else []
        return [each for each in following + targets if each < len(self.code)]

    def _liveness(self) -> list[int]:
        live = [0] * (len(self.code) + 1)
        changed = True
        while changed:
            changed = False
            for index, instruction in reversed(list(enumerate(self.code))):
                slots = 0
                for following in self._successors[index]:
                    slots |= live[following]
                if instruction.guard is None:
                    slots &= ~sum(1 << slot for slot in set(instruction.writes))
                else:
                    slots |= 1 << instruction.guard
                slots |= sum(1 << slot for slot in set(instruction.reads))
                changed |= slots != live[index]
                live[index] = slots
        return live


def _is_quiet(instruction: Instruction) -> bool:
    """Whether no other thread can tell that it ran."""
    if instruction.kind is Kind.STORE:
        return bool(instruction.access and instruction.access.is_local)
    return instruction.kind in (Kind.COMPUTE, Kind.BRANCH, Kind.LOAD, Kind.FENCE)


def _reached(starts: Iterable[int], following: Callable[[int], Iterable[int]]) -> frozenset[int]:
    found = set(starts)
    unexplored = list(found)
    while unexplored:
        new = set(following(unexplored.pop())) - found
        found |= new
        unexplored += new
    return frozenset(found)
