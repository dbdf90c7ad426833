"""Fits a profile to served benchmarks, by simulating each of them at every step of the fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import astuple, replace

from pdsim.core.errors import InputError
from pdsim.core.events import Event, Launched
from pdsim.core.result import Result, RunOptions
from pdsim.importers.benchmarks.served import Served
from pdsim.scenario.calibration import Reach
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.hardware import Hardware
from pdsim.sim.run import run
from pdsim.study.calibrate.engine_fit import beyond_peaks
from pdsim.study.calibrate.fit import residual_of
from pdsim.study.calibrate.solver import Floats, determined, minimise
from pdsim.study.calibrate.terms import HOST, HTTP, KV, MATMUL, WEIGHTS, scaled
from pdsim.study.validate.rebuild import rebuild

_TERMS = (WEIGHTS, HOST, MATMUL, HTTP, KV)
_PRIOR = 0.03
# A median of a simulation jumps by a percent or two, so steps are wide and an effect must be large.
_STEP, _LEAST_EFFECT, _ROUNDS = 0.15, 0.15, 4


@dataclass
class _Largest:
    prefill_tokens: int = 0
    decode_batch_size: int = 0

    def see(self, at_ns: int, node: int, event: Event) -> None:
        if isinstance(event, Launched) and event.kind == "prefill":
            self.prefill_tokens = max(self.prefill_tokens, event.tokens)
        elif isinstance(event, Launched):
            self.decode_batch_size = max(self.decode_batch_size, len(event.rids))


def fit_served(
    deployment: Deployment, profile: Hardware, runs: Sequence[Served], say: Callable[[str], None]
) -> Hardware:
    """Only the terms that `profile` leaves undetermined move."""
    assert profile.calibration
    terms = [term for term in _TERMS if term in profile.calibration.undetermined]
    compared = [(index, name) for index, each in enumerate(runs) for name in _figures_of(each)]
    measured = np.array([runs[index].figures[name] for index, name in compared])

    def hardware(logs: Floats) -> Hardware:
        return scaled(profile, dict(zip(terms, np.exp(logs).tolist(), strict=True)))

    def errors_at(logs: Floats) -> Floats:
        candidate = replace(deployment, hardware=hardware(logs))
        results = [_simulate(candidate, each)[0] for each in runs]
        return np.array(np.log([getattr(results[i], name) for i, name in compared] / measured))

    say("simulating the served runs")
    logs = np.zeros(len(terms))
    errors = errors_at(logs)
    columns = [errors_at(step) - errors for step in _STEP * np.eye(len(terms))]
    slopes = np.array(columns).reshape(len(terms), len(errors)).T / _STEP
    moving = determined(slopes, _LEAST_EFFECT)
    spread = np.eye(len(terms))[:, moving]

    def misfit(trial: Floats) -> Floats:
        linear = errors + slopes @ (spread @ trial - logs)
        return np.concatenate([linear, _PRIOR * trial, beyond_peaks(hardware(spread @ trial))])

    for count in range(_ROUNDS if moving else 0):
        say(f"fitting to them, round {count + 1} of at most {_ROUNDS}")
        trial = spread @ minimise(misfit, logs[moving])
        trial_errors = errors_at(trial)
        if trial_errors @ trial_errors >= errors @ errors:
            break
        logs, errors = trial, trial_errors

    fitted, calibration = hardware(logs), profile.calibration
    reaches = [_simulate(replace(deployment, hardware=fitted), each)[1] for each in runs]
    moved = [terms[index] for index in moving]
    served = residual_of(measured * np.exp(errors), measured)
    calibration = replace(
        calibration,
        reach=Reach(*map(max, *map(astuple, (calibration.reach, *reaches)))),
        residuals=calibration.residuals | {"served": served},
        undetermined=tuple(term for term in calibration.undetermined if term not in moved),
    )
    return replace(fitted, calibration=calibration)


def _figures_of(served: Served) -> list[str]:
    """A median where there is one, since a few cold requests can move a mean far."""
    names = []
    for latency in ("ttft_ms", "tpot_ms"):
        given = (f"{each}_{latency}" for each in ("median", "mean"))
        names += [name for name in given if served.figures.get(name)][:1]
    if served.total_output_tokens <= served.completed:
        names = [name for name in names if "tpot" not in name]
    if not names:
        raise InputError(f"the run on line {served.line} has no TTFT or TPOT to fit to")
    return names


def _simulate(deployment: Deployment, served: Served) -> tuple[Result, Reach]:
    largest = _Largest()
    workload = rebuild(served, deployment.scenario, deployment.model.vocab_size)
    outcome = run(deployment, workload, RunOptions(observers=(largest.see,)))
    result = outcome.result
    if result.verdict != "ok" or result.completed < result.submitted:
        raise InputError(
            f"the scenario completes {result.completed:,} of the {result.submitted:,} requests of "
            f"the run on line {served.line}; give it the layout and pools of that server"
        )
    prompt = max(each.input_tokens for each in outcome.requests)
    context = max(each.input_tokens + each.output_tokens for each in outcome.requests)
    batch_size = largest.decode_batch_size
    return result, Reach(largest.prefill_tokens, prompt, batch_size, batch_size * context)
