"""What an operator would have of each engine: its log, its metrics and its threads' stacks."""

import logging
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from prometheus_client import REGISTRY, generate_latest
from vllm.logging_utils import NewLineFormatter
from vllm.v1.metrics.loggers import LoggingStatLogger, PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats

from pdsim.core.keys import ns_from_s
from pdsim_backends.engines.vllm.inside.errors import vllm_frames
from pdsim_backends.engines.vllm.inside.process import Process
from pdsim_backends.engines.vllm.inside.replica import Replica

_FORMAT = "%(levelname)s %(asctime)s [%(filename)s:%(lineno)d] %(message)s"
_STATS_EVERY_S = 10
_SCRAPES_APART_S = 30


class Evidence(logging.Handler):
    def __init__(self, folder: Path) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(NewLineFormatter(_FORMAT, "%m-%d %H:%M:%S"))
        self._folder = folder
        self._lines: dict[str, list[str]] = {}
        self._stats: dict[Replica, list[tuple[int, Any, Any]]] = {}
        self._undo = ExitStack()
        logger = logging.getLogger("vllm")
        self._undo.callback(setattr, logger, "handlers", logger.handlers)
        self._undo.callback(logging.disable, logging.root.manager.disable)
        logger.handlers = [self]
        logging.disable(logging.NOTSET)

    def emit(self, record: logging.LogRecord) -> None:
        if process := Process.current:
            name = f"{process.place.role}{process.place.replica}"
            self._lines.setdefault(name, []).append(self.format(record))

    def follow(self, replica: Replica) -> None:
        stats = self._stats[replica] = []

        def keep(outputs: Any) -> None:
            step = IterationStats()
            step.num_generation_tokens = sum(len(each.new_token_ids) for each in outputs.outputs)
            stats.append((replica.leader.host.now_ns(), outputs.scheduler_stats, step))

        replica.on_stats = keep
        with replica.leader.entered():
            logging.getLogger("vllm.entrypoints").info("non-default args: %s", replica.arguments)
        replica.leader.host.spawn("stats", self._log_stats(replica))

    def save(self, replicas: list[Replica]) -> None:
        self._undo.close()
        for name, lines in self._lines.items():
            (self._folder / f"{name}.log").write_text("\n".join(lines) + "\n")
        for replica in replicas:
            if replica.core:
                (self._folder / f"stacks-{replica.name}.txt").write_text(_stacks(replica))
                self._save_metrics(replica)

    async def _log_stats(self, replica: Replica) -> None:
        leader, stats, logged = replica.leader, self._stats[replica], 0
        await leader.host.sleep(1)
        with leader.entered():
            logger = LoggingStatLogger(replica.core.vllm_config)
        while True:
            await leader.host.sleep(ns_from_s(_STATS_EVERY_S))
            with leader.entered():
                for _, scheduler_stats, step in stats[logged:]:
                    logger.record(scheduler_stats, step)
                logged = len(stats)
                logger.log()

    def _save_metrics(self, replica: Replica) -> None:
        end_ns = replica.leader.host.now_ns()
        for at_ns in (max(end_ns // 2, end_ns - ns_from_s(_SCRAPES_APART_S)), end_ns):
            logger = PrometheusStatLogger(replica.core.vllm_config)  # in place of the last one
            for when_ns, scheduler_stats, step in self._stats[replica]:
                if when_ns <= at_ns:
                    logger.record(scheduler_stats, step)
            lines = generate_latest(REGISTRY).decode().splitlines(keepends=True)
            own = [line for line in lines if "vllm:" in line and "_created" not in line]
            path = self._folder / f"metrics-{replica.name}-{at_ns / 1e9:.0f}.txt"
            path.write_text("".join(own))


def _stacks(replica: Replica) -> str:
    """In py-spy's layout."""
    lines = []
    for process in replica.ranks:
        for number, thread in enumerate(process.threads):
            frames = thread.gr_frame and vllm_frames(traceback.walk_stack(thread.gr_frame))
            if not frames:
                continue
            is_main = thread.name.startswith(("EngineCore", "Worker_"))
            if is_main:
                lines.append(f"Process {100 * process.place.node + number}: VLLM::{thread.name}")
            lines.append(f'Thread {number} (idle): "{"MainThread" if is_main else thread.name}"')
            lines += [f"    {name} ({file}:{line})" for file, line, name in frames]
    return "\n".join(lines) + "\n"
