import pytest

from tests.anatomy.painting import Atlas


@pytest.fixture(scope="session")
def atlas(data):
    return Atlas(data)
