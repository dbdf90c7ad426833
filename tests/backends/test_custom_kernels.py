"""custom.cu without a GPU: compiled by NVRTC, and run on CPU threads."""

import ctypes
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pdsim_backends.groups.reducers import custom_kernels
from pdsim_backends.groups.reducers.custom_kernels import FUNCTIONS, SOURCE, CustomKernels

import pdsim
from pdsim.core.errors import InputError

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.real

RANKS = 3
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def test_the_kernels_compile():
    try:
        cubin = custom_kernels.compile_custom(8, 90)
    except InputError as error:
        pytest.skip(str(error))
    assert all(f".text.{name}\0".encode() in cubin for name in FUNCTIONS)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("there is no g++")
    built = tmp_path_factory.mktemp("emulated") / "custom.so"
    flags = [*custom_kernels.compiler_flags(RANKS), "--std=c++20", "-w", "-shared", "-fPIC"]
    headers = Path(__file__).with_name("emulated")
    subprocess.run(["g++", *flags, f"-I{headers}", "-xc++", SOURCE, "-o", built], check=True)
    return ctypes.CDLL(built)


class EmulatedGpu:
    def __init__(self, library):
        self.library, self.memory = library, []

    def load(self, cubin, names):
        return {name: getattr(self.library, name) for name in names}

    def allocate(self, size_bytes):
        self.memory.append(torch.zeros(size_bytes, dtype=torch.uint8))
        return self.memory[-1].data_ptr()

    allocate_on_host = allocate

    def export(self, address):
        return address

    map_peer = export

    def make_current(self):
        pass

    def launch(self, function, blocks, threads, stream, argument):
        assert ctypes.sizeof(argument) == 15 * 8
        self.library.launch(function, min(blocks, 3), threads, ctypes.byref(argument))


@pytest.fixture
def ranks(library, monkeypatch):
    monkeypatch.setattr(custom_kernels, "THREADS", 4)
    gpu = EmulatedGpu(library)
    ranks = [CustomKernels(gpu, b"", rank) for rank in range(RANKS)]
    for kernels in ranks:
        kernels.connect([each.handle for each in ranks])
    return ranks


def run_calls(ranks, calls, timeout_s=60):
    """Each rank goes through all the calls at its own pace. A call is a kernel and its terms."""

    def run(rank):
        kernels, totals = ranks[rank], []
        for index, (function, everyone) in enumerate(calls):
            time.sleep(0.005 * (index % RANKS == rank))
            own = total = everyone[rank].clone()
            source, in_pool = own.data_ptr(), index % 3 == 2 and "quick" not in function
            if in_pool:
                source = ctypes.memmove(kernels.pool_address + 512, source, own.nbytes)
                total.zero_()
            addresses = source, total.data_ptr()
            kernels.launch(function, 0, addresses, own.nbytes, timeout_s, not in_pool)
            totals.append(total)
        return totals

    with ThreadPoolExecutor(RANKS) as threads:
        return list(threads.map(run, range(len(ranks))))


def terms(packets, dtype, seed=0):
    generator = torch.Generator().manual_seed(2 * packets + seed)
    shape = RANKS, packets * 16 // DTYPES[dtype].itemsize
    return torch.randn(shape, generator=generator).to(DTYPES[dtype])


def test_mixed_calls_add_in_rank_order(ranks):
    calls = [
        (f"{stages}_stage_{dtype}", terms(packets, dtype, seed))
        for packets in (1, 100, 2, 37, 5)
        for dtype in DTYPES
        for seed, stages in enumerate(("one", "two"))
    ]
    for totals in run_calls(ranks, calls):
        for (function, everyone), total in zip(calls, totals, strict=True):
            assert torch.equal(total, sum(everyone.float()).to(total.dtype)), function


def test_quick_keeps_within_its_bound_and_gives_every_rank_the_same(ranks):
    from tests.backends.all_reduce_programs import share_of_quick_bound

    calls = [(f"quick_{d}", terms(n, d)) for n in (1, 203, 6) for d in ("bf16", "fp16")]
    first, *others = run_calls(ranks, calls)
    shares = [share_of_quick_bound(x, total) for (_, x), total in zip(calls, first, strict=True)]
    assert 0.1 < max(shares) <= 1
    assert all(all(map(torch.equal, first, totals)) for totals in others)


def test_quick_keeps_zeros_and_hides_no_nan(ranks):
    everyone = torch.zeros(RANKS, 96, dtype=torch.bfloat16)
    everyone[1, 40], everyone[2, 70] = torch.nan, torch.inf
    (total,), *_ = run_calls(ranks, [("quick_bf16", everyone)])
    assert total[:32].tolist() == [0] * 32
    assert not total[[40, 70]].isfinite().any()


def test_a_rank_that_never_comes_is_named_and_waited_for_once(ranks):
    began_s = time.monotonic()
    run_calls(ranks[:2], [("two_stage_bf16", terms(9, "bf16"))] * 30, timeout_s=1)
    assert [kernels.missing_ranks() for kernels in ranks[:2]] == [[2], [2]]
    assert time.monotonic() - began_s < 20


@pytest.mark.parametrize(("flag_tables", "verdict"), [(2, "ok"), (1, "deadlock")])
def test_the_checker_passes_their_barrier_with_one_and_two_stages_mixed(
    flag_tables, verdict, tmp_path
):
    calls = [{"algorithm": f"counter-{n}-shot", "packets": 2} for n in ("two", "two", "one", "two")]
    keys = {"kind": "allreduce", "algorithm": "counter-two-shot", "flag_tables": flag_tables}
    assert pdsim.check(keys | {"calls": calls}, out=tmp_path).verdict == verdict
