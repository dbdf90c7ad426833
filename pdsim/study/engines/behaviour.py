"""What a scheduler did in one run, in the terms in which a model and a release can be compared."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from pdsim.core import events, queues
from pdsim.core.events import Event
from pdsim.core.pages import page_count
from pdsim.core.result import Result, RunOptions
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.study.engines.runs import run_on

ASPECTS = ("verdict", "outcomes", "tokens", "admissions", "batches", "retractions", "pools")

_ADMISSIONS = (queues.DECODE_TRANSFER, queues.PREFILL_FORWARD, queues.DECODE_RUNNING)
_POOLS = ("pages", "slots")
_SUDDEN = ("corruption", "crash", "stall")


@dataclass
class Recording:
    result: Result
    log: list[tuple[int, str, Event]]  # time, node's name, event

    @property
    def ended_suddenly(self) -> bool:
        """In mid-step. The simulator also sees a wrong read before any token shows it."""
        finding = self.result.finding
        return finding is not None and (finding.verdict in _SUDDEN or "abort" in finding.mechanism)

    @property
    def is_disturbed(self) -> bool:
        has_fault = any(isinstance(event, events.FaultStarted) for _, _, event in self.log)
        return has_fault or self.result.retractions > 0


def record(backend: str, scenario: Scenario, engine_python: str | None = None) -> Recording:
    name, log = resolve(scenario).name, []

    def observe(at_ns: int, node: int, event: Event) -> None:
        log.append((at_ns, name(node), event))

    options = RunOptions(observers=(observe,), engine_python=engine_python)
    return Recording(run_on(backend, scenario, options).result, log)


def behaviour(recording: Recording, until_ns: int | None = None) -> dict[str, dict[Any, Any]]:
    """Each of ASPECTS. Times are left out: only what happened, and its order on each rank."""
    outcomes: dict[int, str] = {}
    tokens: dict[int, list[int]] = defaultdict(list)
    admissions: dict[tuple[str, str], list[int]] = defaultdict(list)
    batches: dict[str, list[tuple[list[int], int]]] = defaultdict(list)
    retractions: dict[str, list[int]] = defaultdict(list)
    in_use: Counter[tuple[str, str]] = Counter()
    for at_ns, node, event in recording.log:
        if until_ns is not None and at_ns >= until_ns:
            break
        match event:
            case events.Submitted():
                outcomes[event.request.id] = "unfinished"
            case events.Resolved():
                outcomes[event.rid] = event.outcome
            case events.FirstToken():
                tokens[event.rid].append(event.token)
            case events.Streamed():
                for rid, token in zip(event.rids * event.steps, event.tokens, strict=True):
                    tokens[rid].append(token)
            case events.Moved(queue=queues.DECODE_RETRACTED):
                retractions[node].append(event.rid)
            case events.Moved() if event.queue in _ADMISSIONS:
                admissions[node, event.queue].append(event.rid)
            case events.Launched():
                batches[node].append((event.rids, event.tokens))
            case events.Acquired() if event.pool in _POOLS:
                in_use[node, event.pool] += page_count(event.runs)
            case events.Released() if event.pool in _POOLS:
                in_use[node, event.pool] -= page_count(event.runs)
            case events.PoolReset():
                in_use[node, event.pool] = 0
    pools = {key: count for key, count in in_use.items() if count}
    verdict = {"verdict": recording.result.verdict}
    aspects: list[dict[Any, Any]] = [verdict, outcomes, tokens, admissions, batches, retractions]
    return dict(zip(ASPECTS, [*aspects, pools], strict=True))


def differences(model: Recording, release: Recording) -> dict[str, str]:
    """For each aspect in which they differ, the first place where they do."""
    until_ns = None
    if model.ended_suddenly and release.ended_suddenly:
        until_ns = min(model.log[-1][0], release.log[-1][0])
    ours, theirs = behaviour(model, until_ns), behaviour(release, until_ns)
    found = {aspect: first_difference(ours[aspect], theirs[aspect]) for aspect in ASPECTS}
    return {aspect: difference for aspect, difference in found.items() if difference}


def first_difference(ours: dict[Any, Any], theirs: dict[Any, Any]) -> str:
    for key in sorted({*ours, *theirs}):
        one, other = ours.get(key), theirs.get(key)
        if one == other:
            continue
        where = " ".join(key) if isinstance(key, tuple) else str(key)
        if isinstance(one, list) and isinstance(other, list):
            pairs = enumerate(zip([*one, None], [*other, None], strict=False))
            index, (one, other) = next((n, pair) for n, pair in pairs if pair[0] != pair[1])
            where += f", entry {index}"
        return f"{where}: {one} in the model, {other} in the engine"
    return ""
