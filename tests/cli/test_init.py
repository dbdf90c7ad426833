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
    ("prefill", "warning"),
    [
        (f"{SERVER} --page-size 64", "page_size is 64 on prefill and 1 on decode"),
        (f"{SERVER} --tp 3", "does not divide the 32 attention heads"),
        (f"{SERVER} --tp $N", "--tp-size was left out, since $N is not known"),
        (f"{SERVER} --tp many", "--tp-size was left out: expected a whole number"),
        (f"{SERVER} --host $IP $MORE", "$MORE is not known, and may hold more flags"),
        (f"{SERVER} --trust-remote-code $REST", "$REST is not known, and may hold more flags"),
        (f"{SERVER} --config gone.yaml", "the flags in --config gone.yaml were not read"),
        ("--model /weights/unknown", "/weights/unknown, is no bundled one"),
        ("vllm serve llama-3.1-8b", "both SGLang's and vLLM's"),
    ],
)
def test_what_cannot_be_resolved_is_a_warning_and_still_gives_a_file(pdsim, prefill, warning):
    done = pdsim("init", "--prefill", prefill, "--decode", SERVER)
    assert done.status == 0 and warning in done.out
    assert warning in Path("scenario.yaml").read_text().replace("\n# ", " ")


def test_a_model_that_does_not_fit_gives_a_file_which_set_can_mend(pdsim):
    commands = ["--prefill", "--model DeepSeek-R1 --tp 8", "--decode", "--model DeepSeek-R1 --tp 8"]
    account = json.loads(pdsim("init", *commands, "--json").out)
    assert account["file"] == "scenario.yaml" and account["scenario"]["model"] == "deepseek-v3"
    assert len(account["warnings"]) == 1 and "do not fit" in account["warnings"][0]
    mend = ["--set", "hardware=h200-sxm", "--set", "workload.requests=5"]
    account = json.loads(pdsim("init", "-", *commands, *mend, "--json").out)
    assert (account["file"], account["warnings"]) == (None, [])
    assert load_scenario(account["scenario"]).workload.requests == 5


def test_an_unknown_model_never_runs_as_the_default(pdsim):
    assert pdsim("init", "--prefill", "--model $MODEL", "--decode", "--model $MODEL").status == 0
    done = pdsim("run", "scenario.yaml")
    assert done.status == 2 and "$MODEL" in done.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prefill", f"{SERVER} --disaggregation-mode decode"], "are they swapped?"),
        (["--prefill", f"{SERVER} --host 'a"], "no closing quotation"),
        (["--prefill", "ls"], "expected the command of one SGLang or vLLM server"),
        (["--prefill", SERVER, "--model", "./unknown"], "is no bundled model"),
        (["--prefill", SERVER, "--hardware", "h101"], "h100"),
        (["--prefill", SERVER, "--set", "decode.tp_sise=2"], "did you mean tp_size?"),
        (["--prefill", SERVER, "--var", "TP"], "expected NAME=VALUE"),
    ],
)
def test_bad_arguments_write_nothing(pdsim, arguments, message):
    done = pdsim("init", *arguments)
    assert done.status == 2 and message in done.err
    assert list(Path().iterdir()) == []


def test_the_first_releases_functions_still_convert_a_script():
    from pdsim.scenario.starter.compose import converted
    from pdsim.scenario.starter.sglang_flags import convert_launches
    from pdsim.scenario.starter.shell import find_launches, server_launch

    launches = find_launches(f"{SERVER} --disaggregation-mode prefill --tp 2", "script")
    conversion = convert_launches([*launches, server_launch(SERVER, "decode")])
    assert "prefill: {tp_size: 2}" in converted(conversion, "h100-sxm", Path())
