"""`pdsim check --kernels`: each launch is settled by its races, or else by the search of states."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from pdsim.patches.protocols import load_model, pieces_not_run
from pdsim.protocols.cursor import OutOfBudgetError
from pdsim.protocols.evidence import finding_of
from pdsim.protocols.flashinfer.coverage import lines_not_run, scope_notes
from pdsim.protocols.flashinfer.probes import alternating_probe, kernel_probes, why_left_out
from pdsim.protocols.machine import Machine
from pdsim.protocols.model import Model
from pdsim.protocols.probes import DEFAULTS, Probe, plan_probes
from pdsim.protocols.results import CheckResult
from pdsim.scenario.allreduce import AllReduceScenario
from pdsim.scenario.protocol_keys import ProtocolScenario
from pdsim.search.exhaustive.determinate import Survey, survey
from pdsim.search.exhaustive.forced import schedule_from
from pdsim.search.exhaustive.passes import check_model, memory_model_of
from pdsim.search.exhaustive.races import MOST_READINGS, Race
from pdsim.search.exhaustive.search import OnProgress
from pdsim.sim.protocol import run_protocol

_DEFAULT_MAX_STATES = 100_000  # a state with a thread to an actor costs ten times the model's


def check_kernels(
    scenario: AllReduceScenario, on_progress: OnProgress | None
) -> tuple[CheckResult, ProtocolScenario | None]:
    started_s = time.perf_counter()
    result = CheckResult(
        verdict="inconclusive",
        states=0,
        seconds=0,
        memory_model=memory_model_of(scenario) + "; a plain load must be ordered after its store",
        bounds="",
    )
    check = _Check(scenario, result, on_progress)
    try:
        check.run()
    except OutOfBudgetError as error:
        result.notes.append(f"Stopped early: {error}.")
    except KeyboardInterrupt:
        result.interrupted = True
        result.notes.append("Interrupted before the search had ended.")
    result.notes = [*dict.fromkeys(result.notes), *scope_notes(check.models)]
    result.seconds = round(time.perf_counter() - started_s, 3)
    return result, check.counterexample


@dataclass
class _Check:
    scenario: AllReduceScenario
    result: CheckResult
    on_progress: OnProgress | None
    counterexample: ProtocolScenario | None = None
    models: list[Model] = field(default_factory=list)
    racy: list[tuple[Model, Survey]] = field(default_factory=list)
    stale: tuple[Machine, Probe | None] | None = None

    def run(self) -> None:
        scenario, result = self.scenario, self.result
        probes, left_out = kernel_probes(scenario)
        result.not_exercised = [*plan_probes(scenario)[1], *left_out]
        if not all(map(self._passes, [None, *probes])):
            return
        if scenario.probes and not self.stale and not self._passes_with_the_other_kernel():
            return
        if self.stale:
            self._report(*self.stale)
        elif all(self._search_states(*each) for each in self.racy):
            idle, unused = pieces_not_run(self.models[0])
            result.not_exercised += [*idle, *lines_not_run(self.models)]
            result.verdict = "inconclusive" if unused else "ok"

    def _passes(self, probe: Probe | None) -> bool:
        """A wrong sum or a hang is better evidence than a load that may be stale, so that waits."""
        model, found = self._survey(probe)
        self.models.append(model)
        if found.failed:
            self._report(found.failed, probe, found.forced)
            return False
        if not self.stale and finding_of(found.first, timed=False):
            self.stale = found.first, probe
        if found.races:
            self.racy.append((model, found))
        else:
            self._cover(model)
        if found.is_approximate:
            self.result.notes.append(
                f"Where a poll could see over {MOST_READINGS} mixtures of old and new words, only "
                "those that differ from the complete data in one or two words were tried."
            )
        return True

    def _passes_with_the_other_kernel(self) -> bool:
        """What fails without this kernel is no finding about it."""
        alone, both = alternating_probe(self.scenario)
        if reason := why_left_out(both) or why_left_out(alone):
            self.result.not_exercised.append(reason)
            return True
        found = self._survey(alone)[1]
        if found.failed or found.races or finding_of(found.first, timed=False):
            self.result.not_exercised.append(
                f"{both.purpose}: the other one does not pass by itself; check it with "
                f"algorithm={alone.purpose}"
            )
            return True
        return self._passes(both)

    def _survey(self, probe: Probe | None) -> tuple[Model, Survey]:
        model = load_model(probe.scenario if probe else replace(self.scenario, schedule=()))
        before, report = self.result.states, self.on_progress
        found = survey(model, report and (lambda steps, _: report(before + steps, None)))
        self.result.states += found.steps
        return model, found

    def _search_states(self, model: Model, found: Survey) -> bool:
        result = self.result
        if model.keys.max_states == DEFAULTS.max_states:
            model.keys = replace(model.keys, max_states=_DEFAULT_MAX_STATES)
        searched, self.counterexample = check_model(model, self.on_progress)
        result.states += searched.states
        if searched.verdict == "ok":
            self._cover(model)
            return True
        result.verdict, result.finding = searched.verdict, searched.finding
        result.steps, result.shortest = searched.steps, searched.shortest
        result.interrupted = searched.interrupted
        if searched.finding:
            result.bounds = model.bounds
        else:
            races = "; ".join(found.races[:3])
            result.notes += [f"No order that was tried fails, but these race: {races}."]
        result.notes += searched.notes[:-1]
        return False

    def _cover(self, model: Model) -> None:
        self.result.bounds += "\n" * bool(self.result.bounds) + model.bounds

    def _report(self, machine: Machine, probe: Probe | None, forced: Iterable[Race] = ()) -> None:
        model, result = machine.model, self.result
        self.counterexample = replace(model.keys, schedule=schedule_from(machine), delays=())
        # The evidence comes from the replay, so the search and the simulator have to agree.
        replay = run_protocol(model, self.counterexample)
        assert replay.finding and not replay.notes, replay
        replay.finding.details[:0] = [f"The race behind it: {race.what}." for race in forced]
        result.verdict, result.finding, result.bounds = replay.verdict, replay.finding, model.bounds
        result.steps, result.shortest = sum(map(len, machine.taken)), False
        result.not_exercised = []
        if probe:
            result.notes.insert(0, probe.reason)
