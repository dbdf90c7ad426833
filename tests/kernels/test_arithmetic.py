import numpy as np
import pytest

from pdsim.protocols.ptx.arithmetic import operation

M = 2**32 - 1


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("div.s32", (-7 & M, 2), -3),
        ("rem.s32", (-7 & M, 2), -1),
        ("div.u32", (M, 2), M // 2),
        ("mul.hi.s32", (-5 & M, 1431655766), -2),
        ("mul.hi.u32", (M, 2), 1),
        ("shr.s32", (1 << 31, 40), -1),
        ("shr.u32", (1 << 31, 40), 0),
        ("min.s32", (M, 1), -1),
        ("min.u32", (M, 1), 1),
        ("bfe.s32", (0xF0, 4, 4), -1),
        ("bfe.u32", (0xF0, 4, 4), 15),
        ("bfi.b32", (0x1AB, M, 8, 8), 0xFFFFABFF),
        ("prmt.b32", (0x03020180, 0x07060504, 0x8754), 0xFF070504),
        ("lop3.b32", (0b1100, 0b1010, 0b0110, 0xF0 & 0xCC ^ 0xAA), 0b1110),
        ("setp.lt.s16", (0x8000, 1), 1),
        ("setp.lo.u16", (0x8000, 1), 0),
        ("setp.eq.and.s32", (1, 1, 0), 0),
        ("setp.eq.f32", (0x80000001, 0), 0),
        ("setp.eq.ftz.f32", (0x80000001, 0), 1),
        ("setp.neu.f32", (0x7FC00000, 0), 1),
        ("setp.ne.f32", (0x7FC00000, 0), 0),
        ("cvt.s32.s8", (0x180,), -128),
        ("cvt.rzi.s32.f32", (0xFF800000,), -(2**31)),
        ("cvt.rn.bf16.f32", (0x3F808000,), 0x3F80),
        ("cvt.rn.bf16.f32", (0x3F818000,), 0x3F82),
        ("cvt.rn.bf16x2.f32", (0x3F800000, 0x40000000), 0x3F804000),
        ("add.ftz.f32", (0x80000001, 0x80000000), 0x80000000),
        ("add.bf16x2", (0x3F804000, 0x3F803F80), 0x40004040),
        # (1 + 2^-12)^2 is a tie, which the tiny addend breaks; in doubles it would be lost.
        ("fma.rn.f32", (0x3F800800, 0x3F800800, 0x0D800000), 0x3F801001),
    ],
)
def test_corner_cases(opcode, operands, expected):
    assert operation(opcode)(*operands) & M == expected & M


@pytest.mark.parametrize(("name", "floats", "bits"), [("f32", "<f4", "<u4"), ("f16", "<f2", "<u2")])
@pytest.mark.parametrize(("opcode", "reference"), [("add", np.add), ("mul", np.multiply)])
def test_rounding_agrees_with_numpy(opcode, reference, name, floats, bits):
    a, b = np.frombuffer(np.random.default_rng(0).bytes(8000), floats).reshape(2, -1)
    with np.errstate(all="ignore"):
        expected = reference(a, b)
    got = list(map(operation(f"{opcode}.{name}"), a.view(bits).tolist(), b.view(bits).tolist()))
    assert ((np.array(got, bits) == expected.view(bits)) | np.isnan(expected)).all()


@pytest.mark.parametrize(
    "opcode",
    ["add.sat.s32", "add.cc.u32", "add.rz.f32", "add.f64", "div.approx.f32", "vote.all.pred"],
)
def test_what_is_not_known_exactly_is_not_guessed(opcode):
    assert operation(opcode) is None
