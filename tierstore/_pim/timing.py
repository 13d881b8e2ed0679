"""The figures of a memory that computes, and the time of a batch: ids in, banks, sums out."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tierstore._base.checks import check_float, check_int
from tierstore._base.errors import FileFormatError, TierStoreError
from tierstore._base.sizes import MIB, parse_size
from tierstore._base.text import read_toml
from tierstore._partitions.splitting import SplitBatch
from tierstore._pim.banks import READ_UNIT_BYTES, VALUE_BYTES, Columns

MAX_BANKS = 1 << 14
BANKS_IN_A_MODULE = 128
MAX_READ_BYTES = 2048

_VERSION = 1

ASSUMED = ("read_ns", "add_ns", "link_gb_per_second", "transfer_ns")
"""The fields whose defaults come from no measurement."""

_ID_BYTES = 4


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


@dataclass
class Cost:
    """Counts, which are exact, and times, which are modelled, of the batches added so far."""

    profile: PimProfile
    columns: Columns
    batches: int = 0
    row_reads: int = 0
    bank_reads: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    slowest_bank_ns: float = 0.0
    mean_bank_ns: float = 0.0

    def add(self, split: SplitBatch) -> None:
        """Count one batch."""
        reads = np.zeros((len(split.loads), len(self.columns.dims)), np.int64)
        bags, weighted = np.zeros_like(reads), np.zeros(len(reads), np.int64)
        for part, request in split.requests.items():
            tables, _, counts = request.features.T
            ends = request.offsets[np.cumsum(counts)]
            np.add.at(reads[part], tables, np.diff(ends, prepend=0))
            np.add.at(bags[part], tables, counts)
            weighted[part] = request.weights is not None

        profile, widths, used = self.profile, self.columns.widths, self.columns.used_slices
        slice_bytes = widths * VALUE_BYTES
        pieces = -(-slice_bytes // MAX_READ_BYTES)
        # The first bank of a part holds a slice of every table, so it is the part's slowest.
        # Its threads read while others add: the longer of the two decides.
        bank_ns = np.maximum(
            reads @ (pieces * profile.read_ns + slice_bytes / profile.bank_gb_per_second),
            reads @ (widths * profile.add_ns),
        )
        entry_bytes = _ID_BYTES + VALUE_BYTES * weighted
        self.batches += 1
        self.row_reads += int(reads.sum())
        self.bank_reads += int(reads.sum(axis=0) @ (used * pieces))
        self.bytes_in += int((entry_bytes @ reads + _ID_BYTES * bags.sum(axis=0)) @ used)
        self.bytes_out += int(bags.sum(axis=0) @ (used * slice_bytes))
        self.slowest_bank_ns += float(bank_ns.max())
        self.mean_bank_ns += float(bank_ns.mean())

    @property
    def ids_in_ns(self) -> float:
        """The first stage."""
        return self._transfer_ns(self.bytes_in)

    @property
    def sums_out_ns(self) -> float:
        """The last stage. The host merges sums as they arrive."""
        return self._transfer_ns(self.bytes_out)

    @property
    def total_ns(self) -> float:
        """The three stages, one after the other."""
        return self.ids_in_ns + self.slowest_bank_ns + self.sums_out_ns

    def break_even_link(self, rival_ns: float) -> float | None:
        """Return the GB/s of the link that ties with `rival_ns`, or None if no link would."""
        left_ns = rival_ns - self.slowest_bank_ns - 2 * self._transfer_ns(0)
        return (self.bytes_in + self.bytes_out) / left_ns if left_ns > 0 else None

    def _transfer_ns(self, size_bytes: int) -> float:
        profile = self.profile
        return self.batches * profile.transfer_ns + size_bytes / profile.link_gb_per_second
