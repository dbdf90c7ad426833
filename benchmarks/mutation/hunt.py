"""Records searches of `reference`, and replays them on a mutant."""

import gc
import os
import pickle
import signal
import time
import traceback
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

import pdsim
from benchmarks.mutation.operators import Mutant, mark
from pdsim.judge.judge import CUT_OFF
from pdsim.scenario.schema import Scenario
from pdsim.search.execution import Execution, execute
from pdsim.search.explore import Budget, Explorer

_STUCK_S = 3  # of CPU in one execution, which otherwise takes milliseconds
# They take turns, and a repeat is a weight.
_SEARCHES = (
    ("all-topologies",),
    ("all-topologies", "transfer.mode=pull"),
    ("all-topologies",),
    ("all-features",),
    ("all-topologies",),
    ("all-topologies", "transfer.mode=pull"),
)


@dataclass
class Recording:
    # Each has the scenario, whether tokens were computed, and the outline of the reference's run.
    executions: list[tuple[Scenario, bool, tuple]] = field(default_factory=list)
    runs: dict[str, list[int]] = field(default_factory=dict)  # that ran each mutant's code


@dataclass
class Outcome:
    verdict: str = ""  # none while it survives
    runs: int = 0
    changed: int = 0  # runs whose outline differed from the reference's
    cut_off: int = 0  # runs that spent their budget of steps, which shows no bug
    execution: int = 0  # the search's number for the last run
    cpu_s: float = 0


class _NeverYields(BaseException):
    pass


def record(mutants: list[Mutant], executions: int, seed: int) -> Recording:
    return _in_child(_record, mutants, executions, seed)


def hunt(mutant: Mutant, recording: Recording, before: Outcome, seconds: float) -> Outcome:
    """Goes on from `before`, until the mutant has had `seconds` in all."""
    return _in_child(_replay, mutant, recording, before, seconds)


def _record(mutants: list[Mutant], executions: int, seed: int) -> Recording:
    recording, ran = Recording(runs={each.name: [] for each in mutants}), set()
    mark(mutants, ran)

    def recorded(scenario, with_tokens):
        ran.clear()
        execution = execute(scenario, with_tokens)
        for name in ran:
            recording.runs[name].append(len(recording.executions))
        recording.executions.append((scenario, with_tokens, _outline(execution)))
        return execution

    searches = {
        (name, *keys): Explorer(pdsim.load(name, [f"seed={seed}", *keys]), Budget(), recorded)
        for name, *keys in _SEARCHES
    }
    turns = {search: explorer.executions() for search, explorer in searches.items()}
    for search in islice(cycle(_SEARCHES), executions):
        execution = next(turns[search])
        assert execution.finding is None, execution.finding
    return recording


def _replay(mutant: Mutant, recording: Recording, before: Outcome, seconds: float) -> Outcome:
    def stop(number, frame):
        outcome.verdict = "never yields"
        raise _NeverYields

    outcome, started_s = replace(before), time.process_time()
    mutant.apply()
    signal.signal(signal.SIGPROF, stop)
    for index in recording.runs[mutant.name][before.runs :]:
        scenario, with_tokens, outline = recording.executions[index]
        outcome.runs, outcome.execution = outcome.runs + 1, index + 1
        signal.setitimer(signal.ITIMER_PROF, _STUCK_S, _STUCK_S)
        try:
            execution = execute(scenario, with_tokens)
            outcome.changed += _outline(execution) != outline
            if execution.finding and execution.finding.mechanism == CUT_OFF:
                outcome.cut_off += 1
            elif execution.finding:
                outcome.verdict = outcome.verdict or execution.finding.verdict
        except (Exception, _NeverYields):
            outcome.verdict = outcome.verdict or "stops the simulator"
        signal.setitimer(signal.ITIMER_PROF, 0)
        outcome.cpu_s = before.cpu_s + time.process_time() - started_s
        if outcome.verdict or outcome.cpu_s > seconds:
            break
    return outcome


def _outline(execution: Execution) -> tuple[int, int]:
    return len(execution.events), sum(at_ns for at_ns, _, _ in execution.events)


def _in_child(function, *arguments):
    """The engine that it rewrites, or wrecks, is the child's."""
    gc.freeze()  # or the child's collector would copy the whole recording
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writer, "wb") as pipe:
                pipe.write(pickle.dumps(function(*arguments)))
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    if not answer:
        raise RuntimeError("a child process ended without an answer")
    return pickle.loads(answer)
