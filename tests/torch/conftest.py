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


@pytest.fixture(scope="session")
def other_device():
    """A device that computes on the CPU but, like a GPU, refuses tensors from elsewhere."""
    need("torch._lazy.ts_backend").init()  # a process can do this only once
    return "lazy"
