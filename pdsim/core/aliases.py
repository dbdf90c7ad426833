"""Every name that a release offered and that has changed since, so that old code still runs."""

import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_TO_CORE = (
    "batch errors events files findings messages metadata pages points ports result stacks timings "
    "scenario.keys scenario.limits scenario.problems scenario.request scenario.text"
)
_QUEUES = (
    "PREFILL_BOOTSTRAP PREFILL_WAITING PREFILL_FORWARD PREFILL_INFLIGHT PREFILL_QUARANTINE "
    "PREFILL_DONE DECODE_PREALLOC DECODE_TRANSFER DECODE_WAITING DECODE_RUNNING DECODE_FINISHING "
    "DECODE_RETRACTED DECODE_QUARANTINE DECODE_DONE"
)
_LAUNCH = "pdsim.importers.launch"
# A package's modules follow it.
MODULES = {
    **{f"pdsim.{old}": f"pdsim.core.{old.rpartition('.')[2]}" for old in _TO_CORE.split()},
    "pdsim.api.sglang": "pdsim.api.engines",
    "pdsim.report.sglang": "pdsim.report.engines",
    "pdsim.study.sglang": "pdsim.study.engines",
    "pdsim.engine.memory": "pdsim.engine.decode_memory",
    "pdsim.engine.receiver": "pdsim.engine.transfer.push_receiver",
    "pdsim.engine.sender": "pdsim.engine.transfer.push_sender",
    "pdsim.faults.director": "pdsim.faults.timed",
    "pdsim.scenario.sglang": "pdsim_backends.engines.sglang.profile",
    "pdsim.scenario.starter.compose": "pdsim.importers.launch.scenario_text",
    "pdsim.scenario.starter": "pdsim.importers.launch",
    "pdsim.scenario.traces": "pdsim.importers.traces",
    "pdsim.scenario.workloads": "pdsim.workloads",
    "pdsim.sim.symmetry": "pdsim.shortcuts.slices",
    "pdsim.toy": "pdsim.scenario.toy",
    "pdsim_backends.groups.channel": "pdsim_backends.ipc.channel",
    "pdsim_backends.launch.stage": "pdsim_backends.launch.controller",
    "pdsim_backends.transports.port": "pdsim_backends.worker.transport",
    "pdsim_backends.pool": "pdsim_backends.warm_ranks",
    "pdsim_backends.sglang": "pdsim_backends.engines.sglang",
}
# By today's module: each old name, and its new one there or as `module:name`.
NAMES = {
    "pdsim.api.calibration": {"validate": "pdsim.api.validation:validate"},
    "pdsim.core.batch": {"Coast": "MultiStepOutput"},
    "pdsim.core.events": {name: f"pdsim.core.queues:{name}" for name in _QUEUES.split()},
    "pdsim.core.result": {"STAGES": "pdsim.core.queues:STAGES"},
    "pdsim_backends.engines.sglang.profile": {
        "RELEASES": "MODELLED_RELEASES",
        "ABORT_POINT": "pdsim_backends.engines.sglang.life_cycle:ABORT_POINT",
        "ABORTABLE": "pdsim_backends.engines.sglang.life_cycle:ABORTABLE",
        "RARE_STATES": "pdsim_backends.engines.sglang.life_cycle:RARE_STATES",
        "deferred_release_s": "pdsim.patches.sglang.constants:deferred_release_s",
        "lookup_retry_s": "pdsim.patches.sglang.constants:lookup_retry_s",
    },
    "pdsim.importers.launch.scenario_text": {"converted": f"{_LAUNCH}.released:converted"},
    "pdsim.importers.launch.sglang_flags": {
        name: f"{_LAUNCH}.conversion:{name}" for name in ("Conversion", "convert_launches")
    },
    "pdsim.importers.launch.shell": {
        name: f"{_LAUNCH}.released:{name}" for name in ("Launch", "find_launches", "server_launch")
    },
    "pdsim_backends.executors.stream": {"Card": "GpuLock"},
    "pdsim_backends.groups.order": {"Order": "CollectiveOrder"},
    "pdsim_backends.launch.controller": {"Stage": "RunController"},
    "pdsim_backends.launch.fleet": {"Crew": "Incarnation"},
    "pdsim_backends.launch.process": {"News": "Notification"},
    "pdsim_backends.launch.watchdog": {"Picture": "ClusterSnapshot"},
    "pdsim_backends.node.work": {"Work": "BusyTracker"},
    "pdsim_backends.transports.mover": {"Site": "MoverConfig"},
    "pdsim_backends.wire": {"Card": "PeerInfo"},
    "pdsim_backends.worker.transport": {"open_mover": "pdsim_backends.worker.resources:open_mover"},
    "pdsim.engine.transfer.push_receiver": {"Source": "pdsim.engine.transfer.routed_end:Source"},
    "pdsim.engine.transfer.push_sender": {"LANES": "TRANSFER_QUEUES"},
    "pdsim.patches.patch": {"combine": "pdsim.patches.combine:combine"},
    "pdsim_backends.run": {"open_pool": "open_ranks"},
    "pdsim_backends.warm_ranks": {"RankPool": "WarmRanks"},
}
# By today's class, as `module:name`: each old attribute, and the dotted path to what it was.
ATTRIBUTES = {
    "pdsim.engine.batcher:PrefillBatcher": {
        "cache": "kv.cache",
        "pool": "kv.pages",
        "rows_in_use": "kv.rows_in_use",
    },
    "pdsim.engine.decode_memory:DecodeMemory": {
        "pool": "kv.pages",
        "rows_in_use": "kv.rows_in_use",
    },
    "pdsim.engine.scheduler:Scheduler": {
        "pages": "kv.pages",
        "slots": "kv.slots",
    },
    "pdsim.engine.transfer.push_sender:KVSender": {
        "lanes": "transfer_queues",
        "stirred": "needs_poll",
    },
    "pdsim.engine.transfer.push_sender:Room": {"lane": "transfer_queue"},
}
# Pieces that a patch may still call, and replace, under the old name.
PIECES = {"pdsim.engine.transfer.push_sender:KVSender": {"stir": "mark_for_poll"}}

_AMENDED = {*NAMES, *(key.partition(":")[0] for key in (*ATTRIBUTES, *PIECES))}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("pdsim"):
            return None
        for old, new in MODULES.items():
            if name == old or name.startswith(f"{old}."):
                return ModuleSpec(name, _Moved(new + name.removeprefix(old), ""))
        if name in _AMENDED and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _Amended(name, spec.origin)
            return spec
        return None


class _Moved(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self.name)


class _Amended(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        names = NAMES.get(self.name, {})

        def old_name(name: str) -> object:
            if name not in names:
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            home, _, new = names[name].rpartition(":")
            return getattr(import_module(home or self.name), new)

        vars(module).setdefault("__getattr__", old_name)
        for owner, old, path in _entries(ATTRIBUTES, module):
            setattr(owner, old, _forwarded(path))
        for owner, old, new in _entries(PIECES, module):
            setattr(owner, old, getattr(owner, new))


def _entries(
    table: dict[str, dict[str, str]], module: ModuleType
) -> Iterator[tuple[type, str, str]]:
    for key, names in table.items():
        home, _, owner = key.partition(":")
        if home == module.__name__:
            yield from ((getattr(module, owner), old, new) for old, new in names.items())


def _forwarded(path: str) -> property:
    *through, last = path.split(".")

    def holder(instance: object) -> object:
        for name in through:
            instance = getattr(instance, name)
        return instance

    return property(
        lambda instance: getattr(holder(instance), last),
        lambda instance, value: setattr(holder(instance), last, value),
    )
