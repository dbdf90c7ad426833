"""`torch.distributed`. Ranks meet through pdsim; in a real run gloo then reduces the tensors."""

import pickle
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pdsim_backends.engines.sglang.inside.gate import Gate, current
from pdsim_backends.engines.sglang.wire import Collective, Match, Posted

_REDUCTIONS: dict[Any, Any] = {
    dist.ReduceOp.SUM: np.add,
    dist.ReduceOp.MIN: np.minimum,
    dist.ReduceOp.MAX: np.maximum,
    dist.ReduceOp.BAND: np.bitwise_and,
    dist.ReduceOp.BOR: np.bitwise_or,
}
_BLOCKING = (
    *("all_reduce", "broadcast", "all_gather", "all_gather_into_tensor", "all_gather_single"),
    *("all_gather_object", "broadcast_object_list", "barrier", "monitored_barrier"),
    *("send", "recv", "isend", "irecv"),
)
_QUERIES = (
    *("init_process_group", "is_initialized", "new_group", "get_rank", "get_world_size"),
    *("get_backend", "get_process_group_ranks", "get_global_rank"),
)
_REAL = {name: getattr(dist, name) for name in (*_BLOCKING, *_QUERIES) if hasattr(dist, name)}


def install() -> None:
    """Before SGLang is imported, since it takes some of these by name."""
    for name in _REAL:
        setattr(dist, name, _dispatcher(name))


def _dispatcher(name: str) -> Callable[..., Any]:
    real, ours = _REAL[name], getattr(_Groups, name)

    @wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (gate := current()):
            return real(*args, **kwargs)
        if not gate.spec.is_real:
            return ours(gate.part(_Groups), *args, **kwargs)
        if name == "init_process_group":
            # SGLang's rendezvous listens on every interface, and asks DNS for names.
            kwargs["init_method"] = f"file://{gate.spec.folder}/store"
        if name in _QUERIES or not gate.is_ready:
            return real(*args, **kwargs)
        return ours(gate.part(_Groups), *args, **kwargs)

    return call


@dataclass(frozen=True)
class _Group:
    group_name: str
    members: tuple[int, ...]


class _Work:
    def __init__(self, finish: Callable[[], object] | None = None) -> None:
        self._finish = finish

    def wait(self, timeout: object = None) -> bool:
        finish, self._finish = self._finish, None
        if finish:
            finish()
        return True


