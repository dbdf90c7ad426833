"""Each documented piece is on the path of every loop and scheduler that makes its decision."""

import json
from inspect import iscoroutinefunction
from types import SimpleNamespace

import pytest

from pdsim import patches
from pdsim.core.result import RunOptions
from pdsim.patches import load
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.sim.run import simulate
from pdsim.workloads import open_workload
from tests.engine.features import busy
from tests.patches.surface import PIECES

NO_OVERLAP = {"disable_overlap_schedule": True}
DP = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
LOOPS = {
    "overlap": ({}, {}),
    "normal": (NO_OVERLAP, NO_OVERLAP),
    "pipeline": ({"pp_size": 2}, {}),
    "dp": (DP, DP),
}
ONE = [{"input_tokens": 9, "output_tokens": 3}]


def at(point, **fault):
    return {"when": {"point": point}, **fault}


def late_write(by_ms):
    return {"kind": "delay_write", "by_ms": by_ms}


# Between them they make every decision. They are apart since a release's bug ends a run.
SITUATIONS = [
    {"script": ONE},
    {"script": [{"input_tokens": 4, "output_tokens": 18}] * 4},
    {"script": ONE, "faults": [at("decode.transfer", kind="abort", request=0)]},
    {"script": ONE, "faults": [late_write(400), at("prefill.inflight", kind="abort", request=0)]},
    {"script": ONE, "faults": [at("prefill.forward", kind="abort", request=0)]},
    {"script": ONE, "faults": [{"kind": "fail_write"}]},
    {"script": ONE, "faults": [{"kind": "fail_lookup"}]},
    {"script": ONE, "faults": [{"kind": "delay_leg", "request": 0, "role": "prefill", "by_ms": 9}]},
    {"script": ONE, "faults": [{"kind": "lose_leg", "request": 0, "role": "decode"}]},
    {"script": ONE, "faults": [{"kind": "lose_leg", "request": 0, "role": "prefill"}]},
    *(
        {"script": [ONE[0] | {"at_s": 0.1}], "faults": [{"kind": "flush_cache", "role": role}]}
        for role in ("prefill", "decode")
    ),
]
QUARANTINE = {"poll_quarantine", "is_settled"}
# Decisions that a release never makes: 0.5.3 frees at once and tells nobody, and so does the
# prefill side of 0.5.23.
NEVER_MADE = {
    "sglang-0.5.3": {
        *((role, "Scheduler", name) for role in ("prefill", "decode") for name in QUARANTINE),
        ("decode", "KVReceiver", "is_settled"),
        ("prefill", "KVSender", "on_cancel"),
    },
    "sglang-0.5.23": {("prefill", "Scheduler", name) for name in QUARANTINE},
}


# Those of pull, which has situations of its own.
PULL_ROLES = {
    "PullRouter": None,
    "KVHolder": "prefill",
    "KVReader": "decode",
    "RecomputingScheduler": "decode",
}
PULL_FAULTS = [
    [late_write(300)],
    [{"kind": "fail_write"}],
    [{"kind": "delay_leg", "request": 0, "role": "decode", "by_ms": 900}],
    [late_write(50), at("decode.read", kind="abort", request=0)],
]
FEATURE_PARTS = {"Speculation", "HybridMemory", "HostTier", "Adapters", "Priorities"}


def decisions(loop):
    for part, name in PIECES:
        if part in PULL_ROLES or part in FEATURE_PARTS:
            continue
        if (part == "PipelineScheduler" and loop != "pipeline") or (
            name == "dp_sync" and loop != "dp"
        ):
            continue
        if part in ("Router", "Policy", "Courier"):
            roles = [None]
        elif part.startswith(("Decode", "KVReceiver")) or name in ("offload", "restore"):
            roles = ["decode"]
        elif part in ("Scheduler", "KVMemory") and not name.endswith("_prefix"):
            roles = ["prefill", "decode"]
        else:
            roles = ["prefill"]
        yield from ((role, part, name) for role in roles)


