"""One suite for the ports, on the simulator and on every real backend and transport."""

import pytest
from pdsim_backends.transports.catalog import TRANSPORTS

from pdsim.core.errors import InputError
from pdsim.scenario.toy import Oracle
from tests.backends.support import REAL_WORLDS, TOPOLOGIES, deployment_of, pool, run_real, world
from tests.conformance import programs
from tests.conformance.simulated import call_simulated

# Between them: whole pages, a slice of the target, a slice of the source, and a stage's layers.
LAYOUTS = ["tp1to1", "tp1to2", "pp2x2to1"]
PAGES = {
    "contiguous": {"tokens": 30, "source": [[2, 8]], "target": [[5, 9]], "moved": [[20, 9]]},
    "runs": {
        "tokens": 30,
        "source": [[9, 3], [0, 5]],
        "target": [[40, 1], [4, 4], [12, 4]],
        "moved": [[30, 5], [20, 4]],
    },
    "scattered": {
        "tokens": 190,
        "source": [[page, 1] for page in range(100, 4, -2)],
        "target": [[page, 1] for page in range(1, 148, 3)],
        "moved": [[200, 49]],
    },
}


@pytest.fixture(scope="module", params=[world("sim"), *REAL_WORLDS])
def backend(request):
    return request.param


@pytest.fixture(scope="module", params=LAYOUTS)
def deployment(request, backend):
    return deployment_of(
        "prefill.max_total_tokens=1024",
        "decode.max_total_tokens=2048",
        page_size=programs.PAGE_SIZE,
        **TOPOLOGIES[request.param],
    )


def call(backend, deployment, program, argument=None):
    name, transport = backend
    if name == "sim":
        return call_simulated(deployment, program, argument)
    source = f"{programs.__file__}:{program.__name__}"
    return pool(name).call(deployment, source, transport, argument, timeout_s=180)


@pytest.mark.parametrize(
    "program",
    [
        programs.time_and_signals,
        programs.locks,
        programs.resting,
        programs.messages_keep_their_order,
        programs.collectives,
        programs.pipeline_sends,
        programs.routes,
        programs.metadata,
    ],
)
def test_port(backend, deployment, program):
    """The assertions are in the program."""
    assert set(call(backend, deployment, program)) == {place.name for place in deployment.places}


@pytest.mark.parametrize("pages", PAGES)
def test_kv_reaches_the_right_pages_heads_and_layers(backend, deployment, pages):
    check_kv(backend, deployment, PAGES[pages])


def test_reads(backend, deployment):
    if backend[1] and not TRANSPORTS[backend[1]].reads:
        pulling = deployment_of("transfer.mode=pull")
        with pytest.raises(InputError, match=rf"transfer\.mode.*--transport {backend[1]}"):
            run_real(backend, pulling)
        return
    call(backend, deployment, programs.metadata_reads)
    for case in PAGES.values():
        # Into pages that no write of the same prompt has filled.
        case = case | {"target": [[first + 256, count] for first, count in case["target"]]}
        check_kv(backend, deployment, case | {"prefill_heads": heads_of(deployment, "prefill")})


def heads_of(deployment, role):
    shards = [place.shard for place in deployment.replica(role, 0)]
    return [[shard.kv_heads.start, shard.kv_heads.stop] for shard in shards]


def check_kv(backend, deployment, case):
    decode = deployment.replica("decode", 0)
    case = case | {"decode_heads": heads_of(deployment, "decode")}
    expected = Oracle(deployment.model).tokens(programs.request_of(case), rid=1, count=4)
    tokens = call(backend, deployment, programs.kv_transfer, case)
    assert [tokens[place.name] for place in decode] == [expected] * len(decode)


@pytest.mark.parametrize("real_backend", REAL_WORLDS)
def test_a_write_larger_than_any_staging_buffer(real_backend):
    wide = {"base": "toy", "num_hidden_layers": 32, "head_dim": 256}  # 128 KiB a token
    pages = 270 if real_backend[0] == "gpu" else 20
    sides = {"max_total_tokens": (2 * pages + 8) * programs.PAGE_SIZE}
    deployment = deployment_of(
        model=wide, page_size=programs.PAGE_SIZE, prefill=sides, decode=sides
    )
    case = {
        "tokens": pages * programs.PAGE_SIZE,
        "source": [[pages, 7], [0, pages - 7]],
        "target": [[1, pages + 1]],
        "moved": [[pages + 3, pages + 1]],
        "decode_heads": [[0, 4]],
    }
    expected = Oracle(deployment.model).tokens(programs.request_of(case), rid=1, count=4)
    assert call(real_backend, deployment, programs.kv_transfer, case)["decode0/rank0"] == expected
