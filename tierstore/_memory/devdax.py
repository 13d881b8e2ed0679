"""Memory on a devdax device, which Linux maps and does not manage."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from tierstore._base.errors import TierUnavailableError
from tierstore._base.sizes import HUGE_PAGE_BYTES
from tierstore._memory import linux, topology
from tierstore._memory.backing import Backing, Problem, exhausted
from tierstore._memory.linux import LockFile
from tierstore._memory.regions import PRIVATE, Supply
from tierstore._memory.topology import read_int, read_text


@dataclass(frozen=True, kw_only=True)
class Device:
    """A dax device. With the ``kmem`` driver its memory is a node, and it cannot be mapped."""

    path: str
    number: str
    """``major:minor``."""
    size_bytes: int
    alignment_bytes: int
    target_node: int | None
    driver: str | None


def read_devices() -> list[Device]:
    """Return the dax devices that have memory. A device's own file says nothing of its size."""
    return [
        Device(
            path=f"/dev/{folder.name}",
            number=read_text(folder / "dev"),
            size_bytes=size_bytes,
            alignment_bytes=read_int(folder / "align") or HUGE_PAGE_BYTES,
            target_node=read_int(folder / "target_node"),
            driver=(folder / "driver").resolve().name if (folder / "driver").exists() else None,
        )
        for folder in sorted((topology.SYSFS / "bus/dax/devices").glob("dax*"))
        if (size_bytes := read_int(folder / "size"))
    ]


class DeviceBacking(Backing):
    """A part of a devdax device, which is locked against other stores. What it held is overwritten.

    Every process that maps a range holds a shared lock on it, and a new backing takes the largest
    range that has none. So a reload, or a new owner, never overwrites rows that are being read.
    A reload's backing shares the claim of the one `beside` it.
    """

    option, is_system_memory, is_reserved = "device", False, True
    caution = "A store overwrites its devices: leave out any that holds data."

    def __init__(self, tier_name: str, place: str, beside: "DeviceBacking | None" = None) -> None:
        super().__init__(tier_name)
        self._path = place
        device, self._ranges = _open_device(tier_name, place)
        self._claim: _Claim | None = beside._claim if beside else None
        try:
            self._claim = self._claim or _Claim(place)
        except OSError as error:
            self._ranges.close()
            raise self._unavailable("is in use by another store or tier") from error
        self._claim.users += 1
        self.alignment_bytes = max(device.alignment_bytes, HUGE_PAGE_BYTES)
        end = device.size_bytes - device.size_bytes % self.alignment_bytes
        free = self._largest_free(range(end))
        self.offset, self._size_bytes = free.start, len(free)
        self._committed_bytes = self._end_address = 0

    @classmethod
    def parse_place(cls, text: str, *, is_bare: bool = False) -> str | None:
        is_device = text.startswith("/dev/") and not os.path.isdir(text)
        return text if is_device or not is_bare else None

    @classmethod
    def suggest_places(cls) -> dict[str, str]:
        return {
            os.path.basename(device.path): device.path
            for device in read_devices()
            if device.driver == "device_dax" and os.access(device.path, os.R_OK | os.W_OK)
        }

    @classmethod
    def find_problems(cls) -> list[Problem]:
        return [problem for device in read_devices() for problem in _problems_of(device)]

    @classmethod
    def map_for_reader(
        cls, tier_name: str, place: str, address: int, offset: int, size_bytes: int
    ) -> LockFile:
        device, ranges = _open_device(tier_name, place)
        size_bytes = min(size_bytes, device.size_bytes - offset)
        _map_range(ranges, place, address, offset, size_bytes, writable=False)
        return ranges

    def available_bytes(self) -> int:
        return self._size_bytes - self._committed_bytes

    def attach(self, address: int, size_bytes: int, supply: Supply = PRIVATE) -> None:
        # A mapping past the device's end would succeed, and raise SIGBUS when touched.
        size_bytes = min(size_bytes, self._size_bytes)
        try:
            _map_range(self._ranges, self._path, address, self.offset, size_bytes, writable=True)
        except OSError as error:
            raise self._unavailable(f"cannot be mapped ({error.strerror})") from error
        self._end_address = address + size_bytes

    def commit(self, address: int, size_bytes: int) -> None:
        if address + size_bytes > self._end_address:
            left_bytes = max(self._end_address - address, 0)
            raise exhausted(self._tier_name, size_bytes, self._path, left_bytes)
        self._committed_bytes += size_bytes

    def release(self, address: int, size_bytes: int) -> None:
        self._committed_bytes -= size_bytes

    def close(self) -> None:
        self._ranges.close()
        if (claim := self._claim) is not None:
            self._claim, claim.users = None, claim.users - 1
            if not claim.users:
                claim.close()

    def _largest_free(self, span: range) -> range:
        if not span or (taken := self._ranges.locked_by_another(span.start, len(span))) is None:
            return span
        sides = range(span.start, taken.start), range(taken.stop, span.stop)
        return max(map(self._largest_free, sides), key=len)

    def _unavailable(self, reason: str) -> TierUnavailableError:
        return TierUnavailableError(f"tier {self._tier_name!r}: {self._path} {reason}")


class _Claim(LockFile):
    """One store's sole right to write to a device."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.users = 0
        try:
            fcntl.flock(self, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.close()
            raise


def _problems_of(device: Device) -> Iterator[Problem]:
    name = os.path.basename(device.path)
    if device.driver == "kmem":
        nodes = topology.read_nodes().values()
        if not any(node.id == device.target_node and node.total_bytes for node in nodes):
            yield Problem(
                f"{name} is system RAM, but none of it is online.",
                f"Run `daxctl online-memory {name}`.",
            )
    elif device.driver is None:
        yield Problem(
            f"{name} is disabled.",
            f"Run `daxctl enable-device {name}`. A container then needs --device {device.path}.",
        )
    elif not os.path.exists(device.path):
        yield Problem(
            f"{device.path} is missing, though the kernel has the device.",
            f"Pass it to the container (docker run --device {device.path}).",
        )
    elif not os.access(device.path, os.R_OK | os.W_OK):
        yield Problem(
            f"This user may not read and write {device.path}.",
            "Change its group and mode, with a udev rule so that it lasts.",
        )


def _open_device(tier_name: str, path: str) -> tuple[Device, LockFile]:
    try:
        return _find_device(path), LockFile(path)
    except OSError as error:
        cure = {
            errno.ENOENT: ": `tierstore doctor` lists the devices",
            errno.EACCES: ": give this user read and write access to it",
            errno.EPERM: ": pass it to the container with --device",
        }.get(error.errno or 0, "")
        raise TierUnavailableError(
            f"tier {tier_name!r}: {path} cannot be used ({error.strerror}){cure}"
        ) from error


def _map_range(
    ranges: LockFile, path: str, address: int, offset: int, size_bytes: int, *, writable: bool
) -> None:
    if size_bytes:
        ranges.try_lock(offset, size_bytes, shared=True)
        with open(path, "r+b", buffering=0) as file:
            linux.map_file(address, size_bytes, file.fileno(), offset, writable=writable)


def _find_device(path: str) -> Device:
    """Identify a device by its number before opening it: nothing else may be overwritten."""
    status = os.stat(path)
    number = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
    for device in read_devices() if stat.S_ISCHR(status.st_mode) else ():
        if device.number == number:
            if device.driver == "kmem":
                raise OSError(errno.EBUSY, f"it is system RAM: use node={device.target_node}")
            return device
    raise OSError(errno.ENODEV, "it is not a devdax device; for a file, use in_place=True")
