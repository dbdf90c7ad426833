"""One search on several workers. Each explores from a seed of its own, and this process shrinks."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from random import Random
from typing import Generic, TypeVar

from msgspec.structs import replace

from pdsim.core.findings import Finding
from pdsim.scenario.load import AnyScenario, files_of
from pdsim.scenario.protocol_keys import ProtocolScenario
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.search.coverage import PatchLines
from pdsim.search.execution import Execution, execute
from pdsim.search.explore import Budget, Exploration, Explorer
from pdsim.search.protocol_fuzz import Campaign, fuzz_protocol
from pdsim.workers.base import Workers

_ROUND_EXECUTIONS = 25
_PROTOCOL_ROUND_EXECUTIONS = 200  # each such round starts afresh

OnProgress = Callable[[int, int | None], None]
S = TypeVar("S", bound=AnyScenario)
R = TypeVar("R")


@dataclass(frozen=True)
class Share(Generic[S]):
    """One worker's part of the search."""

    scenario: S
    examples: int | None
    lines_beyond: Scenario | None = None  # watch the lines of the patches that this one lacks
    tried_first: Sequence[Scenario] = ()


@dataclass
class Round:
    found: Exploration
    failure: tuple[Scenario, Finding] | None = None  # of its last execution
    lines_not_run: list[str] = field(default_factory=list)
    cpu_seconds: float = 0


class ParallelExplorer(Explorer):
    def __init__(
        self,
        base: Scenario,
        budget: Budget,
        workers: Workers,
        on_progress: OnProgress | None = None,
        lines_beyond: Scenario | None = None,
    ) -> None:
        super().__init__(base, budget, on_progress=on_progress)
        self.lines_not_run = PatchLines.beyond(base, lines_beyond or base).not_run()
        self._rounds = _rounds(_explore, base, budget, workers, lines_beyond)

    def run(self) -> Exploration:
        try:
            with closing(self._rounds):
                for each in self._rounds:
                    self._merge(each)
                    if self._is_spent():
                        break
        except KeyboardInterrupt:
            self.found.was_interrupted = True
        return self.found

    def _merge(self, round: Round) -> None:
        found = self.found
        found.merge(round.found)
        self.lines_not_run = [line for line in self.lines_not_run if line in round.lines_not_run]
        self._started_cpu_s -= round.cpu_seconds
        if round.failure:
            scenario, finding = round.failure
            if not self._budget.keep_going and finding.verdict != "inconclusive":
                self._rounds.close()  # the others stop now, and not after the shrinking
            self._on_finding(Execution(resolve(scenario), finding, []), finding)
        if self._on_progress:
            self._on_progress(found.executions, self._budget.examples)


def fuzz_protocol_on(
    workers: Workers, scenario: ProtocolScenario, budget: Budget, on_progress: OnProgress | None
) -> Campaign:
    deadline_s = time.monotonic() + (float("inf") if budget.seconds is None else budget.seconds)
    campaign, executions = Campaign(), 0
    try:
        with closing(_rounds(_fuzz_protocol, scenario, budget, workers)) as rounds:
            for campaign in rounds:
                executions += campaign.executions
                if campaign.verdict != "ok" or time.monotonic() > deadline_s:
                    break
                if on_progress:
                    on_progress(executions, budget.examples)
    except KeyboardInterrupt:
        campaign.interrupted = True
        campaign.verdict = campaign.finding.verdict if campaign.finding else "inconclusive"
    campaign.executions = executions
    return campaign


def _rounds(
    search: Callable[[Share[S]], Iterator[R | None]],
    scenario: S,
    budget: Budget,
    workers: Workers,
    lines_beyond: Scenario | None = None,
) -> Generator[R, None, None]:
    """Under a count of examples the workers are heard in turn, so that speed decides nothing.

    A search yields None once its share is spent.
    """
    size, total = min(workers.size, budget.examples or workers.size), budget.examples
    shares = [
        Share(
            replace(scenario, seed=_seed(scenario.seed, index)),
            total and len(range(index, total, size)),
            lines_beyond,
            () if index else budget.tried_first,
        )
        for index in range(size)
    ]
    files = files_of(scenario) + (files_of(lines_beyond) if lines_beyond else [])
    turns = deque(range(size))
    early: defaultdict[int, deque[R | None]] = defaultdict(deque)
    with closing(workers.stream(search, shares, files)) as stream:
        for index, round in stream:
            early[index].append(round)
            if total is None:
                turns = deque([index])
            while turns and early[turns[0]]:
                turn = turns.popleft()
                if (due := early[turn].popleft()) is not None:
                    turns.append(turn)
                    yield due


def _seed(seed: int, index: int) -> int:
    """The first searches as a lone process does. Neighbouring seeds share none of the others."""
    return Random(f"{seed}/{index}").getrandbits(32) if index else seed


# In a worker


def _explore(share: Share[Scenario]) -> Iterator[Round | None]:
    lines = PatchLines.beyond(share.scenario, share.lines_beyond or share.scenario)

    def watched(candidate: Scenario, with_tokens: bool) -> Execution:
        with lines.watching() if share.lines_beyond else nullcontext():
            return execute(candidate, with_tokens)

    explorer = Explorer(share.scenario, Budget(tried_first=share.tried_first), watched)
    executions, features_told = islice(explorer.executions(), share.examples), 0
    while True:
        round, started_cpu_s = Round(Exploration()), time.process_time()
        for execution in islice(executions, _ROUND_EXECUTIONS):
            round.found.count(execution)
            if execution.finding:
                round.failure = execution.scenario, execution.finding
                break
        if not round.found.executions:
            yield None
            return
        round.found.discover(islice(explorer.found.features, features_told, None))
        features_told = len(explorer.found.features)
        round.lines_not_run = lines.not_run()
        round.cpu_seconds = time.process_time() - started_cpu_s
        yield round


def _fuzz_protocol(share: Share[ProtocolScenario]) -> Iterator[Campaign | None]:
    scenario, done = share.scenario, 0
    while share.examples is None or done < share.examples:
        left = _PROTOCOL_ROUND_EXECUTIONS if share.examples is None else share.examples - done
        seeded = replace(scenario, seed=_seed(scenario.seed, -done))
        campaign = fuzz_protocol(
            seeded, seconds=None, examples=min(left, _PROTOCOL_ROUND_EXECUTIONS)
        )
        yield campaign
        done += max(1, campaign.executions)
    yield None
