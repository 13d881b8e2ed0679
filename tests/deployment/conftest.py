import pytest

from tests.deployment.services import unused_name


@pytest.fixture
def name():
    with unused_name() as name:
        yield name
