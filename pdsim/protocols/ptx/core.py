"""One thread's registers and local memory, and running them up to what others can see."""

from collections.abc import Container, Mapping
from typing import NamedTuple

from pdsim.protocols.cursor import OutOfBudgetError
from pdsim.protocols.ptx.arithmetic import reader
from pdsim.protocols.ptx.instructions import WINDOW_BYTES, WINDOWS, Access, Instruction, Kind, Scope
from pdsim.protocols.ptx.kernel import Kernel

Place = tuple[int, int]  # a generic address, and a size
_JUMPS_BEFORE_SUSPICION = 1000
_MOST_JUMPS = 100_000


class State(NamedTuple):
    """All that a thread's future depends on."""

    position: int  # the index of its next instruction
    live: tuple[int, ...]
    local: bytes
    fence: Scope


class EndlessLoopError(Exception):
    """The thread has come back to a state that it was in."""


class Core:
    """`constants` holds memory that no thread changes, by the start of its window."""

    def __init__(self, kernel: Kernel, constants: Mapping[int, bytes], ran: bytearray) -> None:
        self.kernel = kernel
        self.index = 0
        self.registers = kernel.initial_registers[:]
        self.fence = Scope.NONE  # the widest since the last step
        self._local = bytearray(kernel.space_bytes["local"])
        self._constants = constants
        self._ran = ran

    @property
    def state(self) -> State:
        live = tuple(map(self.registers.__getitem__, self.kernel.live(self.index)))
        return State(self.index, live, bytes(self._local), self.fence)

    def restore(self, state: State) -> None:
        self.index, self._local, self.fence = state.position, bytearray(state.local), state.fence
        for slot, value in zip(self.kernel.live(state.position), state.live, strict=True):
            self.registers[slot] = value

    def copy(self) -> "Core":
        other = Core(self.kernel, self._constants, self._ran)
        other.index, other.registers, other._local = self.index, self.registers[:], self._local[:]
        return other

    def run(
        self, within: Container[int] | None = None, seen: Mapping[Place, bytes] | None = None
    ) -> Instruction | None:
        """Up to an instruction that needs a step, or out of `within`; None past the kernel's end.

        Loads of the places in `seen` get those bytes, however often they are repeated.
        """
        code, registers, ran = self.kernel.code, self.registers, self._ran
        index, jumps = self.index, 0
        states = {self.state} if seen else set()
        while index < len(code):
            instruction = code[index]
            if within is not None and index not in within:
                break
            guard = instruction.guard
            if guard is not None and registers[guard] == instruction.skips_on:
                ran[index] |= instruction.kind is Kind.BRANCH
                index += 1
                continue
            ran[index] = 1
            if instruction.compute:
                instruction.compute(registers)
            elif instruction.kind is Kind.BRANCH:
                if instruction.target <= index:
                    self.index, jumps = instruction.target, jumps + 1
                    if seen or jumps > _JUMPS_BEFORE_SUSPICION:
                        self._watch_for_a_cycle(states, instruction)
                index = instruction.target
                continue
            elif instruction.kind is Kind.FENCE:
                self.fence = max(self.fence, instruction.order.scope)
            elif not self._serve(instruction, seen or {}):
                break
            index += 1
        self.index = index
        return code[index] if index < len(code) else None

    def polled(self, spin: frozenset[int]) -> dict[Place, Instruction]:
        """The shared loads with known addresses, on any way through the spin that starts here."""
        places: dict[Place, Instruction] = {}
        visited: set[int] = set()
        ways: list[tuple[Core, int, frozenset[int]]] = [(self.copy(), self.index, frozenset())]
        while ways:
            core, index, unknown = ways.pop()
            if index in visited or index not in spin:
                continue
            visited.add(index)
            instruction = self.kernel.code[index]
            guard = instruction.guard
            may_skip = guard is not None and (
                guard in unknown or core.registers[guard] == instruction.skips_on
            )
            if instruction.kind is Kind.BRANCH:
                ways += [(core.copy(), index + 1, unknown)] * may_skip
                ways += [(core, instruction.target, unknown)] * (guard in unknown or not may_skip)
                continue
            known = guard not in unknown and unknown.isdisjoint(instruction.reads)
            if may_skip and known:
                ways.append((core, index + 1, unknown))
                continue
            if instruction.compute:
                instruction.compute(core.registers)
            elif (access := instruction.access) and not core._serve(instruction, {}):
                known = False
                if access.base not in unknown and instruction.kind is Kind.LOAD:
                    places.setdefault(core.place(access), instruction)
            written = frozenset(instruction.writes)
            ways.append((core, index + 1, unknown - written if known else unknown | written))
        return places

    def place(self, access: Access) -> Place:
        return (self.registers[access.base] + access.offset) % 2**64, access.size_bytes

    def stored(self, access: Access) -> bytes:
        width = access.value_bytes
        values = (self.registers[slot] & (1 << 8 * width) - 1 for slot in access.values)
        return b"".join([value.to_bytes(width, "little") for value in values])

    def load(self, access: Access, data: bytes) -> None:
        width, value, masks = access.value_bytes, reader(access.type_name), self.kernel.masks
        for at, slot in enumerate(access.values):
            bits = int.from_bytes(data[at * width : (at + 1) * width], "little")
            self.registers[slot] = value(bits) & masks[slot]

    def _serve(self, instruction: Instruction, seen: Mapping[Place, bytes]) -> bool:
        """Carries out an access that needs no step. A faulty one needs a step, to be reported."""
        access = instruction.access
        if access is None or instruction.kind is Kind.ATOMIC:
            return False
        place = address, size_bytes = self.place(access)
        offset = address % WINDOW_BYTES
        is_local = address - offset == WINDOWS["local"]
        memory = self._local if is_local else self._constants.get(address - offset, b"")
        fits = offset + size_bytes <= len(memory) and not offset % size_bytes
        if instruction.kind is Kind.STORE:
            if is_local and fits:
                self._local[offset : offset + size_bytes] = self.stored(access)
            return is_local and fits
        data = bytes(memory[offset : offset + size_bytes]) if fits else seen.get(place)
        if data is not None:
            self.load(access, data)
        return data is not None

    def _watch_for_a_cycle(self, states: set[State], branch: Instruction) -> None:
        state = self.state
        if state in states:
            raise EndlessLoopError(branch)
        states.add(state)
        if len(states) > _MOST_JUMPS:
            where = branch.statement.frames[-1] if branch.statement.frames else "a line"
            raise OutOfBudgetError(f"the loop at {where} went round over {_MOST_JUMPS:,} times")
