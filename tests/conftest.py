import pytest

import mc2
from tests.pool import close_pools


@pytest.fixture(scope="session", autouse=True)
def _pools():
    yield
    close_pools()


@pytest.fixture(autouse=True)
def _settings():
    with mc2.turbo_config.override():
        yield
