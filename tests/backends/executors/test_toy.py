import time

import pytest

torch = pytest.importorskip("torch")

from pdsim import toy  # noqa: E402
from pdsim.core.batch import Batch  # noqa: E402
from tests.backends.executors.replica import Replica, request_of  # noqa: E402

pytestmark = pytest.mark.real

TOY = {"model": "toy"}
REQUESTS = [request_of(0, tuple(range(5, 42))), request_of(1, (7, 7, 9))]


def expected(replica, request, count):
    return toy.Oracle(replica.deployment.model).tokens(request, request.id, count)


@pytest.mark.parametrize(
    ("keys", "side"),
    [
        ({}, {}),
        ({"page_size": 4}, {"tp_size": 2, "pp_size": 2}),
        ({"kv_cache_dtype": "fp8"}, {"tp_size": 8}),
        ({"model": "toy-mla"}, {"tp_size": 2}),
        ({}, {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True}),
    ],
)
def test_tokens_are_the_oracles(keys, side):
    with Replica(TOY | keys, **side) as replica:
        tokens, details = replica.generate(REQUESTS, 6, chunk=16)
        assert tokens == [expected(replica, request, 6) for request in REQUESTS]
        assert details == [toy.details_of(each[0]) for each in tokens]


def test_attention_groups_with_unequal_work_keep_their_own_sums():
    with Replica(TOY, tp_size=4, dp_size=2, enable_dp_attention=True) as replica:
        rows = [[replica.row(request, 0, request.input_tokens)] for request in REQUESTS]
        outputs = replica.forward("prefill", *rows)
        assert [o.tokens for o in outputs] == [expected(replica, r, 1) for r in REQUESTS]


@pytest.mark.parametrize("garbage", [0.0, 251.0, torch.nan])
def test_one_wrong_element_changes_the_token(garbage):
    request = REQUESTS[0]
    with Replica(TOY) as replica:
        row = replica.row(request, 0, 30)
        replica.forward("prefill", [row])
        replica.pools[0].kv[-1, 1, row.pages[3][0], -1, -1] = garbage
        (output,) = replica.forward("prefill", [replica.row(request, 30, 7)])
        assert output.tokens != expected(replica, request, 1)


def test_restore_brings_kv_back_to_other_pages(monkeypatch):
    monkeypatch.setattr("pdsim_backends.executors.pool._HOST_BLOCK_BYTES", 10_000)
    request = REQUESTS[0]
    with Replica(TOY | {"page_size": 4}) as replica:
        (executor,) = replica.executors
        ((first,),), _ = replica.generate([request], 1)
        copy = executor.offload(replica.pages.pop(0), 37).result()
        replica.pools[0].kv.zero_()
        row = replica.row(request, 37, 1, first)
        executor.restore(copy, row.pages)
        assert [first, *replica.forward("decode", [row])[0].tokens] == expected(replica, request, 2)


def test_a_request_ends_with_its_last_token():
    request = request_of(3, (1, 2, 3), output_tokens=2)
    with Replica(TOY) as replica:
        assert replica.forward("prefill", [replica.row(request, 0, 3)])[0].ended == []
        assert replica.forward("decode", [replica.row(request, 3, 1, 5)])[0].ended == [3]


def test_fixed_timing_is_the_least_that_a_batch_takes():
    with Replica(TOY | {"timing": {"prefill_ms": 100}}) as replica:
        began = time.monotonic()
        replica.generate(REQUESTS, 1)
        assert time.monotonic() - began >= 0.1


def test_a_failure_comes_out_of_its_future_and_later_work_runs():
    with Replica(TOY) as replica:
        unknown = replica.executors[0].launch(Batch("decode", [replica.row(REQUESTS[1], 3, 1)]))
        assert isinstance(unknown.exception(10), KeyError)
        assert replica.generate(REQUESTS[:1], 2)[0] == [expected(replica, REQUESTS[0], 2)]


def test_a_decode_step_of_several_tokens_is_refused():
    with Replica({"model": "toy"}, role="decode") as replica:
        row = replica.row(request_of(1, [5, 6, 7]), 3, 2, token=4)
        with pytest.raises(NotImplementedError, match="one token for each request"):
            replica.forward("decode", [row])
