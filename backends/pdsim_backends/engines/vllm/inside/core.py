"""vLLM's engine core with its own busy loop. Only its sockets to the API server are left out."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.engine.utils import EngineZmqAddresses
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from pdsim.scenario.model import Model
from pdsim_backends.engines.vllm.inside.executor import InMemoryExecutor
from pdsim_backends.engines.vllm.inside.toy_worker import END_OFFSET, HEAD_SIZE, ToyModel, ToyWorker


class Core(EngineCoreProc):  # type: ignore[misc]
    def __init__(
        self,
        model: Model,
        arguments: dict[str, Any],
        engine_id: str,
        on_outputs: Callable[[Any], None],
        after_step: Callable[[bool], None],
    ) -> None:
        transfer = KVTransferConfig(**arguments["kv_transfer_config"] | {"engine_id": engine_id})
        fixed = {
            "model": _model_folder(model),
            "served_model_name": "toy",
            "skip_tokenizer_init": True,
            "dtype": "float16",
            "enforce_eager": True,
            "worker_cls": f"{ToyWorker.__module__}.{ToyWorker.__name__}",
        }
        config = EngineArgs(
            **fixed | arguments | {"kv_transfer_config": transfer}
        ).create_engine_config()
        is_alone = arguments["distributed_executor_backend"] == "uni"
        super().__init__(config, True, "", UniProcExecutor if is_alone else InMemoryExecutor, True)
        self.output_queue = SimpleNamespace(put_nowait=lambda output: on_outputs(output[1]))
        self._after_step = after_step

    @contextmanager
    def _perform_handshakes(self, *arguments: Any) -> Iterator[Any]:
        yield EngineZmqAddresses([], [])

    def process_input_sockets(self, *arguments: Any) -> None:
        arguments[-1].set()

    def process_output_sockets(self, *arguments: Any) -> None:
        pass

    def _process_engine_step(self) -> bool:
        ran_model: bool = super()._process_engine_step()
        self._after_step(ran_model)
        return ran_model


@cache
def _model_folder(model: Model) -> str:
    config = {
        "architectures": [ToyModel.__name__],
        "model_type": "llama",
        "vocab_size": 2 * END_OFFSET,
        "hidden_size": HEAD_SIZE * model.attention_heads,
        "num_attention_heads": model.attention_heads,
        "num_key_value_heads": model.kv_heads,
        "num_hidden_layers": model.layers,
        "max_position_embeddings": model.context_length,
    }
    folder = tempfile.mkdtemp()  # within the worker's own, which pdsim removes
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder
