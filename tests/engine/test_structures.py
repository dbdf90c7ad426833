"""Runs of pages, and what is built on them, against plain lists."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pdsim.core.batch import TokenDetails
from pdsim.core.metadata import Metadata, SlotLayout
from pdsim.core.pages import cut, flatten, join, page_count, pair_runs
from pdsim.engine.pools import PagePool
from pdsim.engine.radix import RadixCache
from pdsim.sim.ranges import Ranges
from pdsim.workloads import PrefixIndex

SEEDED = settings(derandomize=True, deadline=None, max_examples=100)
runs = st.lists(st.tuples(st.integers(0, 20), st.integers(1, 5)), max_size=4).map(tuple)


@SEEDED
@given(runs, runs, st.integers(0, 12), st.integers(0, 24))
def test_runs_act_like_the_flat_list(pages, more, start, end):
    assert flatten(cut(pages, start, end)) == flatten(pages)[start:end]
    assert flatten(join(pages, more)) == flatten(pages) + flatten(more)
    paired = [(a + i, b + i) for a, b, count in pair_runs(pages, more) for i in range(count)]
    assert paired == list(zip(flatten(pages), flatten(more), strict=False))


@SEEDED
@given(st.lists(st.tuples(st.integers(0, 15), st.integers(1, 6)), max_size=10))
def test_ranges_act_like_an_array(writes):
    ranges, array = Ranges(), [None] * 24
    for value, (start, count) in enumerate(writes):
        assert set(ranges.put(start, start + count, value)) == set(array[start : start + count])
        array[start : start + count] = [value] * count
    assert [value for a, b, value in ranges.items(2, 22) for _ in range(a, b)] == array[2:22]


@SEEDED
@given(st.lists(st.integers(-4, 9), max_size=30))
def test_the_pool_never_hands_out_a_page_twice_and_merges_back(steps):
    pool, held = PagePool("pages", 24, lambda event: None), []
    for step in steps:
        if 0 < step <= pool.free:
            held.append(pool.take(0, step))
            assert page_count(held[-1]) == step
        elif held:
            pool.give(0, held.pop(step % len(held)))
        pages = [page for each in held for page in flatten(each)]
        assert len(set(pages)) == len(pages) == 24 - pool.free
    for each in held:
        pool.give(0, each)
    assert pool.take(0, 24) == ((0, 24),)


@SEEDED
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), max_size=8), st.integers(1, 3))
def test_the_cache_matches_the_longest_whole_page_prefix(prompts, size):
    pool, index, cached = PagePool("pages", 99, lambda event: None), PrefixIndex(), {}
    cache = RadixCache(pool, size, lambda event: None)
    for prompt in prompts:
        spans, whole = index.spans(prompt), len(prompt) // size
        keys = [tuple(prompt[: (page + 1) * size]) for page in range(whole)]
        node, pages = cache.lock_prefix(0, spans, len(prompt))
        assert flatten(pages) == [cached[key] for key in keys if key in cached]
        pages = join(pages, pool.take(0, whole - node.end))
        node, pages = cache.insert(0, spans, len(prompt), node, pages)
        cached |= zip(keys, flatten(pages), strict=True)
        assert cache.evictable_pages == len(cached) - whole
        cache.unlock(0, node)
    cache.evict(99)
    assert (pool.free, cache.evictable_pages) == (99, 0)


def test_a_slot_round_trips_and_reads_as_empty_until_all_of_it_has_landed():
    layout = SlotLayout(hidden_bytes=100)
    details = TokenDetails(-0.5, (-0.5, -2.0), (7, 8), (0.25,), (9,), b"hidden")
    assert all(offset % 64 == 0 for offset in [*layout.offsets.values(), layout.slot_bytes])
    for metadata in (Metadata(2**62, 7, True, 3, details), Metadata(1, 0, False, 0), None):
        assert layout.unpack(layout.pack(metadata)) == metadata
    slot = layout.pack(Metadata(5, 7, False, 3, details))
    assert layout.unpack(slot[:128] + bytes(len(slot) - 128)) is None
