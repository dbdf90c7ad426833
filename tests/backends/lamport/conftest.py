import pytest
from pdsim_backends.lamport.driver import Gpu

from pdsim.core.errors import InputError


def open_gpu():
    try:
        device = Gpu()
    except InputError as error:
        pytest.skip(str(error))
    with device:
        yield device


gpu = pytest.fixture(open_gpu, name="gpu")
# The card's context takes up to seconds to create, and lives while anyone holds it.
lasting_context = pytest.fixture(open_gpu, name="lasting_context", scope="module")
