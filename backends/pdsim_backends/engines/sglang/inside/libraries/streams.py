"""Device streams and events. They wait for forward passes, on the scenario's clock."""

from typing import Any

import torch

from pdsim_backends.engines.sglang.inside.gate import Gate, current, gate_here, strand_here
from pdsim_backends.engines.sglang.inside.libraries.threads import Waiters


def install() -> None:
    """SGLang takes some of these from its device's module, and some from CUDA's by name."""
    for module in (torch.cpu, torch.cuda):
        vars(module).update(
            Stream=Stream,
            Event=Event,
            StreamContext=StreamContext,
            stream=StreamContext,
            current_stream=current_stream,
            synchronize=synchronize,
        )


class Passes:
    """A rank's forward passes, which end in the order in which they were launched."""

    def __init__(self, gate: Gate) -> None:
        self.launched = self.over = 0
        self.default_stream = Stream()
        self.waiters = Waiters()

    def wait_for(self, passes: int) -> None:
        if self.over < passes:
            self.waiters.wait_until(lambda: self.over >= passes)


class Event:
    passes = 0  # it comes after this many

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record(self, stream: "Stream | None" = None) -> None:
        self.passes = (stream or current_stream()).passes

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        return gate_here().part(Passes).over >= self.passes

    def synchronize(self) -> None:
        gate_here().part(Passes).wait_for(self.passes)


class Stream:
    passes = 0  # what is queued on it now comes after this many

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_event(self, earlier: "Event | Stream") -> None:
        self.passes = max(self.passes, earlier.passes)

    wait_stream = wait_event

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        gate_here().part(Passes).wait_for(self.passes)


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self._stream = stream
        self._outer: list[Stream | None] = []

    def __enter__(self) -> None:
        strand = strand_here()
        self._outer.append(strand.stream)
        strand.stream = self._stream or strand.stream

    def __exit__(self, *error: object) -> None:
        strand_here().stream = self._outer.pop()


def current_stream(device: object = None) -> Stream:
    if not (gate := current()):
        return Stream()
    return strand_here().stream or gate.part(Passes).default_stream


def synchronize(device: object = None) -> None:
    if gate := current():
        passes = gate.part(Passes)
        passes.wait_for(passes.launched)
