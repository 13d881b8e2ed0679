import gc

import pytest

from tests.stores import files_of
from tests.support import need


@pytest.fixture
def name(name):
    """A name for a shared store, of which no file may be left."""
    yield name
    gc.collect()
    assert files_of(name) == []


@pytest.fixture
def versions(tmp_path):
    """Saves of two models of one shape."""
    version = need("tests.torch.saved_models").Version
    return version(tmp_path / "1"), version(tmp_path / "2")
