"""Turns a deployment into SGLang's flags and variables."""

import json
from pathlib import Path
from typing import Any

from pdsim.scenario.deployment import Deployment
from pdsim.scenario.model import Model
from pdsim.scenario.topology import Place
from pdsim_backends.engines.sglang.life_cycle import SCALED_TIMERS, timers_s
from pdsim_backends.engines.sglang.profile import engine_args
from pdsim_backends.engines.sglang.wire import RankSpec

_FIRST_PORT, _PORTS_PER_LIFE, _LIVES = 10_000, 10, 100
_MOST_PAGES_CHECKED = 1 << 14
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


def model_folder(scratch: Path, model: Model) -> Path:
    folder = scratch / "-".join(["toy", *(str(getattr(model, name)) for name in _TOY_FIELDS)])
    if not folder.exists():
        folder.mkdir()
        config = {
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
        (folder / "config.json").write_text(json.dumps(config))
    return folder


class Launch:
    """What the ranks of one run are started with."""

    def __init__(
        self,
        deployment: Deployment,
        version: str,
        model_path: Path,
        backend: str,
        bootstrap_ports: list[int],
        is_real: bool,
        keeps_logs: bool,
    ) -> None:
        self._deployment, self._scenario = deployment, deployment.scenario
        self._version, self._model_path, self._backend = version, model_path, backend
        self._bootstrap_ports = bootstrap_ports
        self._is_real, self._keeps_logs = is_real, keeps_logs

    def spec(self, place: Place, life: int, folder: str, now_ns: int) -> RankSpec:
        model, shard, layout = self._deployment.model, place.shard, place.layout
        timers = timers_s(self._scenario.timeouts)
        if self._version.startswith("0.5.3"):
            del timers["lookup_retry"]  # it never retries
        own = engine_args(self._scenario, place.role)
        variables = {name: str(value) for name, value in own.items() if name.isupper()}
        return RankSpec(
            role=place.role,
            rank=place.rank,
            world_size=layout.world_size,
            tp_rank=place.tp_rank,
            pp_rank=place.pp_rank,
            dp_rank=place.dp_rank if layout.dp_size > 1 else None,
            is_leader=place.is_leader,
            is_last_stage=place.is_last_stage,
            attention_group=tuple(place.group_ranks("attn_tp")),
            server_args=self._server_args(place),
            engine_args={name: value for name, value in own.items() if not name.isupper()},
            environment=self._environment(place, timers) | variables,
            model=model,
            layers=(shard.layers.start, shard.layers.stop),
            attention_heads=(shard.attention_heads.start, shard.attention_heads.stop),
            kv_heads=(shard.kv_heads.start, shard.kv_heads.stop),
            bootstrap_ports=self._bootstrap_ports,
            timers=timers,
            clip_max_new_tokens=self._scenario.decode.clip_max_new_tokens,
            started_ns=now_ns,
            first_port=_FIRST_PORT + _PORTS_PER_LIFE * (_LIVES * place.node + life % _LIVES),
            folder=folder,
            is_real=self._is_real,
        )

    def _environment(self, place: Place, timers: dict[str, float]) -> dict[str, str]:
        pages = self._deployment.capacities[place.role].pages
        failures = self._scenario.timeouts.heartbeat_max_failures
        return {
            # It binds no thread on a machine without AMX, but wants an entry for each rank.
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * place.layout.tp_size),
            # It sorts the free pages at every step.
            "SGLANG_CHECK_KV_PAGE_INVARIANTS": str(int(pages <= _MOST_PAGES_CHECKED)),
            # Under PP it miscounts a chunk that another micro-batch holds. The idle check remains.
            "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": str(int(place.layout.pp_size == 1)),
            "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE": str(failures),
            **{each: str(timers[name]) for name, (_, each) in SCALED_TIMERS.items() if each},
        }

    def _server_args(self, place: Place) -> dict[str, Any]:
        scenario, side = self._scenario, self._scenario.side(place.role)
        pool_tokens = self._deployment.capacities[place.role].pages * scenario.page_size
        arguments = {
            "model_path": str(self._model_path),
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "device": "cpu",
            "attention_backend": "torch_native",
            "disable_cuda_graph": True,
            "mem_fraction_static": 0.99,
            "host": "127.0.0.1",
            "watchdog_timeout": 10**6,  # a hang is for the judge to find
            "random_seed": 1,
            "enable_metrics": self._keeps_logs,
            "decode_log_interval": 4 if self._keeps_logs else 40,
            "disaggregation_mode": place.role,
            "disaggregation_transfer_backend": self._backend,
            "page_size": scenario.page_size,
            "tp_size": side.tp_size,
            "pp_size": side.pp_size,
            "max_total_tokens": pool_tokens,
            # It sets the width of the request table. Past the pool's size it limits nothing more.
            "context_length": min(self._deployment.model.context_length, pool_tokens + 64),
            "max_running_requests": side.max_running_requests,
            "disable_overlap_schedule": side.disable_overlap_schedule,
        }
        if place.layout.dp_size > 1:
            arguments["attn_dp_size"] = place.layout.dp_size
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
