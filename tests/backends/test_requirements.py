"""Whatever is missing, the command exits with 2 and names what mends it."""

import json
import shutil

import pytest
from pdsim_backends import doctor, requirements
from pdsim_backends.engines.adapter import find_adapter
from pdsim_backends.launch.placement import Placement
from pdsim_backends.wire import Machine

from pdsim.cli.main import main
from pdsim.core.errors import InputError
from tests.backends.support import deployment_of, run_real


def status_of(*words):
    with pytest.raises(SystemExit) as ended:
        main(list(words))
    return ended.value.code


@pytest.fixture
def without(monkeypatch):
    def hide(*modules):
        monkeypatch.setattr(requirements, "is_installed", lambda name: name not in modules)

    return hide


@pytest.mark.parametrize(
    ("hidden", "flags", "mend"),
    [
        ("torch", ["--backend", "cpu"], "pip install 'pdsim-testbed[real]'"),
        ("zmq", ["--backend", "gpu"], "pip install 'pdsim-testbed[real,gpu]'"),
        ("mooncake.engine", ["--backend", "cpu", "--transport", "mooncake"], "[mooncake-cpu]"),
        ("", ["--backend", "cpu", "--transport", "nccl"], "use `--backend gpu`"),
        ("", ["--backend", "cpu", "--transport", "ucx"], "use one of mooncake, "),
    ],
)
def test_a_missing_library(without, capsys, hidden, flags, mend):
    without(hidden)
    assert status_of("run", "toy", *flags) == 2
    assert mend in capsys.readouterr().err


def test_without_mooncake_the_default_is_what_torch_brings(without):
    without("mooncake.engine")
    assert requirements.choose_transport("cpu", None).name == "gloo"
    assert requirements.choose_transport("gpu", None).name == "nccl"


def test_a_missing_system_library(monkeypatch):
    def fail(name):
        raise ImportError("libibverbs.so.1: cannot open shared object file")

    monkeypatch.setattr(requirements, "import_module", fail)
    with pytest.raises(InputError, match="apt-get install libibverbs1"):
        requirements.import_mooncake("cpu")


def test_doctor_without_torch(without, capsys, monkeypatch, tmp_path):
    without("torch")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for engine in ("sglang", "vllm"):
        monkeypatch.setattr(find_adapter(engine), "other_python", lambda release: None)
        monkeypatch.setattr(find_adapter(engine), "system_libraries", {})
    assert status_of("doctor", "--json") == 0
    checks = {check["name"]: check for check in json.loads(capsys.readouterr().out)["checks"]}
    assert [name for name, check in checks.items() if check["ok"]] == ["--backend sim"]
    assert "pip install" in checks["--backend cpu"]["detail"]
    assert "pdsim setup sglang" in checks["--backend sglang"]["detail"]
    assert "pdsim setup vllm" in checks["--backend vllm"]["detail"]


@pytest.mark.parametrize(
    ("present", "detail"), [({"nvcc"}, "needs ninja"), ({"nvcc", "ninja"}, "")]
)
def test_doctor_names_the_tool_that_mooncakes_all_reduce_lacks(monkeypatch, present, detail):
    monkeypatch.setattr(doctor, "_survey_in_child", lambda: {"gpus": ["a card"]})
    monkeypatch.setattr(shutil, "which", lambda tool: tool in present)
    [check] = [each for each in doctor.examine(()) if each.name == "all_reduce: mooncake"]
    assert (check.ok, detail in check.detail) == (not detail, True)


@pytest.mark.real
def test_doctor_finds_what_the_other_tests_use(capsys):
    assert status_of("doctor", "--json") == 0
    ready = {
        check["name"] for check in json.loads(capsys.readouterr().out)["checks"] if check["ok"]
    }
    assert {"--backend cpu", "--transport mooncake", "--transport gloo"} <= ready


@pytest.mark.real
@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="there is a GPU")
def test_a_missing_gpu():
    with pytest.raises(InputError, match=r"torch finds no GPU.*`--backend cpu`"):
        run_real(("gpu", "gloo"), deployment_of())


@pytest.mark.real
def test_a_missing_port(monkeypatch, capsys):
    async def refuse(*_):
        raise OSError("Cannot assign requested address")

    monkeypatch.setattr("asyncio.start_server", refuse)
    assert status_of("run", "toy", "--backend", "cpu") == 2
    assert "no port could be opened on 127.0.0.1" in capsys.readouterr().err


def placement_on(deployment, cards):
    machine = Machine("127.0.0.1", "here", 16, 2**37, (("H100", 85 * 10**9),) * cards)
    return Placement.of(deployment, {place.node: machine for place in deployment.places}, True)


def test_ranks_get_a_card_each_or_are_told_that_they_share():
    deployment = deployment_of(decode={"tp_size": 2})
    own, shared = placement_on(deployment, 4), placement_on(deployment, 1)
    assert own.gpus == {1: 0, 2: 1, 3: 2}
    assert "NCCL_HOSTID" not in own.environment(1, 0)
    assert shared.environment(1, 0)["NCCL_HOSTID"] != shared.environment(2, 1)["NCCL_HOSTID"]
    assert shared.notes()[0].startswith("3 ranks share 1 x H100")


def test_pools_on_a_shared_card_shrink_unless_the_scenario_sized_them():
    deployment, lives = deployment_of(model="llama-3.1-8b"), {1: 1, 2: 1}
    fitted, notes = placement_on(deployment, 1).fit_pools(deployment, lives)
    pools_gb = sum(capacity.pages for capacity in fitted.capacities.values()) * 131072 / 1e9
    assert pools_gb == pytest.approx(85 * 0.88 - 2 * 16.06 - 1.07, abs=0.1)
    assert len(notes) == 2
    sized = deployment_of(model="llama-3.1-8b", decode={"max_total_tokens": 450_000})
    with pytest.raises(InputError, match=r"lower decode\.max_total_tokens"):
        placement_on(sized, 1).fit_pools(sized, lives)
