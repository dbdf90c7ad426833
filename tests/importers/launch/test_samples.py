"""Each kind of launch file. The samples are model-written, after the shapes of public ones."""

import gzip
from pathlib import Path

import pytest

from pdsim.importers.launch.conversion import convert_launches
from pdsim.importers.launch.flags import nested
from pdsim.importers.launch.read import read_command, read_file
from pdsim.importers.launch.scenario_text import scenario_of
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve

SAMPLES = Path(__file__).with_name("samples")
VLLM = {"engine": "vllm", "page_size": 64, "transfer.mode": "pull"}


def both(**keys):
    return {f"{role}.{key}": value for role in ("prefill", "decode") for key, value in keys.items()}


def attention_groups(role, tp_size, dp_size):
    keys = {"tp_size": tp_size, "dp_size": dp_size, "enable_dp_attention": True}
    return {f"{role}.{key}": value for key, value in keys.items()}


EXPECTED = {
    "servers-in-loops.sh": both(replicas=4),
    "folded-command.yaml": both(tp_size=2),
    "folded-command-late-flags.yaml": both(tp_size=4) | {"page_size": 64},
    "dynamo-workers.sh": both(tp_size=2),
    "vllm-pair.sh": both(tp_size=2) | VLLM,
    "second-node-only.sh": both(tp_size=16),
    "current-flags.sh": attention_groups("decode", 8, 8)
    | {"prefill.pp_size": 2, "decode.max_total_tokens": 5_000_000},
    "leader-worker-sets.yaml": attention_groups("decode", 16, 16)
    | {"prefill.replicas": 3, "prefill.tp_size": 16, "decode.replicas": 2}
    | {"page_size": 64, "timeouts.bootstrap_s": 600},
    "role-based-group.yaml": {"prefill.replicas": 2, "prefill.tp_size": 4}
    | {"decode.replicas": 3, "decode.tp_size": 2, "router.policy": "random"},
    "dynamo-graph.yaml": VLLM
    | attention_groups("decode", 32, 32)
    | {"model": "deepseek-v3", "page_size": 128, "decode.max_running_requests": 256}
    | {"prefill.replicas": 2, "prefill.tp_size": 16, "prefill.chunked_prefill_size": 16384}
    | {"prefill.disable_radix_cache": True, "router.policy": "cache_aware"}
    | {"transfer.mode": "push"},  # it names no connector
    "compose.yaml": VLLM
    | {"page_size": 16, "prefill.replicas": 2, "prefill.tp_size": 2, "decode.tp_size": 4},
    "servers.log": attention_groups("prefill", 4, 2)
    | attention_groups("decode", 8, 8)
    | {"page_size": 64, "prefill.chunked_prefill_size": 8192, "decode.replicas": 2},
    "vllm.log": VLLM
    | {"prefill.tp_size": 2, "prefill.disable_radix_cache": True, "decode.dp_size": 2},
}
SAVED = {
    "as it is": str.encode,
    "on Windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "from a pager": lambda text: f"\x1b[32m{text}\x1b[0m".encode(),
    "from a web page": lambda text: text.replace(" --", "\xa0--").encode(),
    "gzipped": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


def scenario(keys):
    return load_scenario(nested({"model": "qwen3-8b"} | keys), validate=False)


@pytest.mark.parametrize("save", SAVED)
@pytest.mark.parametrize("name", EXPECTED)
def test_a_sample_gives_its_deployment(tmp_path, name, save):
    (tmp_path / "saved").write_bytes(SAVED[save]((SAMPLES / name).read_text()))
    found = read_file(tmp_path / "saved", {})
    conversion = convert_launches(found.launches)
    assert scenario(conversion.keys) == scenario(EXPECTED[name])
    warnings = found.warnings + conversion.warnings
    assert [each for each in warnings if "decode is named beside it" not in each] == []
    assert "hunter2" not in repr(conversion)


def test_a_pool_is_capped_at_what_fits():
    conversion = convert_launches(read_file(SAMPLES / "current-flags.sh", {}).launches)
    capped = scenario_of(conversion, ())
    unlimited = load_scenario(capped, ["decode.max_total_tokens=null"])
    assert capped.decode.max_total_tokens == resolve(unlimited).capacities["decode"].pages < 10**6
    assert "capped from 5,000,000" in conversion.warnings[0]


@pytest.mark.parametrize(
    ("role", "command", "keys", "unmodelled"),
    [
        (
            "decode",
            "--speculative-algorithm NEXTN --speculative-num-draft-tokens 3 --enable-lora "
            "--disaggregation-decode-enable-radix-cache --enable-hierarchical-cache",
            {"speculative.num_draft_tokens": 3, "lora.max_loras_per_batch": 8}
            | {"decode.enable_radix_cache": True},
            ["--enable-hierarchical-cache"],
        ),
        (
            "prefill",
            "--enable-hierarchical-cache --hicache-ratio 3 --speculative-algorithm NGRAM "
            "--speculative-num-draft-tokens 3",
            {"prefill.enable_hierarchical_cache": True, "prefill.hicache_ratio": 3},
            ["--speculative-algorithm", "--speculative-num-draft-tokens"],
        ),
        (
            "decode",
            "vllm serve --enable-lora --max-loras 4 --speculative-config "
            """'{"method": "deepseek_mtp", "num_speculative_tokens": 1}' --kv-transfer-config """
            """'{"kv_connector": "NixlConnector", "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"kv_lease_duration": 12}}'""",
            VLLM
            | {"speculative.num_draft_tokens": 2, "lora.max_loras_per_batch": 5}
            | {"transfer.kv_load_failure_policy": "recompute", "transfer.lease_s": 12},
            ["--kv-transfer-config"],
        ),
    ],
)
def test_the_schedulers_features_are_switched_on(role, command, keys, unmodelled):
    conversion = convert_launches(read_command(command, role, {}).launches, "qwen3-8b")
    assert scenario(conversion.keys) == scenario(keys)
    assert conversion.unmodelled == [f"{role}: {flag}" for flag in unmodelled]
    assert ("accept_length" in str(conversion.warnings)) == ("speculative" in str(keys))


@pytest.mark.parametrize(
    ("config", "warns"), [("$(cat kv.json)", True), ("MooncakeConnector", False)]
)
def test_a_connector_that_may_pull_is_not_taken_to_push_in_silence(config, warns):
    launches = read_command(f'vllm serve --kv-transfer-config "{config}"', "decode", {}).launches
    assert ("taken to push" in str(convert_launches(launches, "qwen3-8b").warnings)) == warns
