"""`pdsim run --backend sglang`."""

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.request import Workload
from pdsim.core.result import Run, RunOptions
from pdsim.judge.judge import Judge
from pdsim.judge.view import WorldView
from pdsim.patches.load import load_parts
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.load import scenario_from_dict
from pdsim.scenario.resolve import resolve
from pdsim.scenario.schema import Scenario
from pdsim.scenario.sglang import LIFE_CYCLE, RELEASES, obstacles
from pdsim.sim.run import Driver
from pdsim.workloads import open_workload
from pdsim_backends.engines.sglang.installation import Installation, find_python, open_installation
from pdsim_backends.engines.sglang.launch import Launcher
from pdsim_backends.engines.sglang.world import SglangWorld

_SKIPPED_CHECKS = (
    "KV provenance (tokens are checked against the plain computation)",
    "leaks of table rows and cache locks",
)
_STEPS_WITHOUT_PROGRESS = 200_000
# Chunks, a cached prefix, an early stop and a retraction, with nothing that should go wrong.
_CONTROL = {
    "model": "toy",
    "timing": {},
    "prefill": {"chunked_prefill_size": 16, "max_total_tokens": 256},
    "decode": {"max_total_tokens": 100, "num_reserved_decode_tokens": 4},
    "workload": {
        "script": [
            {"input_tokens": 20, "output_tokens": 40, "prefix_tokens": 8},
            {"input_tokens": 12, "output_tokens": 50, "prefix_tokens": 8},
            {"at_s": 2, "input_tokens": 9, "output_tokens": 3, "max_new_tokens": 8},
        ]
    },
}


def run(deployment: Deployment, workload: Workload, options: RunOptions) -> Run:
    if options.transport not in (None, "mooncake"):
        raise InputError("--backend sglang moves KV with Mooncake; leave --transport out")
    if found := obstacles(deployment):
        raise InputError("SGLang cannot run this scenario on a CPU:\n  " + "\n  ".join(found))
    python = find_python(options.sglang_python, deployment.scenario.scheduler)
    installation = open_installation(python)
    if installation.version not in RELEASES.values() and not installation.is_vetted:
        _vet(installation)
    outcome = _run(installation, deployment, workload, options)
    outcome.result.transport = "mooncake"
    outcome.result.notes += _notes(installation, deployment.scenario)
    return outcome


def _run(
    installation: Installation, deployment: Deployment, workload: Workload, options: RunOptions
) -> Run:
    deployment = replace(deployment, life_cycle=LIFE_CYCLE)
    parts = load_parts(deployment.scenario)  # for the router
    judge = Judge(
        deployment, WorldView("sglang", skipped_checks=_SKIPPED_CHECKS), options.observers
    )
    launcher = Launcher(installation, deployment)
    try:
        world = SglangWorld(deployment, judge, launcher, options.timeout_s)
        try:
            world.start(parts, workload)
            Driver(world, workload, options, _STEPS_WITHOUT_PROGRESS).run()
            judge.close()
            judge.recheck_tokens()
        finally:
            world.close()
    finally:
        launcher.close()
    return judge.conclude()


def _vet(installation: Installation) -> None:
    scenario = scenario_from_dict(_CONTROL)
    assert isinstance(scenario, Scenario)
    try:
        result = _run(installation, resolve(scenario), open_workload(scenario), RunOptions()).result
        failure = result.finding and f"{result.verdict}: {result.finding.summary}"
    except InputError as error:
        failure = str(error)
    if failure:
        raise InputError(
            f"SGLang {installation.version} is not a release that pdsim knows "
            f"({', '.join(RELEASES.values())}), and it failed a run without faults: {failure}"
        )
    installation.is_vetted = True


def _notes(installation: Installation, scenario: Scenario) -> list[str]:
    notes = [f"SGLang {installation.version} ran; times are the scenario's, not measurements"]
    if installation.is_vetted:
        notes.append("pdsim does not know this release, but it passed a run without faults")
    if scenario.patches:
        notes.append("the patches apply to the router alone: SGLang's schedulers ran as they are")
    if not installation.is_isolated:
        notes.append(
            "no network namespace could be made, so Mooncake listened on every interface, "
            "without authentication"
        )
    return notes
