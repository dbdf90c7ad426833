"""One rank's host thread and the streams that it feeds, as actors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pdsim.protocols.model import Actors, Protocol
from pdsim.protocols.ops import Await, Counter, Fence, Forget, Program, Signal, Steps

# A host step gives back True if it raised, which ends the host's program.
HostStep = Callable[[], Steps[bool | None]]


@dataclass(frozen=True)
class Dependency:
    """One block's two ends of programmatic dependent launch."""

    previous: Await | None  # until the kernel before has finished, if this one may start sooner
    triggers: Counter

    def wait(self) -> Program:
        if self.previous:
            yield self.previous

    def trigger(self) -> Program:
        yield Signal("let the next kernel start", self.triggers, orders_memory=False)


Worker = Callable[[Dependency], Program]  # a block, or one of its threads


@dataclass
class _Kernel:
    name: str
    blocks: int
    program: Callable[[int], Program]  # of one block
    batch: int  # launches with no host step between them count as one, which only adds orders
    awaited: bool = False  # by the host
    triggers: tuple[Counter, ...] = ()  # by block, if the next kernel may overlap this one


@dataclass
class _Stream:
    launched: Counter
    finished: Counter
    width: int  # the most blocks in any of its kernels
    kernels: list[_Kernel] = field(default_factory=list)
    finishes: int = 0  # what `finished` will reach, as far as the host has waited


class Device:
    """Records a host program. Launches are asynchronous; a stream runs its kernels in order."""

    def __init__(self, protocol: Protocol[Any], rank: int, widths: dict[int, int]) -> None:
        self.rank = rank
        self._protocol = protocol
        self._workers: Actors = {}
        self._steps: list[HostStep] = []
        self._open_batches: dict[int, list[str]] = {}
        self._streams = {
            index: _Stream(
                protocol.counter(f"launches of rank {rank} stream {index}"),
                protocol.counter(f"finishes of rank {rank} stream {index}"),
                width,
            )
            for index, width in sorted(widths.items())
        }

    def actor_name(self, stream: int, block: int) -> str:
        name = f"rank {self.rank}"
        if len(self._streams) > 1:
            name += f" stream {stream}"
        return f"{name} block {block}" if self._streams[stream].width > 1 else name

    def on_host(self, step: HostStep) -> None:
        self._open_batches.clear()
        self._steps.append(step)

    def launch(
        self, name: str, stream: int, blocks: int, program: Callable[[int], Program]
    ) -> None:
        kernels = self._streams[stream].kernels
        batch = kernels[-1].batch if kernels else 0
        if stream not in self._open_batches:
            batch += 1
            self._open_batches[stream] = []
            self._steps.append(partial(self._submit, stream, self._open_batches[stream]))
        self._open_batches[stream].append(name)
        kernels.append(_Kernel(name, blocks, program, batch))

    def launch_workers(
        self,
        name: str,
        stream: int,
        blocks: Sequence[Mapping[str, Worker]],
        *,
        pdl: bool,
        around: Callable[[Program], Program] = lambda kernel: kernel,
    ) -> None:
        """A kernel whose workers are actors of their own, so that it can overlap another.

        With `pdl` it may start once a worker in each block of the kernel before has triggered.
        `around` adds the work that precedes and follows it on the stream.
        """
        of, counter = f"of rank {self.rank} {name}", self._protocol.counter
        opened, finished = counter(f"start {of}"), counter(f"finishes {of}")
        triggers = tuple(counter(f"triggers {of}") for _ in blocks)
        start, previous = Await(f"start {name}", opened, 1, idle=True), None
        follows = pdl and stream in self._open_batches
        if early := follows and self._streams[stream].kernels[-1].triggers:
            previous = replace(start, what=f"{name}: wait for the kernel before")
            start = replace(start, counter=early[0], others=early[1:])

        def work(worker: Worker, triggers: Counter) -> Program:
            yield start
            yield from worker(Dependency(previous, triggers))
            yield Forget("finished")
            yield Fence()
            yield Signal(f"finish {name}", finished)

        def in_stream_order() -> Program:
            yield Signal(f"the kernel before {name} is complete", opened)
            yield Await(f"complete {name}", finished, sum(map(len, blocks)), idle=True)

        self.launch(name, stream, 1, lambda _: around(in_stream_order()))
        self._streams[stream].kernels[-1].triggers = triggers
        for workers, own in zip(blocks, triggers, strict=True):
            for label, worker in workers.items():
                self._workers[f"rank {self.rank} {name} {label}"] = partial(work, worker, own)

    def synchronize(self, what: str, streams: Iterable[int] | None = None) -> None:
        """Blocks the host until the given streams, or all, have drained."""
        for index in self._streams if streams is None else streams:
            stream = self._streams.get(index)
            if stream and stream.kernels and not stream.kernels[-1].awaited:
                stream.kernels[-1].awaited = True
                alone = stream.width == 1
                stream.finishes = (
                    stream.finishes + 1 if alone else len(stream.kernels) * stream.width
                )
                waits_for = tuple(self.actor_name(index, block) for block in range(stream.width))
                wait = Await(what, stream.finished, stream.finishes, waits_for)
                self.on_host(partial(_do, wait))

    def actors(self) -> Actors:
        actors: Actors = {f"rank {self.rank} host": self._host}
        for index, stream in self._streams.items():
            for block in range(stream.width):
                actors[self.actor_name(index, block)] = partial(self._block, stream, block)
        return actors | self._workers

    def _host(self) -> Program:
        for step in self._steps:
            if (yield from step()):
                return

    def _submit(self, stream: int, names: list[str]) -> Program:
        shown = ", ".join(names) if len(names) < 3 else f"{names[0]} to {names[-1]}"
        yield Signal(f"launch {shown}", self._streams[stream].launched)

    def _block(self, stream: _Stream, block: int) -> Program:
        batch = 0
        for position, kernel in enumerate(stream.kernels):
            yield Forget(("kernel", position))
            if kernel.batch > batch:
                batch = kernel.batch
                yield Await(f"start {kernel.name}", stream.launched, batch, idle=True)
            if stream.width > 1 and position:
                what = f"wait for the kernel before {kernel.name}"
                yield Await(what, stream.finished, position * stream.width, idle=True)
            if block < kernel.blocks:
                yield from kernel.program(block)
            # The next kernel may rely on this one's local stores; the host may rely on all.
            yield Fence(None if kernel.awaited else self.rank)
            if stream.width > 1 or kernel.awaited:
                yield Signal(f"finish {kernel.name}", stream.finished)


def _do(wait: Await) -> Program:
    yield wait
