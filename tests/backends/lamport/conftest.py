import pytest
from pdsim_backends.lamport.driver import Gpu

from pdsim.core.errors import InputError


@pytest.fixture
def gpu():
    try:
        device = Gpu()
    except InputError as error:
        pytest.skip(str(error))
    with device:
        yield device
