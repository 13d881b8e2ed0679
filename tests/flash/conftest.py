import tempfile
from pathlib import Path

import pytest

from tests.support import missing
from tierstore._flash.queues import ENGINE_VARIABLE, ENGINES, why_engine_fails


@pytest.fixture
def folder():
    """A folder on a disk. /tmp is often memory, which has no direct I/O, and /var/tmp is not."""
    with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="tierstore-test-") as name:
        yield Path(name)


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    if reason := why_engine_fails(request.param):
        missing(f"{request.param} ({reason})")
    monkeypatch.setenv(ENGINE_VARIABLE, request.param)
    return request.param
