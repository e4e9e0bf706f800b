import pytest

from tests.support import hf_models


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    return {family: hf_models.write(tmp_path_factory.mktemp(family), family) for family in hf_models.FAMILIES}
