"""What can be checked without CXL. tests/qemu has the real nodes and devices."""

import contextlib
import errno

import numpy as np
import pytest

from tests.memory.machines import ONE_EXPANDER, forbid_mbind, node, pretend_machine
from tierstore._base.errors import CapacityError, TierUnavailableError
from tierstore._base.sizes import MIB
from tierstore._memory import linux
from tierstore._memory.backing import Backing
from tierstore._memory.devdax import DeviceBacking
from tierstore._memory.numa import NodeBacking


def test_ordinary_memory_needs_no_mbind_and_stops_at_the_containers_limit(monkeypatch):
    forbid_mbind(monkeypatch)
    left_bytes = 100 * MIB
    monkeypatch.setattr(linux, "available_memory_bytes", lambda: left_bytes)
    backing = Backing("dram")
    with pytest.raises(CapacityError, match=r"tier 'dram' needs 2\.0 MiB more, and only 0 B"):
        while left_bytes >= 0:
            backing.commit(0, 2 * MIB)
            left_bytes -= 2 * MIB


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ((7,), "node 7 does not exist; this machine has nodes 0, 1, 2, 3"),
        ((1, 7), "node 7 does not exist"),
        ((1, 2), "node 2 has no memory online"),
        ((1, 3), "cpuset forbids node 3"),
    ],
)
def test_each_unusable_node_is_refused_with_its_cause(monkeypatch, tmp_path, nodes, message):
    machine = ONE_EXPANDER | {2: node("", gib=0), 3: node("")}
    pretend_machine(monkeypatch, tmp_path, machine, allowed="0-2")
    with pytest.raises(TierUnavailableError, match=message):
        NodeBacking("cxl", nodes)


def test_a_forbidden_mbind_is_refused_with_the_cure(monkeypatch, tmp_path):
    pretend_machine(monkeypatch, tmp_path, ONE_EXPANDER)
    forbid_mbind(monkeypatch)
    with pytest.raises(TierUnavailableError, match="CAP_SYS_NICE"):
        NodeBacking("cxl", (1,))


def test_pages_that_spill_to_another_node_are_given_back(monkeypatch, tmp_path):
    def spill(*args, verify=False, move=False):
        if verify:
            memory.array(np.uint8)[0] = 1
            raise OSError(errno.EIO, "Input/output error")

    pretend_machine(monkeypatch, tmp_path, ONE_EXPANDER)
    monkeypatch.setattr(linux, "set_node_policy", spill)
    with contextlib.closing(linux.reserve(2 * MIB)) as memory:
        with pytest.raises(CapacityError, match="could not put it on node 1"):
            NodeBacking("cxl", (1,)).commit(memory.address, 2 * MIB)
        assert memory.array(np.uint8)[0] == 0


def test_only_a_devdax_device_is_ever_opened(tmp_path):
    (tmp_path / "precious").write_bytes(b"data")
    for path in (tmp_path / "precious", tmp_path, "/dev/null"):
        with pytest.raises(TierUnavailableError, match="not a devdax device"):
            DeviceBacking("cxl", str(path))
    with pytest.raises(TierUnavailableError, match=r"No such file.*doctor"):
        DeviceBacking("cxl", str(tmp_path / "dax0.0"))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"data"]
