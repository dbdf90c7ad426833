"""The host's side of an all-reduce: creating the workspace, launching, checkpoint and restore."""

from functools import partial

from pdsim.protocols.calls import Call, multicast_support
from pdsim.protocols.device import Dependency, Device
from pdsim.protocols.kernels import AllReduceKernels, Block, Tag
from pdsim.protocols.model import Actors
from pdsim.protocols.ops import Await, Counter, Fail, Fence, Program, Region, Signal, Steps, Store
from pdsim.scenario.allreduce import InitStep


class AllReduce(AllReduceKernels):
    def actors(self) -> Actors:
        self._meetings: list[Counter] = []
        self._meetings_attended = [0] * len(self.ranks)
        actors: Actors = {}
        for device in self.devices:
            self.create(device)
            for entry in self.entries:
                if entry == "checkpoint":
                    self.checkpoint(device)
                elif entry == "restore":
                    self.restore(device)
                else:
                    self.launch(device, entry)
            actors |= device.actors()
        return actors

    def create(self, device: Device) -> None:
        device.on_host(partial(self.query_multicast, device.rank))
        self.rendezvous(device)
        for step in self.keys.init:
            self.initialise(device, step)

    def launch(self, device: Device, call: Call) -> None:
        workspace = self.workspaces[call.stream if self.keys.workspace_per_stream else 0]
        rank, call = device.rank, call.on(device.rank)
        name = f"call {call.number}"

        def block(index: int, dependency: Dependency | None = None) -> Program:
            return self.kernel(Block(rank, index, call, workspace, dependency))

        if self.keys.pdl:
            blocks = [{f"block {index}": partial(block, index)} for index in range(call.blocks)]
            device.launch_workers(name, call.stream, blocks, pdl=True)
        else:
            device.launch(name, call.stream, call.blocks, block)

    def checkpoint(self, device: Device) -> None:
        device.synchronize("checkpoint: device sync")
        self.meet(device, "checkpoint barrier", len(self.ranks))

    def restore(self, device: Device) -> None:
        device.on_host(partial(self._map_new_memory, device.rank))
        self.rendezvous(device)
        for step in self.keys.restore:
            self.initialise(device, step)

    def query_multicast(self, rank: int) -> Steps[bool]:
        asks = self.multicast or self.keys.multicast_query == "always"
        if asks and not multicast_support(self.keys)[rank]:
            what = "the query for multicast granularity raises: the card has no multicast"
            yield Fail("crash", what, "multicast query on a card without it")
            return True
        return False

    def rendezvous(self, device: Device) -> None:
        whole_world = self.keys.rendezvous == "world"
        self.meet(device, "rendezvous", self.world_size if whole_world else len(self.ranks))

    def initialise(self, device: Device, step: InitStep) -> None:
        rank = device.rank
        spaces = self.workspaces.values()
        match step:
            case "fill":
                if pattern := self.fill_pattern():
                    self._memset(device, "fill", [space.data[rank] for space in spaces], pattern)
            case "zero_flags":
                self._memset(device, "zero flags", [space.flags[rank] for space in spaces], b"\0")
            case "reset_control":
                regions = [space.control[rank] for space in spaces]
                self._memset(device, "reset control words", regions, self.control_words())
            case "device_sync":
                device.synchronize("device sync")
            case "blocking_copy":
                device.synchronize("blocking copy, which drains stream 0", [0])
            case "barrier":
                self.meet(device, "host barrier", len(self.ranks))

    def meet(self, device: Device, name: str, members: int) -> None:
        """A host collective. It matches by order, and knows nothing of work on the device."""
        position = self._meetings_attended[device.rank]
        self._meetings_attended[device.rank] += 1
        if position == len(self._meetings):
            self._meetings.append(self.counter(name))
        arrivals = self._meetings[position]
        others = tuple(f"rank {rank} host" for rank in range(members) if rank != device.rank)

        def attend() -> Program:
            yield Signal(f"enter {name}", arrivals)
            yield Await(f"leave {name}", arrivals, members, others)

        device.on_host(attend)

    def _memset(self, device: Device, name: str, regions: list[Region], pattern: bytes) -> None:
        data = {region.at(): region.filled(pattern) for region in regions if region.size_bytes}

        def kernel(_block: int) -> Program:
            yield Store(name, data, tag=Tag(name, device.rank))

        if data:
            device.launch(name, self.keys.fill_stream, 1, kernel)

    def _map_new_memory(self, rank: int) -> Program:
        regions = [r for s in self.workspaces.values() for r in (s.data[rank], s.flags[rank])]
        data = {region.at(): region.filled(region.pattern) for region in regions}
        yield Store("restore: map new memory at the old addresses", data)
        yield Fence()
