import pytest
from pdsim_backends.launch.placement import Placement
from pdsim_backends.transports.sizes import sizes_bytes
from pdsim_backends.wire import Machine

from pdsim.core.errors import InputError
from pdsim.scenario.footprint import footprint_of
from tests.backends.support import deployment_of

CARD_BYTES = 85 * 10**9


def fit(deployment, symmetric):
    machine = Machine("127.0.0.1", "here", 16, 2**37, (("H100", CARD_BYTES),) * 8)
    nodes = [place.node for place in deployment.places]
    placement = Placement.of(deployment, dict.fromkeys(nodes, machine), True)
    return placement.fit_pools(deployment, dict.fromkeys(nodes, 1), symmetric)[0]


def most_bytes_with_the_largest_pool(deployment):
    pool_bytes = max(sizes_bytes(deployment, place)["kv"] for place in deployment.places)
    layouts = deployment.layouts.values()
    return pool_bytes + max(footprint_of(deployment.model, x).weight_bytes for x in layouts)


@pytest.mark.parametrize(("model", "prefill_tp"), [("llama-3.1-8b", 1), ("llama-3.1-70b", 2)])
def test_a_symmetric_pool_fits_beside_the_other_sides_weights(model, prefill_tp):
    side = {"mem_fraction_static": 0.95}
    deployment = deployment_of(
        model=model, prefill=side | {"tp_size": prefill_tp}, decode=side | {"tp_size": 4}
    )
    assert most_bytes_with_the_largest_pool(fit(deployment, False)) > CARD_BYTES
    assert 0.9 < most_bytes_with_the_largest_pool(fit(deployment, True)) / CARD_BYTES <= 0.95


def test_a_sized_pool_that_fits_only_its_own_side_is_refused():
    decode = {"tp_size": 4, "max_total_tokens": 2_150_000}
    deployment = deployment_of(model="llama-3.1-8b", decode=decode)
    assert fit(deployment, False).capacities["decode"] == deployment.capacities["decode"]
    with pytest.raises(InputError, match=r"every rank the largest pool; lower decode\.max_total"):
        fit(deployment, True)
