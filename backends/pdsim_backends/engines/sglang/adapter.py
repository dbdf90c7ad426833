"""How to install and start SGLang."""

from pathlib import Path

from pdsim.scenario.engine_profile import EngineProfile
from pdsim.scenario.schema import Scenario
from pdsim_backends.engines.adapter import MEMORY, Adapter
from pdsim_backends.engines.sglang.profile import (
    BACKENDS,
    MODELLED_RELEASES,
    ModelledProfile,
    SglangProfile,
)


class SglangAdapter(Adapter):
    name = "sglang"
    title = "SGLang"
    releases = ("1.0.1", "0.5.23", "0.5.3.post1")
    requirements = Path(__file__).with_name("requirements")
    system_libraries = {"libibverbs.so.1": "libibverbs1"}
    environment = {
        # Without these, SGLang and its libraries look for an address beyond loopback.
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MC_FORCE_TCP": "1",
        "MC_TCP_BIND_ADDRESS": "127.0.0.1",
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": "lo",
        "no_proxy": "*",
        "SGLANG_RUST_BUILD_MODE": "never",
        "SGLANG_OPT_FREEZE_ENV_READS": "1",  # for speed alone
        # Ranks would wait for each other in shared memory, out of the gate's sight.
        "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",
        "SGLANG_OPT_SCHEDULER_SHM_SYNC": "0",
        "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
        "SGL_DISABLE_TP_MEMORY_INBALANCE_CHECK": "1",
        "SGLANG_INVARIANT_CHECK": "2",  # strict; by default it is off
    }
    transports = (MEMORY, *BACKENDS)
    real_transport = BACKENDS[0]
    # Chunks, a cached prefix, an early stop and a retraction.
    trial = {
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

    def release_for(self, scenario: Scenario) -> str | None:
        if scenario.scheduler == "sglang-base":  # with which the oldest release's hazards are found
            return self.releases[-1]
        return MODELLED_RELEASES.get(scenario.scheduler)

    def other_python(self, release: str | None) -> str | None:
        """One that `make sglang` built in a checkout, as it did before `pdsim setup`."""
        for each in [release] if release else self.releases:
            for folder in (Path.cwd(), *Path.cwd().parents, Path(__file__).parents[4]):
                if (python := folder / f".venv-sglang-{each}/bin/python").exists():
                    return str(python)
        return None

    def default_transport(self, version: str, is_search: bool) -> str:
        return MEMORY if is_search else self.real_transport

    def profile(self, version: str, transport: str) -> EngineProfile:
        return SglangProfile(version, transport)

    def simulated_profile(self) -> EngineProfile:
        return ModelledProfile()


ADAPTER = SglangAdapter()
