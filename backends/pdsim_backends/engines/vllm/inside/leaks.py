"""What an engine still holds once every request has ended."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from pdsim.core.events import Violated
from pdsim_backends.engines.vllm.inside.network import rids_in
from pdsim_backends.engines.vllm.inside.replica import Replica
from pdsim_backends.engines.vllm.inside.toy_worker import ToyWorker

# Entries of this table run out with their leases, and go with the next heartbeat.
_PRUNED_LATER = ("_remote_leases",)
_DEPTH = 3


def held_blocks(replica: Replica) -> Violated | None:
    pool = replica.core.scheduler.kv_cache_manager.block_pool
    if not (held := pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()):
        return None
    if held < 0:
        return Violated("corruption", "a block is free only once", f"{-held} too many are free")
    return Violated(
        "leak",
        f"an idle {replica.role} engine holds no blocks",
        f"{held} of {pool.num_gpu_blocks - 1} are not free",
    )


def kept_entries(replica: Replica) -> Violated | None:
    """Every table of the scheduler and the connector is read, so one that a branch adds is too."""
    scheduler = replica.core.scheduler
    owners = [
        scheduler,
        scheduler.connector.connector_scheduler,
        replica.core.model_executor.kv_output_aggregator,
        *scheduler.kv_cache_manager.coordinator.single_type_managers,
        *(each.part(ToyWorker).glue.kv_connector.connector_worker for each in replica.ranks),
    ]
    for owner in owners:
        for name, table in vars(owner).items():
            if name not in _PRUNED_LATER and (rids := sorted(set(_rids_within(table, _DEPTH)))):
                return Violated(
                    "leak",
                    f"{type(owner).__name__}.{name} forgets requests that have ended",
                    f"it still has request {', '.join(map(str, rids))}",
                )
    return None


def _rids_within(value: Any, depth: int) -> Iterator[int]:
    if isinstance(value, str):
        yield from rids_in(value)
    elif isinstance(value, dict | list | tuple | set | deque):
        for each in (value.items() if isinstance(value, dict) else value) if depth else ():
            yield from _rids_within(each, depth - 1)
    elif isinstance(name := getattr(value, "__dict__", {}).get("request_id"), str):
        yield from rids_in(name)
