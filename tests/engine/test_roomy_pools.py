"""A full cache costs little more than an empty one, and is evicted as `--literal` evicts it."""

from hypothesis import given, settings
from hypothesis import strategies as st

import pdsim
from pdsim.core.events import CACHE, Acquired, Released
from pdsim.core.pages import page_count
from tests.engine.test_equivalence import SEEDED
from tests.support import Log, with_patch


def between(least, most):
    return {"distribution": "uniform", "min": least, "max": most}


@st.composite
def full_caches(draw):
    decode = {
        "max_total_tokens": draw(st.sampled_from([400, 640, 1500])),
        "num_reserved_decode_tokens": draw(st.sampled_from([0, 30])),
        "clip_max_new_tokens": draw(st.sampled_from([1, 4096])),
        "disable_overlap_schedule": draw(st.booleans()),
    }
    layouts = [
        {"colocated": True},
        {"colocated": True, "prefill": {"enable_mixed_chunk": True, "chunked_prefill_size": 64}},
        {"colocated": True, "prefill": {"enable_hierarchical_cache": True}},
        {"decode": decode | {"enable_radix_cache": True}, "prefill": {"max_total_tokens": 640}},
    ]
    return {
        "seed": draw(st.integers(0, 99)),
        "page_size": draw(st.sampled_from([1, 4, 16])),
        "decode": decode,
        "workload": {
            "requests": 16,
            "rate_per_s": draw(st.sampled_from([20, 200])),
            "input_tokens": between(70, 130),
            "output_tokens": between(2, 70),
            "prefix_tokens": 64,
            "prefixes": 6,
        },
        **draw(st.sampled_from(layouts)),
        **draw(st.sampled_from([{}, {}, {"speculative": {}}, {"priority": {}}])),
    }


def evictions(keys, literal=False):
    log = Log()
    run = pdsim.run(keys, literal=literal, observers=[log])
    assert run.result.verdict == "ok"
    freed = log.of(Released, pool="pages", owner=CACHE)
    return run.requests, [(at_ns, node, page_count(event.runs)) for at_ns, node, event in freed]


def test_the_same_pages_are_evicted_at_the_same_times():
    counts = []

    @settings(SEEDED, max_examples=25)
    @given(full_caches())
    def check(keys):
        requests, evicted = evictions(keys)
        assert (requests, evicted) == evictions(keys, literal=True)
        counts.append(len(evicted))

    check()
    assert sum(count > 3 for count in counts) >= 12


BUSY = {
    "colocated": True,
    "decode": {"max_total_tokens": 20_000},
    "workload": {"requests": 120, "rate_per_s": 16, "input_tokens": between(500, 1500)},
}


def test_a_request_takes_its_pages_in_few_runs_from_a_full_pool():
    log = Log()
    pdsim.run(BUSY, observers=[log])
    assert len(log.of(Released, pool="pages", owner=CACHE)) > 60
    assert sum(len(event.runs) for _, _, event in log.of(Acquired, pool="pages")) < 3 * 120


def test_a_patch_cannot_overdraw_a_pool(tmp_path):
    patch = "class P(PrefillScheduler):\n def setup(self): self.kv.pages.take(0, 1500)"
    keys = {"prefill": {"max_total_tokens": 1000}, "decode": {"enable_radix_cache": True}}
    finding = pdsim.run(keys | {"patches": with_patch(tmp_path, patch)}).result.finding
    assert "1500 pages wanted, 1000 free" in finding.summary


def test_pages_that_a_patch_frees_too_early_are_still_used_again():
    keys = {
        "seed": 1002,
        "page_size": 16,
        "decode": {
            "max_total_tokens": 400,
            "num_reserved_decode_tokens": 0,
            "enable_radix_cache": True,
        },
        "workload": {"requests": 10, "input_tokens": between(70, 130), "prefixes": 2},
        "transfer": {"mode": "pull", "kv_load_failure_policy": "recompute"},
        "patches": ["overlapped-step-writes-into-reassigned-block"],
    }
    assert pdsim.run(keys).result.verdict == "corruption"
