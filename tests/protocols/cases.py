"""The bundled protocol scenarios with their expected verdicts, and helpers to check them."""

import json

from pdsim.scenario.load import load_scenario
from pdsim.search.exhaustive.check import check_protocol

INCIDENTS = {
    "subnormal-flushed-to-sentinel": "deadlock",
    "float-compare-matches-positive-zero": "deadlock",
    "clear-extent-from-current-call": "corruption",
    "no-barrier-after-sentinel-fill": "deadlock",
    "rendezvous-on-wrong-group": "deadlock",
    "message-exceeds-workspace": "deadlock",
    "barrier-counter-overrun": "deadlock",
    "flag-visible-before-data": "corruption",
    "host-epoch-frozen-in-graph": "corruption",
    "two-streams-one-workspace": "deadlock",
    "rank-local-window-registration": "deadlock",
    "allocation-failure-skips-registration": "deadlock",
}
BROKEN = INCIDENTS | {
    "review-no-device-sync": "deadlock",
    "review-flags-not-zeroed": "corruption",
    "review-multicast-query": "crash",
    "stage-offset-misaligned": "crash",
    "lamport-pdl-early-read": "corruption",
    "lamport-restore-without-fill": "corruption",
    "phase-grids-differ": "corruption",
    "lamport-two-buffers": "deadlock",
    "lamport-one-buffer": "corruption",
    "lamport-16-bit-fill": "corruption",
    "lamport-torn-packet": "corruption",
    "lamport-unsanitized": "deadlock",
    "lamport-late-block": "deadlock",
    "lamport-host-round-in-graph": "corruption",
    "phase-growing-grid": "corruption",
    "shm-ring-unfenced": "corruption",
    "window-offsets-differ": "corruption",
    "mailbox": "corruption",
}
CORRECT = [
    "review-fp32-fill-on-bf16",
    "lamport",
    "lamport-three-ranks",
    "lamport-mixed",
    "lamport-blocking-copy",
    "phase-own-row-last",
    "signal-pad",
    "shm-ring",
]


def scenario(**keys):
    return load_scenario({"kind": "allreduce"} | keys)


def check(**keys):
    """As given, with no probes."""
    alone = {} if "kind" in keys else {"probes": False}
    return check_protocol(scenario(**alone, **keys))[0]


def verdict(**keys):
    return check(**keys).verdict


def changed(given, **keys):
    return load_scenario(given, [f"{key}={json.dumps(value)}" for key, value in keys.items()])


def repaired(given):
    return changed(given, **given.repair)