def patch_of(pieces, on_call):
    """Each piece calls `on_call` with the decision, and then does as it did."""

    def replacement(holder, part, name):
        def note(self):
            place = getattr(getattr(self, "scheduler", self), "place", None)
            on_call((place and place.role, part, name))

        def plain(self, *args, **keywords):
            note(self)
            return getattr(super(holder.mixin, self), name)(*args, **keywords)

        async def awaited(self, *args, **keywords):
            return await plain(self, *args, **keywords)

        return awaited if iscoroutinefunction(getattr(getattr(patches, part), name)) else plain

    mixins = {}
    for part in dict.fromkeys(part for part, _ in pieces):
        holder = SimpleNamespace()
        methods = {name: replacement(holder, part, name) for each, name in pieces if each == part}
        holder.mixin = mixins[part] = type(part, (getattr(patches, part),), methods)
    return type("Probe", (patches.Patch,), mixins)


def verdict_of(monkeypatch, patch, scenario):
    monkeypatch.setattr(load, "load_patch", lambda name: patch)
    judge = simulate(resolve(scenario), open_workload(scenario), RunOptions(), False)
    return judge.finding.verdict if judge.finding else "ok"


def scenarios(scheduler, loop):
    prefill, decode = LOOPS[loop]
    tight = {"max_total_tokens": 28, "num_reserved_decode_tokens": 0, "clip_max_new_tokens": 1}
    for situation in SITUATIONS:
        yield load_scenario(
            {
                "model": "toy",
                "scheduler": scheduler,
                "patches": ["h2-transfers-unpolled-while-retracted"],  # stands for the probe
                "timing": {"prefill_ms": 20, "decode_ms": 10},
                "timeouts": {"bootstrap_s": 1, "waiting_s": 2, "heartbeat_interval_s": 0.1},
                "prefill": prefill | {"max_total_tokens": 64},
                "decode": decode | tight,
                "workload": {"script": situation["script"]},
                "faults": situation.get("faults", []),
            }
        )


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    "scheduler",
    [
        "reference",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("sglang-base", "sglang-0.5.3", "sglang-0.5.23")
        ),
    ],
)
def test_a_piece_that_raises_is_reached(monkeypatch, scheduler, loop):
    reached_in = {}
    for scenario in scenarios(scheduler, loop):
        probe = patch_of(PIECES, lambda decision: reached_in.setdefault(decision, scenario))  # noqa: B023
        verdict_of(monkeypatch, probe, scenario)
    expected = set(decisions(loop)) - NEVER_MADE.get(scheduler, set())
    assert sorted(expected - reached_in.keys(), key=str) == []
    for decision in sorted(expected, key=str):
        raised = []

        def fail(made):
            if made == decision:  # noqa: B023
                raised.append(made)  # noqa: B023
                raise RuntimeError("reached")

        verdict = verdict_of(monkeypatch, patch_of([decision[1:]], fail), reached_in[decision])
        assert raised, decision
        # A transfer thread of 0.5.3 dies unseen.
        assert verdict == "crash" or (scheduler, decision[1]) == ("sglang-0.5.3", "KVSender")


@pytest.mark.parametrize("loop", LOOPS)
def test_each_piece_of_pull_is_reached(monkeypatch, loop):
    reached, plain = set(), next(scenarios("reference", loop))
    transfer = "transfer={mode: pull, lease_s: 0.6, kv_load_failure_policy: recompute}"
    for faults in PULL_FAULTS:
        scenario = load_scenario(plain, [transfer, f"faults={json.dumps(faults)}"])
        assert verdict_of(monkeypatch, patch_of(PIECES, reached.add), scenario) == "ok"
    expected = {(PULL_ROLES[part], part, name) for part, name in PIECES if part in PULL_ROLES}
    assert expected - reached == set()


@pytest.mark.parametrize("loop", LOOPS)
def test_each_piece_of_a_feature_is_reached(monkeypatch, loop):
    keys = ["patches=[h2-transfers-unpolled-while-retracted]", "workload.requests=40"]
    for role, side in zip(("prefill", "decode"), LOOPS[loop], strict=True):
        keys += [f"{role}.{key}={json.dumps(value)}" for key, value in side.items()]
    reached, scenario = set(), busy("all", *keys)
    assert verdict_of(monkeypatch, patch_of(PIECES, reached.add), scenario) == "ok"
    expected = {piece for piece in PIECES if piece[0] in FEATURE_PARTS}
    assert expected - {decision[1:] for decision in reached} == set()
