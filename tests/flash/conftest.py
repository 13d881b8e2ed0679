import tempfile
from pathlib import Path

import pytest

import tierstore as ts
from tests.support import missing


@pytest.fixture
def folder():
    """A folder on a disk. /tmp is often memory, which has no direct I/O, and /var/tmp is not."""
    with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="tierstore-test-") as name:
        yield Path(name)


@pytest.fixture(params=["io_uring", "aio", "pread"])
def engine(request, monkeypatch, folder):
    monkeypatch.setenv("TIERSTORE_FLASH_ENGINE", request.param)
    try:
        ts.Store({"t": [[0.0]]}, [ts.Tier("flash", path=folder)]).close()
    except ts.TierStoreError as error:
        if "cannot be had" not in str(error):
            raise
        missing(str(error))
    return request.param