class _Groups:
    """Its public methods are torch's functions, with the same parameters."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._rank = gate, gate.spec.rank
        self._world = _Group("world", tuple(range(gate.spec.world_size)))
        self._is_initialized = False
        self._made = 0
        self._posted: Counter[tuple[str, bool]] = Counter()

    def init_process_group(self, *args: Any, **kwargs: Any) -> None:
        self._is_initialized = True

    def is_initialized(self) -> bool:
        return self._is_initialized

    def new_group(self, ranks: list[int] | None = None, *args: Any, **kwargs: Any) -> _Group:
        self._made += 1
        return _Group(str(self._made), tuple(sorted(ranks or self._world.members)))

    def get_rank(self, group: Any = None) -> int:
        return self._find(group).members.index(self._rank)

    def get_world_size(self, group: Any = None) -> int:
        return len(self._find(group).members)

    def get_backend(self, group: Any = None) -> str:
        return "gloo"

    def get_process_group_ranks(self, group: Any) -> list[int]:
        return list(self._find(group).members)

    def get_global_rank(self, group: Any, group_rank: int) -> int:
        return self._find(group).members[group_rank]

    # Collectives

    def all_reduce(
        self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, **options: Any
    ) -> _Work:
        if parts := self._exchange("all_reduce", tensor, group, tensor, op):
            mine = tensor.numpy()
            arrays = [np.frombuffer(part, mine.dtype) for part in parts]
            mine[...] = _REDUCTIONS[op].reduce(arrays).reshape(mine.shape)
        return _Work()

    def broadcast(self, tensor: torch.Tensor, src: int, group: Any = None, **options: Any) -> _Work:
        parts = self._exchange("broadcast", tensor, group, tensor, src)
        if parts and src != self._rank:
            _fill(tensor, parts[self._find(group).members.index(src)])
        return _Work()

    def all_gather(
        self, tensor_list: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, **_: Any
    ) -> _Work:
        if self.get_world_size(group) == 1:
            tensor_list[0].copy_(tensor)
        parts = self._exchange("all_gather", tensor, group, tensor_list, tensor)
        for each, part in zip(tensor_list, parts, strict=False):
            _fill(each, part)
        return _Work()

    def all_gather_into_tensor(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any = None, **_: Any
    ) -> _Work:
        if self.get_world_size(group) == 1:
            _fill(output_tensor, _bytes_of(input_tensor))
        tensors = output_tensor, input_tensor
        if parts := self._exchange("all_gather_into_tensor", input_tensor, group, *tensors):
            _fill(output_tensor, b"".join(parts))
        return _Work()

    all_gather_single = all_gather_into_tensor

    def all_gather_object(self, object_list: list[Any], obj: Any, group: Any = None) -> None:
        parts = self._meet("all_gather_object", group, pickle.dumps(obj))
        object_list[:] = map(pickle.loads, parts)

    def broadcast_object_list(
        self, object_list: list[Any], src: int = 0, group: Any = None, **options: Any
    ) -> None:
        parts = self._meet("broadcast_object_list", group, pickle.dumps(object_list))
        if src != self._rank:
            object_list[:] = pickle.loads(parts[self._find(group).members.index(src)])

    def barrier(self, group: Any = None, **options: Any) -> None:
        self._meet("barrier", group, b"")

    monitored_barrier = barrier

    # Point to point. As with gloo, a send is over only once its receive has been posted.

    def isend(self, tensor: torch.Tensor, dst: int, group: Any = None, tag: int = 0) -> _Work:
        match = self._post(f"{self._rank}>{dst}", group, tag, dst, _bytes_of(tensor))
        return _Work(lambda: self._gate.wait(match))

    def irecv(self, tensor: torch.Tensor, src: int, group: Any = None, tag: int = 0) -> _Work:
        match = self._post(f"{src}>{self._rank}", group, tag, src, None)
        return _Work(lambda: _fill(tensor, self._gate.wait(match).payloads[0]))

    def send(self, *args: Any, **kwargs: Any) -> None:
        self.isend(*args, **kwargs).wait()

    def recv(self, *args: Any, **kwargs: Any) -> None:
        self.irecv(*args, **kwargs).wait()

    def _post(self, ends: str, group: Any, tag: int, peer: int, payload: bytes | None) -> Match:
        channel, is_send = f"{self._find(group).group_name}:{ends}:{tag}", payload is not None
        self._gate.tell(Posted(channel, payload))
        self._posted[channel, is_send] += 1
        return Match(channel, peer, self._posted[channel, is_send] - 1, is_send)

    def _find(self, group: Any) -> _Group:
        if isinstance(group, _Group) or group is None:
            return group or self._world
        return _Group(group.group_name, tuple(_REAL["get_process_group_ranks"](group)))

    def _exchange(self, name: str, tensor: torch.Tensor, group: Any, *args: Any) -> list[bytes]:
        """Every member's tensor, or nothing if the call needs no more doing."""
        if self.get_world_size(group) == 1:
            return []
        call = f"{name} of {tensor.numel()}"
        if not self._gate.spec.is_real:
            return self._meet(call, group, _bytes_of(tensor))
        self._meet(call, group, b"")  # gloo would abort the process on calls that do not match
        work = _REAL[name](*args, group=group, async_op=True)
        self._meet(call, group, b"")  # so that every rank has started it before any blocks on it
        work.wait()
        return []

    def _meet(self, call: str, group: Any, payload: bytes) -> list[bytes]:
        found = self._find(group)
        if len(found.members) == 1:
            return [payload]
        meeting = Collective(found.group_name, found.members, f"{call} in {_callers()}", payload)
        return self._gate.wait(meeting).payloads


def _callers() -> str:
    """The two innermost of SGLang's functions, by which calls that do not match are told apart."""
    names: list[str] = []
    frame: FrameType | None = sys._getframe(3)
    while frame and len(names) < 2:
        if "/sglang/srt/" in frame.f_code.co_filename:
            names.append(frame.f_code.co_name)
        frame = frame.f_back
    return " > ".join(reversed(names))


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return (
        (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy().tobytes()
    )


def _fill(tensor: torch.Tensor, data: bytes) -> None:
    array = (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
    array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)
