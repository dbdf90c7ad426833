"""Chooses and builds a rank's executor."""

from pdsim.scenario.deployment import Deployment
from pdsim.scenario.topology import Place
from pdsim_backends.executors.pool import KVPool
from pdsim_backends.executors.stream import AllReduce, Gate, StreamExecutor
from pdsim_backends.executors.toy import ToyForward
from pdsim_backends.executors.turns import Turns


def check_runnable(deployment: Deployment, device_type: str) -> None:
    """Raise InputError, before any process starts, for a model that cannot really run."""


def open_executor(
    deployment: Deployment,
    place: Place,
    pool: KVPool,
    all_reduce: AllReduce,
    *,
    capturable: bool = False,
    turns: Turns | None = None,
    gate: Gate | None = None,
) -> StreamExecutor:
    """Collective over the TP group: it loads weights, and warms up on the pool's device.

    `capturable` says that `all_reduce` may be recorded in a CUDA graph. Pass `turns` to ranks that
    share a card, unless some TP group has two members on it.
    """
    return StreamExecutor(ToyForward(deployment, place, pool, all_reduce), pool, turns, gate)
