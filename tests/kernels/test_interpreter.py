"""Small programs written in PTX, so these need no compiler. Two ranks share one buffer."""

from functools import partial

import pytest

from pdsim.core.errors import InputError
from pdsim.protocols.device import Device
from pdsim.protocols.evidence import finding_of
from pdsim.protocols.history import History
from pdsim.protocols.model import Model, Protocol
from pdsim.protocols.ptx.kernel import Kernel
from pdsim.protocols.ptx.launch import Shape
from pdsim.protocols.ptx.memory import AddressSpace
from pdsim.protocols.ptx.parse import parse
from pdsim.protocols.ptx.thread import Grid
from pdsim.protocols.ptx.visibility import first_stale_read
from pdsim.search.exhaustive.check import check_model
from pdsim.search.exhaustive.determinate import survey
from tests.protocols.cases import scenario

KERNEL = """
.visible .entry kernel(.param .u64 buffer) {
  .reg .b32 %r<4>; .reg .b64 %b; .reg .pred %p, %first; .shared .align 4 .b8 word[4];
  .loc 1 7 1
  ld.param.u64 %b, [buffer]; mov.u32 %r0, %tid.x; setp.eq.u32 %first, %r0, 0;
  BODY
  ret;
}
.file 1 "mine.cuh"
"""
SEND = "st.global.u32 [%b], 42; {}.u32 [%b+4], 1;"
SPIN = "$spin: {}.u32 %r1, [%b+4]; setp.eq.u32 %p, %r1, 0; @%p bra $spin;"
EXPECT = "ld.global.u32 %r2, [%b]; setp.ne.u32 %p, %r2, 42; @%p trap;"


def outcome(*bodies, threads=1):
    class Ranks(Protocol):
        def actors(self):
            memory, shape, actors = AddressSpace(), Shape((1, 1), threads), {}
            buffer = memory.of(self.region("buffer", 16, rank=9)).to_bytes(8, "little")
            for rank, body in enumerate(bodies):
                kernel = Kernel(parse(KERNEL.replace("BODY", body)).entries["kernel"])
                grid = Grid(
                    rank, 0, kernel, shape, [buffer], memory, bytearray(len(kernel.code)), str
                )
                grid.allocate(self)
                block = {f"thread {p.thread}": partial(grid.run, p) for p in shape.positions()}
                device = Device(self, rank, {0: 1})
                device.launch_workers("call 0", 0, [block], pdl=False)
                actors |= device.actors()
            return actors

    model = Model(Ranks(scenario()))
    found = survey(model)
    searched = check_model(model)[0].verdict
    assert bool(found.failed) == (searched != "ok")
    if found.failed:
        return finding_of(found.failed, timed=False).mechanism.split(" at ")[0]
    return "stale" if first_stale_read(History(found.first)) else "ok"


@pytest.mark.parametrize(
    ("store", "load", "after", "expected"),
    [
        ("st.release.sys", "ld.acquire.sys", "", "ok"),
        ("membar.sys; st.volatile", "ld.volatile", "fence.acq_rel.sys;", "ok"),
        ("st.relaxed.sys", "ld.acquire.sys", "", "trap"),
        ("st.release.gpu", "ld.acquire.sys", "", "trap"),
        ("st.release.sys", "ld.relaxed.sys", "", "stale"),
        ("st.release.sys", "ld.acquire.gpu", "", "stale"),
        ("st.release.sys", "ld.volatile", "membar.gl;", "stale"),
        ("st.release.sys", "ld.global", "fence.sc.sys;", "stale"),
    ],
)
def test_passing_a_message(store, load, after, expected):
    assert outcome(SEND.format(store), SPIN.format(load) + after + EXPECT) == expected


@pytest.mark.parametrize(("barrier", "expected"), [("bar.sync 0;", "ok"), ("", "trap")])
def test_a_barrier_carries_another_threads_store_into_a_release(barrier, expected):
    send = f"@!%first st.u32 [%b], 42; {barrier} @%first st.release.sys.u32 [%b+4], 1;"
    receive = "@!%first ret;" + SPIN.format("ld.acquire.sys") + EXPECT
    assert outcome(send, receive, threads=2) == expected


def test_shared_memory_and_a_barrier_that_an_exited_thread_does_not_hold_up():
    body = """setp.eq.u32 %p, %r0, 2; @%p ret; @!%first st.shared.u32 [word], 42; bar.sync 0;
    ld.shared.u32 %r2, [word]; setp.ne.u32 %p, %r2, 42; @%p trap;"""
    assert outcome(body, threads=3) == "ok"
    assert outcome(body.replace("bar.sync 0;", ""), threads=3) == "trap"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (SPIN.format("ld.volatile"), "hang in poll"),
        ("$spin: bra $spin;", "hang in loop that reads nothing"),
        (
            "$spin: atom.cas.b32 %r1, [%b], 1, 0; setp.ne.u32 %p, %r1, 1; @%p bra $spin;",
            "hang in atomic",
        ),
        ("st.u32 [%b+16], 1;", "illegal address"),
        ("ld.u32 %r1, [%b+-4];", "illegal address"),
        ("mov.u64 %b, 0; ld.u32 %r1, [%b];", "illegal address"),
        ("st.v2.u32 [%b+4], {%r0, %r0};", "misaligned address"),
        ("{ .reg .b32 %r0; mov.u32 %r0, 5; } setp.ne.u32 %p, %r0, 0; @%p trap;", "ok"),
    ],
)
def test_one_thread(body, expected):
    assert outcome(body) == expected


def test_a_poll_that_gives_up_goes_on_with_what_it_has():
    retry = """$spin: ld.acquire.sys.u32 %r1, [%b+4]; add.u32 %r3, %r3, 1; setp.eq.u32 %p, %r1, 0;
    setp.lt.and.u32 %p, %r3, 100, %p; @%p bra $spin;"""
    assert outcome(SEND.format("st.release.sys"), retry + EXPECT) == "trap"


@pytest.mark.parametrize(
    "statement",
    [
        "shfl.sync.idx.b32 %r1, %r0, 0, 31, -1;",
        "mov.u32 %r1, %clock;",
        "call.uni (result), vprintf, (first, second);",
        "atom.add.u64 %b, [%b], 1;",
        "ld.const.u32 %r1, [%b];",
        "st.async.u32 [%b], 1;",
        "fence.proxy.alias;",
        "bar.red.or.pred %p, 0, %p;",
        "mov.u64 %b, a_global;",
    ],
)
def test_what_is_not_understood_is_refused_even_if_it_never_runs(statement):
    with pytest.raises(InputError, match=r"at mine\.cuh:7 is not understood"):
        outcome(f"ret; {statement}")
