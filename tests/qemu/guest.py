"""Boots a Linux guest with a memory-only NUMA node and a devdax device, and runs a command in it.

The guest has no disk and no network. It sees the host's files read-only, so it runs this very
checkout with this very Python. Its CPU is emulated: timings in it mean nothing.
"""

import lzma
import os
import shlex
import shutil
import subprocess
from pathlib import Path

KERNEL = Path(os.environ.get("TIERSTORE_GUEST_KERNEL", "/var/cache/tierstore/guest-kernel"))
# Under /dev, the one place where a mount cannot hide a checkout or a virtual environment.
SCRATCH = "/dev/scratch"

_SEARCH_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_MODULES = "netfs 9pnet 9pnet_virtio 9p device_dax libnvdimm dax_pmem nd_btt nd_pmem nfit"
_HMAT = "-numa hmat-lb,initiator=0,hierarchy=memory"
_MACHINE = f"""
    -accel tcg -cpu max -smp 2 -machine q35,hmat=on,nvdimm=on -m 2560M,slots=2,maxmem=4G
    -nic none -nodefaults -display none -serial stdio -no-reboot
    -object memory-backend-ram,id=m0,size=2G -object memory-backend-ram,id=m1,size=512M
    -numa node,nodeid=0,cpus=0-1,memdev=m0 -numa node,nodeid=1,memdev=m1,initiator=0
    {_HMAT},target=0,data-type=access-latency,latency=100
    {_HMAT},target=0,data-type=access-bandwidth,bandwidth=100G
    {_HMAT},target=1,data-type=access-latency,latency=250
    {_HMAT},target=1,data-type=access-bandwidth,bandwidth=30G
    -object memory-backend-ram,id=nv,size=256M -device nvdimm,memdev=nv,node=1
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap
"""
_INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
for module in {modules}; do [ ! -e /$module.ko ] || insmod /$module.ko; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
mount -t devtmpfs devtmpfs /host/dev
mkdir -p /host{scratch} /host/dev/shm
mount -t tmpfs tmpfs /host/dev/shm
mount -t tmpfs tmpfs /host{scratch}
for try in $(seq 100); do [ -e /host/dev/pmem0 ] || sleep 0.1; done
chroot /host /bin/sh -ec "$(cat /job)"
echo "guest status: $?"
poweroff -f
"""


def missing_parts():
    """Return the names of what .ci/install-qemu has yet to install."""
    absent = [name for name in ("qemu-system-x86_64", "busybox", "ndctl") if not _find(name)]
    return absent + ([] if any(KERNEL.glob("boot/vmlinuz-*")) else [f"a kernel in {KERNEL}"])


def run_in_guest(script, folder, *, timeout_seconds):
    """Run a shell script as the guest's root. Return whether it succeeded, and the console."""
    job = f"""
        export PATH={_SEARCH_PATH} HOME={SCRATCH} TMPDIR={SCRATCH}
        {shlex.quote(_find("ndctl"))} create-namespace -f -e namespace0.0 \\
            --mode=devdax --map=mem --align=2M >/dev/null
        {script}
    """
    image = max(KERNEL.glob("boot/vmlinuz-*"))
    initrd = _build_initrd(folder, job, image.name.removeprefix("vmlinuz-"))
    boot = ["-kernel", image, "-initrd", initrd, "-append", "console=ttyS0 quiet panic=-1"]
    try:
        output = subprocess.run(
            [_find("qemu-system-x86_64"), *_MACHINE.split(), *boot],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout_seconds,
        ).stdout
    except subprocess.TimeoutExpired as error:
        output = (error.stdout or b"") + b"\nthe guest ran out of time"
    console = output.decode(errors="replace").replace("\r", "")
    # QEMU exits with 0 whatever became of the job.
    return "guest status: 0\n" in console, console


def _build_initrd(folder, job, release):
    root = folder / "initrd"
    for name in ("bin", "proc", "host"):
        (root / name).mkdir(parents=True)
    shutil.copy(_find("busybox"), root / "bin/busybox")
    modules = {path.name.split(".")[0]: path for path in KERNEL.glob(f"**/{release}/**/*.ko*")}
    for name in modules.keys() & _MODULES.split():  # the others are built in
        packed = modules[name].read_bytes()
        content = lzma.decompress(packed) if modules[name].suffix == ".xz" else packed
        (root / f"{name}.ko").write_bytes(content)
    (root / "job").write_text(job)
    (root / "init").write_text(_INIT.format(modules=_MODULES, scratch=SCRATCH))
    (root / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    archive = subprocess.run(
        [_find("busybox"), "cpio", "-o", "-H", "newc"],
        input=names.encode(),
        cwd=root,
        capture_output=True,
        check=True,
    )
    (folder / "initrd.cpio").write_bytes(archive.stdout)
    return folder / "initrd.cpio"


def _find(program):
    return shutil.which(program, path=_SEARCH_PATH) or shutil.which(program)
