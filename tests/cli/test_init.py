import json
import re
from pathlib import Path

import pytest

from pdsim.scenario.bundled_models import BUNDLED_MODELS
from pdsim.scenario.load import load_scenario

SERVER = "python -m sglang.launch_server --model-path meta-llama/Meta-Llama-3.1-8B-Instruct"
SCRIPT = r"""#!/bin/bash
# don't mind this quote, or python -m sglang.launch_server in a comment
MODEL=Qwen/Qwen3-8B
export SGLANG_DISAGGREGATION_WAITING_TIMEOUT=600
COMMON="--page-size 64 --kv-cache-dtype fp8_e4m3 --trust-remote-code"
CUDA_VISIBLE_DEVICES=0,1 python3 -m sglang.launch_server --model-path $MODEL $COMMON \
  --disaggregation-mode prefill --tp ${TP:-2} --chunked-prefill-size -1 --api-key hunter2 \
  --json-model-override-args '{"a": "#"}' --disable-radix-cache 2>&1 | tee log &
sglang serve "$MODEL" $COMMON --disaggregation-mode decode --tp-size=4 --dp 2 --port 1 \
  --enable-dp-attention --speculative-algorithm EAGLE > d.log &
sglang serve "$MODEL" $COMMON --disaggregation-mode decode --tp-size=4 --dp 2 --port 2 \
  --enable-dp-attention
sglang serve "$MODEL" --disaggregation-mode decode --node-rank 1; touch ran
python -m sglang_router.launch_router --pd-disaggregation --policy power_of_two
"""


def test_the_template_runs_and_states_the_defaults(pdsim):
    assert pdsim("init").status == 0
    assert load_scenario("scenario.yaml", ["workload={}"]) == load_scenario({})
    uncommented = re.sub(r"(?m)^faults: \[\]\n|^# (?=faults|-)", "", pdsim("init", "-").out)
    Path("crash.yaml").write_text(uncommented)
    assert len(load_scenario("crash.yaml").faults) == 1


def test_a_file_is_never_overwritten(pdsim):
    Path("scenario.yaml").write_text("mine")
    assert "wrote scenario-2.yaml" in pdsim("init").out
    assert Path("scenario.yaml").read_text() == "mine"


def test_a_launch_script(pdsim):
    Path("launch.sh").write_bytes(SCRIPT.replace("\n", "\r\n").encode())
    done = pdsim("init", "--script", "launch.sh", "--hardware", "a100-sxm")
    assert load_scenario("scenario.yaml", ["workload={}"]) == load_scenario(
        {
            "model": "qwen3-8b",
            "hardware": "a100-sxm",
            "kv_cache_dtype": "fp8",
            "page_size": 64,
            "prefill": {"tp_size": 2, "chunked_prefill_size": -1, "disable_radix_cache": True},
            "decode": {"replicas": 2, "tp_size": 4, "dp_size": 2, "enable_dp_attention": True},
            "router": {"policy": "power_of_two"},
            "timeouts": {"waiting_s": 600},
        }
    )
    assert re.findall("not modelled: (.*)", done.out) == [
        "prefill: --json-model-override-args",
        "decode: --speculative-algorithm",
    ]
    text = Path("scenario.yaml").read_text()
    assert "--speculative-algorithm" in text and "--api-key" in text and "hunter2" not in text
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "line",
    [
        "{server} --host a \\ --tp 2 \\ --max-total-tokens 32000",
        "{server} --host a \u2013tp\u00a02 \u2014max-total-tokens 32000",
        "{server} --tensor-parallel 2 --max-total 32k",
        "{server} --tp 2 --max-total-tokens 0.032M",
        "bash -c 'N=2; {server} --tp $N --max-total-tokens 32000 > log' &",
        """ssh b "docker exec c bash -c '{server} --tp 2 --max-total-tokens 32000'" """,
        'RUN="{server} --tp 2"\n$RUN --max-total-tokens 32000',
        'pkill -f sglang.launch_server; echo "{server}"\n{server} --tp 2 --max-total-tokens 32000',
    ],
)
def test_other_spellings_of_a_launch(pdsim, line):
    decode = line.format(server=f"{SERVER} --disaggregation-mode decode")
    Path("launch.sh").write_text(f"{decode}\n{SERVER} --disaggregation-mode prefill", "utf-8")
    assert "not modelled" not in pdsim("init", "--script", "launch.sh").out
    wanted = {"decode": {"tp_size": 2, "max_total_tokens": 32000}}
    assert load_scenario("scenario.yaml", ["workload={}"]) == load_scenario(wanted)


def test_a_variable_that_may_hold_flags_is_listed(pdsim):
    prefill, decode = f"{SERVER} --host $IP $MORE", f"{SERVER} --trust-remote-code $EXTRA_ARGS"
    done = pdsim("init", "--prefill", prefill, "--decode", decode)
    assert re.findall("not modelled: (.*)", done.out) == ["prefill: $MORE", "decode: $EXTRA_ARGS"]


def test_a_model_in_a_folder_or_in_the_download_cache(pdsim, monkeypatch):
    folder = Path("hub/models--org--small/snapshots/abc")
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(BUNDLED_MODELS["toy"]))
    monkeypatch.setenv("HF_HUB_CACHE", "hub")
    for number, name in enumerate(["org/small", folder]):
        flags = f"--model {name}"
        assert pdsim("init", f"in/{number}.yaml", "--prefill", flags, "--decode", flags).status == 0
        assert Path(load_scenario(f"in/{number}.yaml").model).samefile(folder)


@pytest.mark.parametrize(
    ("prefill", "message"),
    [
        (f"{SERVER} --page-size 64", "--page-size gives 64 on prefill and 1 on decode"),
        (f"{SERVER} --tp 3", "does not divide the 32 attention heads"),
        (f"{SERVER} --tp $N", "--tp-size is '$N'"),
        (f"{SERVER} --disaggregation-mode decode", "are they swapped?"),
        (f"{SERVER} --host 'a", "no closing quotation"),
        ("--model org/unknown", "with --model"),
        ("--tp 2", "has no --model-path"),
        ("vllm serve x", "expected one sglang.launch_server command"),
    ],
)
def test_commands_that_cannot_be_converted(pdsim, prefill, message):
    done = pdsim("init", "--prefill", prefill, "--decode", SERVER)
    assert done.status == 2 and message in done.err
    assert list(Path().iterdir()) == []
