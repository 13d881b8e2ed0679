"""``--tier``, which every command reads alike."""

import json

import pytest

import tierstore as ts
from tests.planning.helpers import small_trace
from tierstore._cli.app import run
from tierstore._store.tier import parse_tiers
from tierstore.traces import write_trace


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "small.parquet"
    write_trace(small_trace(samples=512), path)
    return str(path)


@pytest.mark.parametrize("bare_places", [False, True])
@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("x", {}),
        ("x=10%", {"capacity": "10%"}),
        ("x=.5 GB", {"capacity": ".5 GB"}),
        ("x=2B", {"capacity": "2B"}),
        (" x = 10%, emulated", {"capacity": "10%", "emulated": True}),
        ("x=node:0", {"node": 0}),
        ("x=64GiB,node:2,3", {"capacity": "64GiB", "node": (2, 3)}),
        ("x=device:/dev/dax0.0", {"device": "/dev/dax0.0"}),
        ("x=30%,emulated", {"capacity": "30%", "emulated": True}),
        ("x=mapped", {"in_place": True, "direct": False}),
        ("x=direct", {"in_place": True, "direct": True}),
        ("x=1TB,path:/mnt/a,b=c:d", {"capacity": "1TB", "path": "/mnt/a,b=c:d"}),
    ],
)
def test_a_tier_is_a_capacity_a_place_or_both(text, arguments, bare_places):
    assert parse_tiers([text], bare_places=bare_places) == [ts.Tier("x", **arguments)]


def test_calibrate_also_takes_places_with_no_prefix(tmp_path):
    texts = ["a=0", "b=2, 3", "c=/dev/dax0.0", f"d={tmp_path}"]
    assert parse_tiers(texts, bare_places=True) == [
        ts.Tier("a", node=0),
        ts.Tier("b", node=[2, 3]),
        ts.Tier("c", device="/dev/dax0.0"),
        ts.Tier("d", path=tmp_path),
    ]


def test_elsewhere_a_bare_number_is_bytes():
    assert parse_tiers(["a=0", "b=4096"]) == [ts.Tier("a", "0"), ts.Tier("b", "4096")]


@pytest.mark.parametrize("command", ["replay", "plan", "share --name unused"])
@pytest.mark.parametrize("nodes", ["2", "2,3"])
def test_a_size_of_a_few_bytes_is_refused_with_both_cures(capsys, trace, command, nodes):
    assert run([*command.split(), trace, "--tier", f"cxl={nodes}"]) == 2
    error = capsys.readouterr().err
    assert f"cxl=node:{nodes} " in error and "cxl=2GiB" in error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spelt_for_share", "as_sizes"),
    [
        ("--tier dram=10% --tier cxl=node:2", "--dram 10%"),
        ("--dram 10% --tier dram=node:0 --tier cxl=95%,emulated", "--dram 10% --tier cxl=95%"),
        ("--tier dram=2% --tier flash=direct", "--dram 2% --tier flash=100%"),
        ("--tier disk=path:/mnt/absent", "--tier flash=100%"),
        ("--tier cxl=mapped", "--tier flash=100%"),
    ],
)
def test_a_replay_takes_the_tiers_of_share(capsys, trace, spelt_for_share, as_sizes):
    def figures(flags):
        assert run(["replay", trace, "--dry", "--json", "--batch", "128", *flags.split()]) == 0
        printed = json.loads(capsys.readouterr().out)
        speeds = [result["modelled"]["lookups_per_second"] for result in printed["results"]]
        return [tier["capacity_bytes"] for tier in printed["tiers"]], speeds

    assert figures(spelt_for_share) == figures(as_sizes)
