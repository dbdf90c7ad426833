"""A request that grows page by page is not checked afresh, and still no damage gets past."""

import pytest

from pdsim.core.batch import Row
from pdsim.core.request import Request
from pdsim.judge.tokens import Writer
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.sim.provenance import Provenance

REQUEST = Request(0, ((0, 2),), 2, 9, 9)
GROWTH = ((0, 3), (7, 1)), ((0, 3), (7, 2)), ((0, 3), (7, 2), (20, 1))


def misreads(*later_pages, overwritten=None):
    deployment, found = resolve(load_scenario({"model": "toy"})), []
    memory = Provenance(deployment, deployment.places[-1], lambda: 0, found.append)
    memory.prefill([Row(0, REQUEST, ((0, 2),), 0, 2)])
    for start, pages in enumerate([((0, 3),), *later_pages], 2):
        if overwritten and start == 4:
            memory.write(memory.read(((50, 1),)), overwritten, Writer("transfer", 1, 1, 0))
        memory.decode([Row(0, REQUEST, pages, start, 1)], 0, 1)
    return found


def test_growth_is_no_misread():
    assert misreads(*GROWTH) == []


@pytest.mark.parametrize("page", [0, 7])
def test_a_write_into_an_old_or_an_added_page_is_seen(page):
    assert misreads(*GROWTH, overwritten=((page, 1),))


@pytest.mark.parametrize("pages", [((0, 3), (1, 1)), ((4, 3), (7, 1))], ids=["own", "moved"])
def test_pages_that_are_no_growth_are_seen(pages):
    assert misreads(pages, (*pages, (9, 1)))
