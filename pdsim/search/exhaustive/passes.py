"""The search of states: decide whether there is a finding, then look for a shortest one."""

import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from pdsim.protocols.cursor import OutOfBudgetError
from pdsim.protocols.model import Model
from pdsim.protocols.ops import Fail
from pdsim.protocols.results import CheckResult
from pdsim.scenario.protocol_keys import ProtocolScenario
from pdsim.search.exhaustive.automaton import Automaton
from pdsim.search.exhaustive.search import OnProgress, Path, Search
from pdsim.search.exhaustive.space import Space
from pdsim.search.exhaustive.witness import schedule_of
from pdsim.sim.protocol import run_protocol

_MEMORY_MODELS = {
    "weak": "weak: stores land late and in any order unless fenced",
    "sc": "sequentially consistent: an actor's stores land before its next step",
}
_TEARING = {"word": "a packet may tear between words", "none": "packets land whole"}
_ONLY_A_MODEL = "This checked pdsim's model of the protocol, not any library's own kernel."


@dataclass
class _Progress:
    states: int = 0
    path: Path | None = None
    shortest: bool = False
    notes: list[str] = field(default_factory=list)


def check_model(
    model: Model, on_progress: OnProgress | None = None
) -> tuple[CheckResult, ProtocolScenario | None]:
    started_s = time.perf_counter()
    scenario = model.keys
    progress = _Progress()
    finished, interrupted = True, False
    try:
        _explore(model, progress, on_progress)
    except OutOfBudgetError as error:
        finished = False
        outcome = "a shorter one may exist" if progress.path else "raise it, or check less"
        if not progress.shortest:
            progress.notes.append(f"Stopped early: {error}; {outcome}.")
    except KeyboardInterrupt:
        finished, interrupted = False, True
        progress.notes.append("Interrupted before the search had ended.")
    ignoring = f"; ignoring {' and '.join(scenario.ignore)}" if scenario.ignore else ""
    result = CheckResult(
        verdict="ok" if finished else "inconclusive",
        states=progress.states,
        seconds=round(time.perf_counter() - started_s, 3),
        memory_model=memory_model_of(scenario),
        bounds=model.bounds + ignoring,
        interrupted=interrupted,
        notes=[*progress.notes, _ONLY_A_MODEL],
    )
    if progress.path is None:
        return result, None
    counterexample = replace(scenario, schedule=schedule_of(model, progress.path), delays=())
    # The evidence comes from the replay, so the search and the simulator have to agree.
    replay = run_protocol(model, counterexample)
    assert replay.finding and replay.verdict == progress.path.verdict and not replay.notes, replay
    result.verdict, result.finding = replay.verdict, replay.finding
    result.steps, result.shortest = len(progress.path.moves), progress.shortest
    return result, counterexample


def memory_model_of(scenario: ProtocolScenario) -> str:
    return f"{_MEMORY_MODELS[scenario.memory_model]}; {_TEARING[scenario.tearing]}"


def _explore(model: Model, progress: _Progress, on_progress: OnProgress | None) -> None:
    automaton = Automaton(model)
    for start in automaton.starts:
        if isinstance(first := automaton.nodes[start].next, Fail):
            progress.states, progress.path, progress.shortest = 1, Path(first.verdict, [], []), True
            return

    def search(*, hasten: bool, at_once: bool, depth_limit: int | None = None) -> Path | None:
        attempt = Search(
            Space(model, automaton, at_once=at_once), hasten=hasten, on_progress=on_progress
        )
        try:
            return attempt.run(depth_limit)
        finally:
            progress.states += attempt.states

    progress.path = search(hasten=True, at_once=False)
    if progress.path is None:
        return
    shortest = search(hasten=False, at_once=False)
    assert shortest is not None
    progress.path, progress.shortest = shortest, True
    # An order with no late store is easier to read, and to force on a GPU.
    if any(turn.late for turn in schedule_of(model, shortest)):
        plain = search(hasten=False, at_once=True, depth_limit=len(shortest.moves))
        if plain and plain.verdict == shortest.verdict:
            progress.path = plain
