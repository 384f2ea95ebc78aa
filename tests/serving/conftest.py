import pytest
from learned_logs import learn_logs
from servers import serving


@pytest.fixture(scope="package")
def bank(shared_folder):
    """The folder of LoRA tasks that have learned `chats.ride` and `chats.stay`. Its base lies beside it."""
    return shared_folder(learn_logs) / "bank"


@pytest.fixture(scope="package")
def server(bank):
    with serving(bank) as (url, service):
        yield url, service


@pytest.fixture(scope="package")
def lenient(bank):
    """A server that withholds nothing, for calls that a schema forces on the model."""
    with serving(bank, min_confidence=0) as (url, _):
        yield url
