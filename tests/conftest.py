import pytest

import mc2
from tests.support.pool import close_pools


def pytest_collection_modifyitems(items):
    """Run the tests of each world size together, so that they share one pool."""
    items.sort(key=lambda item: getattr(getattr(item, "callspec", None), "params", {}).get("world", 0))


@pytest.fixture(scope="session", autouse=True)
def _pools():
    yield
    close_pools()


@pytest.fixture(autouse=True)
def _settings():
    with mc2.turbo_config.override():
        yield
