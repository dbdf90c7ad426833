"""Turns a deployment into SGLang's flags and variables, and starts a replica's processes."""

import json
import socket
import tempfile
from pathlib import Path
from typing import Any

from pdsim.core.errors import InputError
from pdsim.core.keys import Role
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim_backends.engines.sglang.installation import Installation, log_tail
from pdsim_backends.engines.sglang.wire import Channel, RankSpec, Report, Resume

_START_TIMEOUT_S = 180
_TOY_FIELDS = (
    "layers",
    "hidden_size",
    "intermediate_size",
    "attention_heads",
    "kv_heads",
    "head_dim",
    "vocab_size",
    "context_length",
)


class RankProcess:
    def __init__(self, installation: Installation, spec: RankSpec) -> None:
        self._installation = installation
        self.log = Path(spec.log)
        self._listener = socket.create_server(spec.address, family=socket.AF_UNIX)
        self._listener.settimeout(_START_TIMEOUT_S)
        self._pid: int | None = installation.fork(spec)
        self._channel: Channel[Report] | None = None

    def first_report(self) -> Report:
        try:
            self._connection, _ = self._listener.accept()
            self._connection.settimeout(_START_TIMEOUT_S)
            self._channel = Channel(self._connection, Report)
            return self._channel.receive()
        except (EOFError, OSError):
            version = self._installation.version
            raise InputError(f"SGLang {version} did not start:\n{log_tail(self.log)}") from None

    def step(self, resume: Resume, timeout_s: float) -> Report:
        assert self._channel is not None
        self._connection.settimeout(timeout_s)
        self._channel.send(resume)
        return self._channel.receive()

    def kill(self) -> int | None:
        """Returns its exit status, the first time."""
        pid, self._pid = self._pid, None
        status = self._installation.kill(pid) if pid and self._installation.is_usable else None
        self._listener.close()
        if self._channel:
            self._channel.close()
        return status


class Launcher:
    """Serves one run, and leaves nothing of it behind."""

    def __init__(self, installation: Installation, deployment: Deployment) -> None:
        self._installation, self._deployment = installation, deployment
        self._scratch = tempfile.TemporaryDirectory(prefix="pdsim-sglang-")
        self._folder = Path(self._scratch.name)
        self._processes: list[RankProcess] = []
        replicas = deployment.layouts["prefill"].replicas
        self._bootstrap_ports = [installation.find_port() for _ in range(replicas)]
        (self._folder / "config.json").write_text(json.dumps(self._model_config()))

    def start(self, role: Role, replica: int) -> list[RankProcess]:
        """Returns at once; `first_report` waits until the rank is up."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        places = self._deployment.replica(role, replica)
        for place in places:
            self._processes.append(RankProcess(self._installation, self._spec(place, folder)))
        return self._processes[-len(places) :]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        self._scratch.cleanup()

    def _spec(self, place: Place, folder: Path) -> RankSpec:
        model, shard = self._deployment.model, place.shard
        return RankSpec(
            role=place.role,
            rank=place.rank,
            server_args=self._server_args(place),
            # It binds no thread on a machine without AMX, but wants an entry for each rank.
            environment={"SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * place.layout.tp_size)},
            model={name: getattr(model, name) for name in _TOY_FIELDS},
            attention_heads=(shard.attention_heads.start, shard.attention_heads.stop),
            kv_heads=(shard.kv_heads.start, shard.kv_heads.stop),
            bootstrap_ports=self._bootstrap_ports,
            timeouts=self._deployment.scenario.timeouts,
            clip_max_new_tokens=self._deployment.scenario.decode.clip_max_new_tokens,
            folder=str(folder),
            address=str(folder / f"{place.rank}.socket"),
            log=str(folder / f"{place.rank}.log"),
        )

    def _model_config(self) -> dict[str, Any]:
        model = self._deployment.model
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "torch_dtype": "bfloat16",
            "num_hidden_layers": model.layers,
            "hidden_size": model.hidden_size,
            "intermediate_size": model.intermediate_size,
            "num_attention_heads": model.attention_heads,
            "num_key_value_heads": model.kv_heads,
            "head_dim": model.head_dim,
            "vocab_size": 1 << 16,  # the upper half ends a sequence
            "max_position_embeddings": model.context_length,
        }

    def _server_args(self, place: Place) -> dict[str, Any]:
        """A release is given those that it knows."""
        scenario, side = self._deployment.scenario, self._deployment.scenario.side(place.role)
        arguments = {
            "model_path": str(self._folder),
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "device": "cpu",
            "attention_backend": "torch_native",
            "disable_cuda_graph": True,
            "mem_fraction_static": 0.99,
            "host": "127.0.0.1",
            "watchdog_timeout": 10**6,  # it counts real seconds, which the gate may stretch
            "random_seed": 1,
            "disaggregation_mode": place.role,
            "disaggregation_transfer_backend": "mooncake",
            "page_size": 1,
            "tp_size": side.tp_size,
            "max_total_tokens": self._deployment.capacities[place.role].pages,
            "max_running_requests": side.max_running_requests,
            "disable_overlap_schedule": side.disable_overlap_schedule,
        }
        if place.role == "decode":
            return arguments | {
                "num_reserved_decode_tokens": scenario.decode.num_reserved_decode_tokens,
                "disaggregation_decode_retraction_backup": "cpu_tensor",  # the default needs CUDA
            }
        return arguments | {
            "disaggregation_bootstrap_port": self._bootstrap_ports[place.replica],
            "disaggregation_decode_tp": scenario.decode.tp_size,
            "chunked_prefill_size": scenario.prefill.chunked_prefill_size,
            "max_prefill_tokens": scenario.prefill.max_prefill_tokens,
            "disable_radix_cache": scenario.prefill.disable_radix_cache,
        }
