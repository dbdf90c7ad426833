"""The correct kernels against a float64 reference, over many calls of changing size."""

from functools import partial
from itertools import accumulate
from random import Random

import pytest
from pdsim_backends.lamport.streams import StreamRanks

from tests.protocols.cases import scenario

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

CALLS = 100_000
BATCH_CALLS = 250  # no multiple of 3, so each replay of a graph starts on another buffer
MOST_PACKETS = 512
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Batch:
    """Calls that lie side by side in one input and one output tensor per rank."""

    def __init__(self, ranks, dtype):
        self.ranks = ranks
        shape = len(ranks.streams), BATCH_CALLS * MOST_PACKETS * 16 // dtype.itemsize
        self.inputs = torch.empty(shape, dtype=dtype, device="cuda")
        self.outputs = torch.empty_like(self.inputs)
        self.addresses = [
            (i.data_ptr(), o.data_ptr()) for i, o in zip(self.inputs, self.outputs, strict=True)
        ]

    def draw_calls(self, random):
        sizes = [
            16 * random.randint(1, random.choice([9, MOST_PACKETS])) for _ in range(BATCH_CALLS)
        ]
        kernels = random.choices(["one_shot", "two_shot"], k=BATCH_CALLS)
        self.calls = list(zip(kernels, accumulate(sizes, initial=0), sizes, strict=False))
        self.elements = sum(sizes) // self.inputs.dtype.itemsize

    def draw_inputs(self):
        """Half the columns hold one kind of value on all ranks, so that such sums occur too."""
        shape, info = (len(self.inputs), self.elements), torch.finfo(self.inputs.dtype)
        values = torch.randn(shape, dtype=torch.float64, device="cuda")
        kinds = torch.randint(6, shape, device="cuda")
        kinds = torch.where(torch.rand(shape[1], device="cuda") < 0.5, kinds[0], kinds)
        values = torch.where(kinds == 0, 0.0, torch.where(kinds == 1, -0.0, values))
        values = torch.where(kinds == 2, values * info.smallest_normal / 16, values)
        self.inputs[:, : self.elements] = values
        self.outputs.fill_(float("nan"))
        torch.cuda.synchronize()

    def launch(self, ranks):
        endpoints, streams = self.ranks.endpoints, self.ranks.streams
        for kernel, offset, size in self.calls:
            for rank in ranks:
                source, target = self.addresses[rank]
                endpoints[rank].launch(
                    kernel, streams[rank], (source + offset, target + offset), size
                )

    def wrong_elements(self):
        self.ranks.finish()
        info = torch.finfo(self.inputs.dtype)
        inputs, outputs = self.inputs[:, : self.elements].double(), self.outputs[:, : self.elements]
        exact = inputs.sum(0)
        accumulation = len(inputs) * 2.0**-24 * inputs.abs().sum(0)
        rounding = info.eps / 2 * (exact.abs() + accumulation)  # subnormal sums are exact
        close = (outputs.double() - exact).abs() <= rounding + accumulation
        agreed = (outputs == outputs[0]) & (outputs.signbit() == outputs[0].signbit())
        return int((~(close & agreed)).sum())

    def has_special_inputs(self):
        values = self.inputs[:, : self.elements].double()
        tiny = values.abs() < torch.finfo(self.inputs.dtype).smallest_normal
        signs = values.signbit(), ~values.signbit()
        return all(
            (tiny & kind & sign).any() for kind in (values == 0, values != 0) for sign in signs
        )


def start(gpu, **keys):
    torch.manual_seed(0)
    keys = scenario(**keys)
    return Batch(StreamRanks(gpu, keys, MOST_PACKETS, timeout_s=2), DTYPES[keys.dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_eager_calls(gpu, ranks, dtype):
    batch, random = start(gpu, ranks=ranks, dtype=dtype), Random(0)
    for _ in range(CALLS // BATCH_CALLS):
        batch.draw_calls(random)
        batch.draw_inputs()
        batch.launch(range(ranks))
        assert batch.wrong_elements() == 0
    assert batch.has_special_inputs()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_replayed_graph(gpu, ranks, dtype):
    batch = start(gpu, ranks=ranks, dtype=dtype)
    batch.draw_calls(Random(1))
    streams = batch.ranks.streams
    graphs = [gpu.capture(streams[rank], partial(batch.launch, [rank])) for rank in range(ranks)]
    for _ in range(CALLS // BATCH_CALLS):
        batch.draw_inputs()
        for replay, stream in zip(graphs, streams, strict=True):
            replay(stream)
        assert batch.wrong_elements() == 0
    assert batch.has_special_inputs()


@pytest.mark.parametrize("fault", [{"fast_math": True}, {"clear_extent": "current"}])
def test_the_comparison_sees_a_planted_fault(gpu, fault):
    batch = start(gpu, **fault)
    batch.draw_calls(Random(0))
    batch.draw_inputs()
    batch.launch(range(2))
    assert batch.wrong_elements() > 0


def test_a_missing_rank_is_reported_and_later_calls_return_at_once(gpu):
    ranks = StreamRanks(gpu, scenario(), most_packets=1, timeout_s=0.2)
    data = gpu.allocate(16, 1)
    for _ in range(1000):
        ranks.endpoints[0].launch("one_shot", ranks.streams[0], (data, data), 16)
    with pytest.raises(
        TimeoutError, match="rank 0 gave up on rank 1 in 'call 0: poll buffer 0, slot 1'"
    ):
        ranks.finish()
