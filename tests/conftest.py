import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.stores import unused_name

# Compilation makes a first example slow, so there are no deadlines.
_PATIENT = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", max_examples=50, derandomize=True, **_PATIENT)
settings.register_profile("thorough", max_examples=2000, **_PATIENT)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# A shell has its background jobs ignore Ctrl-C, and tests send it to themselves and their children.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    # These hold few tests, and long ones. Begun last, they would leave the other workers idle.
    items.sort(key=lambda item: item.path.parent.name not in ("qemu", "ray"))


@pytest.fixture
def name():
    """A name for a shared store, whose files are removed afterwards."""
    with unused_name() as name:
        yield name
