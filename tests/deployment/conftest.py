import pytest

from tests.stores import unused_name


@pytest.fixture
def name():
    with unused_name() as name:
        yield name
