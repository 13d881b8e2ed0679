"""Banks that each pool their share of the tables, and the time that they take for a batch.

Tables are cut by rows and by columns, so the banks form a grid. A *part* is one line of it: its
banks hold the same rows and get the same ids, and each has another *slice* of the columns.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tierstore._base.checks import check_float, check_int
from tierstore._base.errors import FileFormatError, TierStoreError
from tierstore._base.jit import jit
from tierstore._base.sizes import MIB, parse_size
from tierstore._base.text import read_toml
from tierstore._partitions.partition import Ints, Partition, TablePartition
from tierstore._partitions.splitting import Floats, PartRequest, SplitBatch, merge

VALUE_BYTES = 4
READ_UNIT_BYTES = 8
MAX_BANKS = 1 << 14
BANKS_IN_A_MODULE = 128

ASSUMED = ("read_ns", "add_ns", "link_gb_per_second", "transfer_ns")
"""The fields of `PimProfile` whose defaults come from no measurement."""

_MOST_READ_BYTES, _ID_BYTES = 2048, 4
_PROFILE_VERSION = 1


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
    if (version := fields.pop("version", _PROFILE_VERSION)) != _PROFILE_VERSION:
        raise FileFormatError(
            f"{path} has version {version!r}; this tierstore reads the number {_PROFILE_VERSION}"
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


@dataclass(frozen=True)
class Columns:
    """How the columns of each table are cut."""

    dims: Ints
    slices: int

    @property
    def widths(self) -> Ints:
        """For each table, the values of a row in one bank: a whole number of read units."""
        unit = READ_UNIT_BYTES // VALUE_BYTES
        return -(-self.dims // (self.slices * unit)) * unit

    @property
    def used_slices(self) -> Ints:
        """For each table, the banks of a part that hold any of it."""
        return -(-self.dims // self.widths)


class Banks:
    """Host arrays in place of the banks. Each sums from its own memory and from no other."""

    def __init__(self, tables: Sequence[Floats], partition: Partition, slices: int) -> None:
        columns = Columns(np.array([table.shape[1] for table in tables], np.int64), slices)
        self._dims, self._widths = columns.dims, columns.widths
        sizes = np.array([table.part_rows for table in partition.tables]).T * self._widths
        self._starts = np.ascontiguousarray(np.cumsum(sizes, axis=1) - sizes)
        self.memory = [np.zeros((slices, total), np.float32) for total in sizes.sum(axis=1)]
        """For each part, ``[slices, values]``: one line for each bank."""
        for index, (weights, table) in enumerate(zip(tables, partition.tables, strict=True)):
            assert isinstance(table, TablePartition), "banks hold rows, not keys"
            width = self._widths[index]
            for part in np.flatnonzero(table.part_rows).tolist():
                rows = np.zeros((table.part_rows[part], slices * width), np.float32)
                rows[:, : weights.shape[1]] = weights[table.rows_of(part)]
                cut = rows.reshape(-1, slices, width).swapaxes(0, 1).reshape(slices, -1)
                start = self._starts[part, index]
                self.memory[part][:, start : start + cut.shape[1]] = cut

    def pool(self, split: SplitBatch) -> Floats:
        """Send each part its ids, and merge the partial results."""
        return merge(split, {part: self._ask(part, ask) for part, ask in split.requests.items()})

    def _ask(self, part: int, request: PartRequest) -> Floats:
        tables, _, bags = request.features.T
        answer = np.zeros(self._dims[tables] @ bags, np.float32)
        weights = np.empty(0, np.float32) if request.weights is None else request.weights
        ids = request.features, request.offsets, request.rows, weights
        for place, bank in enumerate(self.memory[part]):
            _pool_bank(bank, place, self._starts[part], self._widths, self._dims, *ids, answer)
        return answer


@jit
def _pool_bank(
    bank: Floats,
    place: int,
    starts: Ints,
    widths: Ints,
    dims: Ints,
    features: Ints,
    offsets: Ints,
    rows: Ints,
    weights: Floats,
    answer: Floats,
) -> None:
    """Add slice `place` of each bag's rows into `answer`."""
    bag = position = 0
    for feature in range(len(features)):
        table, bags = features[feature, 0], features[feature, 2]
        first = min(place * widths[table], dims[table])
        count = min(widths[table], dims[table] - first)
        for _ in range(bags):
            total = answer[position + first : position + first + count]
            for entry in range(offsets[bag], offsets[bag + 1]):
                row = bank[starts[table] + rows[entry] * widths[table] :]
                weight = weights[entry] if len(weights) else np.float32(1)
                for i in range(count):
                    total[i] += weight * row[i]
            bag, position = bag + 1, position + dims[table]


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
        pieces = -(-slice_bytes // _MOST_READ_BYTES)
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
