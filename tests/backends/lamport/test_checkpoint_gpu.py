from functools import partial

import pytest
from pdsim_backends.lamport.driver import CudaError, bindings, checked
from pdsim_backends.lamport.replay import run_on_gpu
from pdsim_backends.lamport.streams import StreamRanks

from pdsim.protocols.bits import Format
from pdsim.scenario.load import load_scenario
from pdsim.search.exhaustive.check import check_protocol
from tests.protocols.cases import scenario

pytestmark = pytest.mark.gpu
PACKETS, BF16 = 64, Format("bf16")


class Graphs:
    """Each rank's graph, captured once: a one-shot call and a two-shot call."""

    def __init__(self, gpu, count):
        self.gpu, self.replays = gpu, 0
        self.ranks = StreamRanks(gpu, scenario(ranks=count), PACKETS, timeout_s=1)
        self.data = [[gpu.allocate(16 * PACKETS) for _ in range(3)] for _ in range(count)]
        self.graphs = [
            gpu.capture(s, partial(self.launch, r)) for r, s in enumerate(self.ranks.streams)
        ]

    def launch(self, rank):
        source, *outputs = self.data[rank]
        for kernel, output in zip(("one_shot", "two_shot"), outputs, strict=True):
            stream = self.ranks.streams[rank]
            self.ranks.endpoints[rank].launch(kernel, stream, (source, output), 16 * PACKETS)

    def sums_are_right(self):
        self.replays += 1
        inputs = [
            [BF16.input_packet("distinct", rank, self.replays, p) for p in range(PACKETS)]
            for rank in range(len(self.data))
        ]
        for packets, (source, *_) in zip(inputs, self.data, strict=True):
            self.gpu.upload(source, b"".join(packets))
        for replay, stream in zip(self.graphs, self.ranks.streams, strict=True):
            replay(stream)
            self.gpu.drains([stream], 0.01)  # so that each rank is later than the one before
        self.ranks.finish()
        expected = b"".join(map(BF16.add, zip(*inputs, strict=True)))
        outputs = [output for _, *both in self.data for output in both]
        return all(self.gpu.download(output, 16 * PACKETS) == expected for output in outputs)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_graph_survives_checkpoints(gpu, ranks):
    graphs = Graphs(gpu, ranks)
    for _ in range(3):
        assert graphs.sums_are_right() and graphs.sums_are_right()
        graphs.ranks.checkpoint()
        for memory in graphs.ranks.memories:
            with pytest.raises(CudaError):
                checked(bindings("driver").cuMemRetainAllocationHandle(memory.address))
        graphs.ranks.restore()
    assert graphs.sums_are_right()


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_without_the_refill_its_sums_are_wrong(gpu, ranks):
    graphs = Graphs(gpu, ranks)
    assert graphs.sums_are_right()
    graphs.ranks.checkpoint()
    for memory in graphs.ranks.memories:
        memory.map()
    assert not graphs.sums_are_right()


@pytest.mark.usefixtures("gpu")
def test_a_scenario_with_a_checkpoint_runs_on_the_card():
    assert run_on_gpu(load_scenario("lamport-mixed")).verdict == "ok"
    checked, counterexample = check_protocol(load_scenario("lamport-restore-without-fill"))
    assert run_on_gpu(counterexample).verdict == checked.verdict == "corruption"
