"""The newest SGLang: its features and topologies, in memory and over the real transports."""

import pytest
from pdsim_backends.engines.engine import Engine

import pdsim
from pdsim.core.result import RunOptions
from tests.interop.releases import CURRENT, PYTHONS, needs_current, with_statements

pytestmark = [pytest.mark.interop, needs_current]

# Chunks, shared and cached prefixes, an early stop, and at page size 1 a retraction.
MIXED = {
    "model": "toy",
    "timing": {},
    "prefill": {"chunked_prefill_size": 16, "max_total_tokens": 256},
    "decode": {"max_total_tokens": 80, "num_reserved_decode_tokens": 2},
    "workload": {
        "script": [
            {"input_tokens": 28, "output_tokens": 16, "prefix_tokens": 20},
            {"input_tokens": 26, "output_tokens": 16, "prefix_tokens": 20},
            {"at_s": 1, "input_tokens": 23, "output_tokens": 3, "prefix_tokens": 20},
            {"at_s": 1, "input_tokens": 9, "output_tokens": 3, "max_new_tokens": 8},
        ]
    },
}


def arguments(role, **values):
    return [f"{role}.engine_args={values}"]


def dp_attention(role):
    return [f"{role}.tp_size=2", f"{role}.dp_size=2", f"{role}.enable_dp_attention=true"]


NIXL = arguments("prefill", disaggregation_transfer_backend="nixl")
TOPOLOGIES = {
    "plain": [],
    "no overlap": [f"{role}.disable_overlap_schedule=true" for role in ("prefill", "decode")],
    "TP 2": ["prefill.tp_size=2", "decode.tp_size=2"],
    "TP 2 to 1": ["prefill.tp_size=2"],
    "TP 1 to 2": ["decode.tp_size=2"],
    "PP 2": ["prefill.pp_size=2"],
    "DP attention on prefill": [*dp_attention("prefill"), "prefill.chunked_prefill_size=32"],
    "DP attention on decode": dp_attention("decode"),
    "decode radix cache": arguments("decode", disaggregation_decode_enable_radix_cache=True),
    "optimistic prefill": arguments("prefill", optimistic_prefill_attempts=2),
    "late allocation": arguments(
        "decode", disaggregation_decode_allocation_policy="prefill_complete"
    ),
    "NIXL": NIXL,
    "NIXL, TP 2 to 1": [*NIXL, "prefill.tp_size=2"],
}


def run(scenario, *overrides, **options):
    options.setdefault("transport", "memory")
    return pdsim.run(
        scenario, overrides, backend="sglang", engine_python=PYTHONS[CURRENT], **options
    ).result


@pytest.fixture(scope="module")
def right_tokens():
    return pdsim.run(MIXED).result.tokens_digest


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_tokens_are_right_in_memory(topology, page_size, right_tokens):
    result = run(MIXED, f"page_size={page_size}", *TOPOLOGIES[topology])
    assert (result.verdict, result.completed, result.tokens_digest) == ("ok", 4, right_tokens)


@pytest.mark.parametrize(
    ("topology", "page_size"),
    [
        pytest.param(name, size, marks=[] if (name, size) == ("NIXL", 16) else pytest.mark.slow)
        for name in TOPOLOGIES
        for size in (1, 16)
    ],
)
def test_tokens_are_right_over_the_real_transport(topology, page_size, right_tokens):
    transport = "nixl" if "NIXL" in topology else "mooncake"
    result = run(MIXED, f"page_size={page_size}", *TOPOLOGIES[topology], transport=transport)
    assert (result.verdict, result.completed, result.tokens_digest) == ("ok", 4, right_tokens)


def test_memory_and_the_real_transport_give_the_same_events():
    faults = [{"kind": "fail_write", "request": 2}, {"kind": "abort", "request": 1, "at_s": 0.2}]
    scenario = MIXED | {"faults": faults}
    assert run(scenario).digest == run(scenario, transport="mooncake").digest


@pytest.mark.parametrize("topology", ["TP 2", "NIXL", "decode radix cache"])
def test_a_scheduler_that_is_put_back_behaves_as_a_new_one(topology):
    """Even after a run that has left it a banned session, leaked rooms and a full cache."""
    scenario = pdsim.load(MIXED, TOPOLOGIES[topology])
    faults = [
        {"kind": "fail_write", "request": 2},
        {"kind": "lose_leg", "role": "prefill", "request": 3},
    ]
    harmful = pdsim.load(MIXED | {"faults": faults}, TOPOLOGIES[topology])
    options = RunOptions(engine_python=PYTHONS[CURRENT], transport="memory")
    engine = Engine("sglang", scenario, options, "run")
    first = engine.execute(scenario, is_fresh=True).run.result
    assert engine.execute(harmful).run.result.failed
    assert engine.execute(scenario).run.result.digest == first.digest


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("decode.engine_args={num_continous_steps: 2}", "num_continous_steps: SGLang has no such"),
        ("decode.engine_args={page_size: 2}", "set page_size instead"),
        ("stand_ins={router_leaves: true}", "router_leaves_other_leg"),
        ("decode.engine_args={retraction_policy: priority}", "requires --enable-priority"),
        ("prefill.engine_args={schedule_policy: oldest}", "oldest"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(override, message):
    with pytest.raises(pdsim.InputError, match=message):
        run(MIXED, override)


def test_a_run_keeps_what_an_operator_would_have(tmp_path):
    lost = MIXED | {"faults": [{"kind": "lose_leg", "role": "decode", "request": 3}]}
    run(lost, transport="mooncake", out=tmp_path)
    kept = {path.name: path.read_text() for path in (tmp_path / "engine").iterdir()}
    assert "[2026-01-01 00:05:01" in kept["prefill0.log"]  # the bootstrap timeout
    assert "event_loop_overlap_disagg_decode (sglang/" in kept["stacks-decode0.txt"]
    assert "sglang:num_prefill_bootstrap_queue_reqs" in kept["metrics-prefill0-300.txt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "outcome"),
    [
        ("while True: pass", "livelock"),
        ("raise ValueError('planted')", "crash"),
        ("self.token_to_kv_pool_allocator.alloc(1)", "leak"),
        (
            "from sglang.srt.managers.io_struct import FreezeGCReq\n"
            "self.ipc_channels.send_to_tokenizer.send_output(FreezeGCReq())",
            "sent a FreezeGCReq, which pdsim does not know",
        ),
        ("import zmq; zmq.Context().socket(zmq.ROUTER)", "opened a ZeroMQ socket of type"),
    ],
)
def test_a_branch_gets_a_finding_or_a_refusal_and_never_a_pass(statement, outcome, tmp_path):
    edit = "srt/disaggregation/decode.py", "process_decode_queue", statement
    tree = with_statements(tmp_path, [edit])
    if " " in outcome:
        with pytest.raises(pdsim.InputError, match=outcome):
            run(MIXED, engine_path=str(tree))
    else:
        assert run(MIXED, engine_path=str(tree)).verdict == outcome
