import dataclasses
from pathlib import Path

import numpy as np
import pytest

from tests import faults
from tests.memory.machines import ONE_EXPANDER, TWO_SOCKETS, forbid_mbind, node, pretend_machine
from tierstore import Store, Tier, TierStoreError
from tierstore._memory.backing import Backing, memory_kinds

DRAM, CXL = Tier("dram"), Tier("cxl", node=1)
TABLES = {"t": np.ones((4, 4), np.float32)}


def test_a_tier_is_a_frozen_value_that_prints_as_source():
    tier = Tier("cxl", "5%", node=np.array([2, 3]))
    assert {tier} == {Tier("cxl", "5%", node=[2, 3])}
    assert repr(tier) == "Tier('cxl', '5%', node=(2, 3))"
    assert repr(Tier("dram", 0, node=0)) == "Tier('dram', 0, node=0)"
    assert Tier("cxl", device=Path("/dev/dax0.0")).device == "/dev/dax0.0"
    assert dataclasses.replace(tier, capacity=8e9).capacity == 8_000_000_000
    with pytest.raises(dataclasses.FrozenInstanceError):
        tier.capacity = 1


@pytest.mark.parametrize(
    ("source", "direct"),
    [
        ("Tier('flash', in_place=True)", True),
        ("Tier('flash', in_place=True, direct=False)", False),
        ("Tier('flash', path='/mnt')", True),
        ("Tier('flash', path='/mnt', direct=False)", False),
    ],
)
def test_a_tier_in_files_is_direct_unless_told_otherwise(source, direct):
    tier = eval(source)
    assert (repr(tier), tier.direct, dataclasses.replace(tier)) == (source, direct, tier)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"name": 3}, TypeError, "name"),
        ({"name": " "}, ValueError, "empty"),
        ({"capacity": "lots"}, ValueError, "capacity of tier 'cxl'.*lots"),
        ({"capacity": "101%"}, ValueError, "100%"),
        ({"capacity": -1}, ValueError, "-1"),
        ({"capacity": 0.05}, TypeError, "5%"),
        ({"node": -1}, ValueError, "node"),
        ({"node": True}, TypeError, "node"),
        ({"node": "1"}, TypeError, "node"),
        ({"node": []}, ValueError, "one or more"),
        ({"node": [1, 1]}, ValueError, "distinct"),
        ({"device": 0}, TypeError, "path"),
        ({"device": "a\0"}, ValueError, "path"),
        ({"in_place": "no"}, TypeError, "in_place"),
        ({"node": 0, "emulated": True}, ValueError, "node and emulated"),
        ({"device": "/dev/dax0.0", "in_place": True}, ValueError, "device and in_place"),
        ({"path": "/mnt", "in_place": True}, ValueError, "in_place and path"),
        ({"path": 3}, TypeError, "path"),
        ({"path": ""}, ValueError, "path"),
        ({"path": "/mnt", "direct": "yes"}, TypeError, "direct"),
        ({"node": 1, "direct": True}, ValueError, "needs in_place=True or a path"),
    ],
)
def test_a_bad_tier_is_refused(options, error, message):
    with pytest.raises(error, match=message) as caught:
        Tier(**{"name": "cxl"} | options)
    assert isinstance(caught.value, TierStoreError)


@pytest.mark.parametrize(
    ("tiers", "error", "message"),
    [
        (DRAM, TypeError, "list of Tier"),
        ("dram", TypeError, "list of Tier"),
        ({DRAM, CXL}, TypeError, "fastest first"),
        ([], ValueError, "at least one"),
        ([DRAM, "cxl"], TypeError, r"tiers\[1\]"),
        ([CXL, CXL], ValueError, "named 'cxl'"),
        ([DRAM, Tier("cxl")], ValueError, "does not say where"),
        ([Tier("flash", in_place=True), CXL], ValueError, "last"),
        ([Tier("flash", path="/mnt"), CXL], ValueError, "last"),
        ([Tier("a", device="/dev/dax0.0"), Tier("b", device="/dev/dax0.0")], ValueError, "dax0.0"),
    ],
)
def test_a_bad_list_of_tiers_is_refused(tiers, error, message):
    with pytest.raises(error, match=message):
        Store(TABLES, tiers)


@pytest.mark.parametrize("kind", memory_kinds().values())
def test_other_processes_can_find_the_rows_of_each_kind_of_memory(kind):
    assert kind.option in dataclasses.asdict(DRAM)  # which is all that they are told
    assert kind.is_system_memory or kind.map_for_reader.__func__ != Backing.map_for_reader.__func__


def test_a_tier_that_does_not_say_where_it_is_is_told_each_kind_of_place():
    with pytest.raises(ValueError, match="device=, node=, path= or in_place=True"):
        Store(TABLES, [DRAM, Tier("cxl")])


def test_node_zero_says_where_a_tier_is(monkeypatch, tmp_path):
    pretend_machine(monkeypatch, tmp_path, ONE_EXPANDER)
    with Store(TABLES, [DRAM, Tier("cxl", node=0)]) as store:
        assert not store.stats().tiers["cxl"].emulated


HBM = {0: node("10 13", cpus="0", mib_per_second=10**5), 1: node("13 10", mib_per_second=10**6)}
THREE_KINDS = {0: node("10 20 20", "0", rank=4), 1: node("", rank=100), 2: node("", rank=22)}


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ({}, {}, {"dram": None}),
        ({0: node("10 21", "0"), 1: node("21 10", "1")}, {}, {"dram": None}),
        (ONE_EXPANDER, {}, {"dram": 0, "cxl": 1}),
        (ONE_EXPANDER, {"allowed": "0"}, {"dram": None}),
        (ONE_EXPANDER | {1: node("20 10", gib=0)}, {}, {"dram": None}),
        (TWO_SOCKETS, {"cpus": [1]}, {"dram": 0, "cxl": (4, 5)}),
        (TWO_SOCKETS, {"cpus": [5]}, {"dram": 1, "cxl": 8}),
        (TWO_SOCKETS, {"cpus": range(8)}, {"dram": (0, 1), "cxl": (4, 5, 8)}),
        (THREE_KINDS, {}, {"dram": 0, "cxl": 2, "cxl2": 1}),
        (HBM, {}, {"dram": None}),
    ],
)
def test_discovery(monkeypatch, tmp_path, nodes, options, expected):
    pretend_machine(monkeypatch, tmp_path, nodes, **options)
    assert [(tier.name, tier.node) for tier in faults.default_tiers()] == list(expected.items())


def test_discovery_warns_of_nodes_that_a_container_keeps_from_it(monkeypatch, tmp_path, caplog):
    pretend_machine(monkeypatch, tmp_path, ONE_EXPANDER)
    forbid_mbind(monkeypatch)
    assert faults.default_tiers() == (DRAM,)
    assert "node 1" in caplog.text and "CAP_SYS_NICE" in caplog.text
