"""What a segment holds. From it, every process works out the same regions."""

import json
import os
import struct
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO, Self

from tierstore._base.errors import UnsupportedError
from tierstore._flash.layout import FileLayout
from tierstore._store.requests import TableInfo
from tierstore._store.tier import Tier

MAGIC = b"TIERSHM\0"
LAYOUT_VERSION = 4
"""Raise it with any change to the manifest, the regions, or a record that lies in them."""
_PREAMBLE = struct.Struct("<8sII7x?")  # magic, layout version, size of the JSON, unsaved changes


@dataclass(frozen=True)
class Manifest:
    """One generation of a store: a set of tables, and where their pages may lie."""

    generation: int
    owner_pid: int
    is_shared: bool
    discards_changes: bool
    """Whether processes may leave an earlier owner's unsaved updates for this."""
    version: str | None
    """That of a whole model, whose other state takes `state_bytes`."""
    state_bytes: int
    tables: dict[str, TableInfo]
    tiers: tuple[Tier, ...]
    arena_offsets: tuple[int, ...]
    """Where each arena starts among the rows' addresses, then where the last ends."""
    arena_bytes: tuple[int, ...]
    backing_offsets: tuple[int, ...]
    """For each arena, its `Backing.offset`."""
    sample_rate: float | None
    seed: int
    buffer_count: int
    """Sample buffers in each slot."""
    file_layout: FileLayout | None = None
    """Where the rows lie, if the last tier is in place or has a path."""
    index_sets: int = 0
    """Over a file, the most sets that the index of pages in memory can come to have."""

    @property
    def emulated(self) -> list[bool]:
        """For each tier, whether ordinary memory stands in for it."""
        is_copied = self.file_layout is not None and self.file_layout.is_emulated
        return [tier.emulated or (tier.in_place and is_copied) for tier in self.tiers]

    @property
    def arena_spans(self) -> list[range]:
        """Each arena's bytes among the rows' addresses."""
        return [range(o, o + n) for o, n in zip(self.arena_offsets, self.arena_bytes, strict=False)]

    def encode(self) -> bytes:
        """Return the start of a shared segment's file."""
        text = json.dumps(asdict(self)).encode()
        return _PREAMBLE.pack(MAGIC, LAYOUT_VERSION, len(text), False) + text

    @classmethod
    def read(cls, file: BinaryIO, name: str) -> tuple[Self, int]:
        """Return the manifest of a shared segment, and the bytes that it takes."""
        magic, version, size_bytes, _ = _read_preamble(file)
        if (magic, version) != (MAGIC, LAYOUT_VERSION):
            found = f"layout version {version}" if magic == MAGIC else "an unknown layout"
            raise UnsupportedError(
                f"the shared store {name!r} has {found}, and this tierstore reads layout version "
                f"{LAYOUT_VERSION}: run the same release in the owner and in its readers"
            )
        fields = json.loads(os.pread(file.fileno(), size_bytes, _PREAMBLE.size))
        fields |= {
            "tables": {key: TableInfo(**table) for key, table in fields["tables"].items()},
            "tiers": tuple(Tier(**tier) for tier in fields["tiers"]),
            "file_layout": fields["file_layout"] and FileLayout.from_fields(fields["file_layout"]),
        }
        return cls(**fields), _PREAMBLE.size + size_bytes


def has_unsaved_changes(file: BinaryIO) -> bool:
    """Return whether a shared segment has had an update since it was loaded or saved."""
    magic, version, _, is_unsaved = _read_preamble(file)
    return (magic, version) == (MAGIC, LAYOUT_VERSION) and is_unsaved


def note_unsaved_changes(file: BinaryIO | None, is_unsaved: bool) -> None:
    """Record what `has_unsaved_changes` says. A private segment has no file, and no record."""
    if file is not None:
        os.pwrite(file.fileno(), bytes([is_unsaved]), _PREAMBLE.size - 1)


def _read_preamble(file: BinaryIO) -> tuple[Any, ...]:
    return _PREAMBLE.unpack(os.pread(file.fileno(), _PREAMBLE.size, 0).ljust(_PREAMBLE.size))
