import errno
import json

import pytest

import tierstore as ts
from tests.memory.machines import ONE_EXPANDER, forbid_mbind, node, pretend_machine
from tierstore._calibration import diagnosis
from tierstore._cli.app import run
from tierstore._flash import queues
from tierstore._memory import linux, topology

pytestmark = pytest.mark.slow

DEVICE = {
    "bus/dax/devices/dax77.0/size": 1 << 30,
    "bus/dax/devices/dax77.0/dev": "252:0",
    "bus/dax/devices/dax77.0/target_node": 1,
}


def cures():
    return " ".join(found.cure for found in diagnosis.find_problems(diagnosis.read_machine()))


def test_the_printed_tiers_build_a_store(capsys):
    assert run(["doctor", "--json", "--dtype", "int8", "--dim", "64"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["machine"]["cpus"] == linux.allowed_cpus()
    assert report["kernel"]["dtype"] == "int8" and report["kernel"]["instructions"]
    assert report["flash_engine"] == queues.process_queues().engine
    tiers = [tier for tier in eval(report["tiers"], {"ts": ts}) if tier.device is None]
    with ts.Store({"table": ts.Table([[1.0, 2.0]])}, tiers) as store:
        assert store.gather("table", [0]).tolist() == [[1, 2]]


def test_a_container_without_mbind_is_told_the_cure(monkeypatch, tmp_path, capsys):
    pretend_machine(monkeypatch, tmp_path, ONE_EXPANDER, files=DEVICE)
    forbid_mbind(monkeypatch)
    assert run(["doctor"]) == 0
    printed = capsys.readouterr().out
    for part in ("memory only", "mbind fails", "SYS_NICE", "--device /dev/dax77.0", "-bit vectors"):
        assert part in printed
    assert printed.endswith("tiers=[ts.Tier('dram', '10%'), ts.Tier('flash', path='/var/tmp')]\n")


def test_huge_pages_are_measured_and_not_assumed(monkeypatch):
    advise = linux.advise
    monkeypatch.setattr(
        linux,
        "advise",
        lambda at, size, what: advise(at, size, "nohugepage" if what == "hugepage" else what),
    )
    monkeypatch.setattr(topology, "huge_page_mode", lambda: "never")
    report = diagnosis.diagnose("fp32", 128)
    assert report.huge_page_share["dram"] == 0
    assert any("transparent_hugepage/enabled" in found.cure for found in report.problems)


@pytest.mark.parametrize(
    ("nodes", "options", "cure"),
    [
        (ONE_EXPANDER, {"allowed": "0"}, "cpuset.mems"),
        (ONE_EXPANDER, {"files": {"kernel/mm/numa/demotion_enabled": "true"}}, "demotion_enabled"),
        ({0: node("10", "0")}, {"files": {"bus/cxl/devices/mem0/serial": 1}}, "create-region"),
    ],
)
def test_each_obstacle_has_its_cure(monkeypatch, tmp_path, nodes, options, cure):
    pretend_machine(monkeypatch, tmp_path / "healthy", nodes)
    assert not cures()
    pretend_machine(monkeypatch, tmp_path / "ailing", nodes, **options)
    assert cure in cures()


def test_system_ram_that_is_offline_is_found(monkeypatch, tmp_path):
    pretend_machine(monkeypatch, tmp_path, ONE_EXPANDER | {1: node("20 10", gib=0)}, files=DEVICE)
    (tmp_path / "kmem").mkdir()
    (tmp_path / "bus/dax/devices/dax77.0/driver").symlink_to(tmp_path / "kmem")
    assert "daxctl online-memory dax77.0" in cures()


@pytest.mark.parametrize("arguments", [["--dtype", "fp64"], ["--dim", "0"]])
def test_a_kernel_that_cannot_exist_is_a_mistake(capsys, arguments):
    assert run(["doctor", *arguments]) == 2
    assert arguments[1] in capsys.readouterr().err


def test_a_disabled_device_is_not_suggested(monkeypatch, tmp_path):
    pretend_machine(monkeypatch, tmp_path, ONE_EXPANDER, files=DEVICE)
    monkeypatch.setattr("os.access", lambda *_: True)
    assert "dax" not in diagnosis.suggest_tiers((ts.Tier("dram"),))
    assert "daxctl enable-device dax77.0" in cures()
    (tmp_path / "device_dax").mkdir()
    (tmp_path / "bus/dax/devices/dax77.0/driver").symlink_to(tmp_path / "device_dax")
    suggested = diagnosis.suggest_tiers((ts.Tier("dram"),))
    assert eval(suggested, {"ts": ts}) == [
        ts.Tier("dram"),
        ts.Tier("dax77.0", device="/dev/dax77.0"),
    ]


@pytest.mark.parametrize(
    ("number", "cause"),
    [(errno.EPERM, "forbidden"), (errno.ENOSYS, "not implement"), (errno.EINVAL, "EINVAL")],
)
def test_each_failure_of_mbind_has_its_own_cause(monkeypatch, tmp_path, number, cause):
    def refuse(*_):
        raise OSError(number, "refused")

    pretend_machine(monkeypatch, tmp_path, ONE_EXPANDER)
    monkeypatch.setattr(linux, "set_node_policy", refuse)
    (found,) = diagnosis.find_problems(diagnosis.read_machine())
    assert cause in found.problem
    assert ("SYS_NICE" in found.cure) == (number == errno.EPERM)


@pytest.mark.parametrize(
    ("forced", "engine", "problem"), [("pread", "pread", "one block"), ("tape", None, "tape")]
)
def test_a_poor_flash_engine_is_a_problem(monkeypatch, forced, engine, problem):
    monkeypatch.setenv(queues.ENGINE_VARIABLE, forced)
    found, (trouble,) = diagnosis._flash_engine()
    assert found == engine and problem in trouble.problem
