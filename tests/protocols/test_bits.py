from random import Random

import numpy as np
import pytest

from pdsim.protocols.bits import Format


@pytest.mark.parametrize(("dtype", "numpy_type"), [("fp16", np.float16), ("fp32", np.float32)])
def test_sums_of_arbitrary_bits_match_numpy(dtype, numpy_type):
    random = Random(0)
    for _ in range(300):
        packets = [random.randbytes(16) for _ in range(3)]
        with np.errstate(all="ignore"):
            total = sum(np.frombuffer(p, numpy_type).astype(np.float32) for p in packets)
            expected = total.astype(numpy_type)
        np.testing.assert_array_equal(
            np.frombuffer(Format(dtype).add(packets), numpy_type), expected
        )


@pytest.mark.parametrize(
    ("value", "bits"),
    [
        (1.0, 0x3F80),
        (-0.0, 0x8000),
        (257.0, 0x4380),
        (259.0, 0x4382),
        (2.0**-133, 1),
        (1e39, 0x7F80),
    ],
)
def test_bf16_rounds_ties_to_even(value, bits):
    assert Format("bf16").encode(value) == bits


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_inputs_are_non_zero_and_differ_by_rank_call_and_packet(dtype):
    unit = Format(dtype)
    packets = [unit.input_packet("distinct", *place) for place in np.ndindex(8, 8, 8)]
    assert len(set(packets)) == len(packets)
    assert all(unit.decode(bits) for packet in packets for bits in unit.split(packet))
