"""What is known, or assumed, about a memory that computes."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from tierstore._base.checks import check_float, check_int
from tierstore._base.errors import FileFormatError, TierStoreError
from tierstore._base.sizes import MIB, parse_size
from tierstore._base.text import read_toml

MAX_BANKS = 1 << 14
BANKS_IN_A_MODULE = 128
READ_UNIT_BYTES = 8
MAX_READ_BYTES = 2048

_VERSION = 1


@dataclass(frozen=True)
class PimProfile:
    """The defaults are shaped after UPMEM's modules. Only the bank's size and rate are theirs."""

    banks: int | None = None
    """None: two modules, or as many as the tables need."""
    bank_bytes: int = 64 * MIB
    bank_gb_per_second: float = 1.0
    read_ns: float = 200.0
    """The fixed cost of each read from a bank."""
    add_ns: float = 200.0
    """Adding one value. Floats are emulated, in dozens of instructions."""
    link_gb_per_second: float = 10.0
    """Between the host and all banks together, in either direction."""
    transfer_ns: float = 20_000.0
    """The fixed cost of sending a batch's ids, and again of fetching its sums."""

    def __post_init__(self) -> None:
        if self.banks is not None:
            check_int("banks", self.banks, 1, MAX_BANKS)
        check_int("bank_bytes", self.bank_bytes, READ_UNIT_BYTES, 1 << 40)
        for name in ("bank_gb_per_second", "link_gb_per_second"):
            check_float(name, getattr(self, name), 0.001, 1e9)
        for name in ("read_ns", "add_ns", "transfer_ns"):
            check_float(name, getattr(self, name), 0, 1e12)


ASSUMED = ("read_ns", "add_ns", "link_gb_per_second", "transfer_ns")
"""The fields whose defaults come from no measurement."""


def read_profile(path: Path) -> dict[str, float]:
    """Return the checked fields of `PimProfile` that a TOML file sets."""
    fields = read_toml(path)
    if (version := fields.pop("version", _VERSION)) != _VERSION:
        raise FileFormatError(
            f"{path} has version {version!r}; this tierstore reads the number {_VERSION}"
        )
    known = [field.name for field in dataclasses.fields(PimProfile)]
    if unknown := [name for name in fields if name not in known]:
        raise FileFormatError(f"{path} sets {unknown[0]!r}, which is none of {', '.join(known)}")
    try:
        if "bank_bytes" in fields:
            fields["bank_bytes"] = parse_size("bank_bytes", fields["bank_bytes"])
        PimProfile(**fields)
    except TierStoreError as error:
        raise FileFormatError(f"in {path}, {error}") from error
    return fields
