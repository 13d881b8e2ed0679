"""Obtains pieces: from an update in progress, from those read lately, or else from their files.

Neither a read nor an update waits for the other. An update first publishes its new pieces as
*patches*, by making a serial number odd. It then writes the file, drops the pieces from `recent`,
and makes the number even. So a read finds a piece half written only if it began before the patch
was published. The piece then fails its checksum, and the read starts again.
"""

from typing import Any

from tierstore._base.jit import inline
from tierstore._base.raw import (
    acquire_i64,
    allocate_bytes,
    atomic_add,
    copy_bytes,
    fence,
    free_bytes,
    load_i64,
    now_ns,
    sleep_us,
    stack_words,
    store_word,
)
from tierstore._base.sizes import MIB
from tierstore._flash import recent, records
from tierstore._flash.recent import ABSENT, COMING, FOUND
from tierstore._flash.records import (
    BULK,
    CHANGED,
    COPY_BYTES,
    DAMAGED,
    FORKED,
    LOOKUP,
    NO_MEMORY,
    OFFSET_MASK,
    SIDE,
    call_step,
    copy_at,
    failure,
    find_extent,
    find_place,
    load_word,
    table_of,
    tier_at,
)

PATCH_BYTES, MOST_PATCHES = MIB, 1 << 13
SCRATCH_BYTES = 2 * COPY_BYTES + 8
"""What `obtain` allocates for each piece."""
# Others who wait for these pieces get them in steps of this many. Each step drains the queue.
_READS_A_STEP = 4096
# A piece that another is reading is awaited for this many times what reading it would take.
_PATIENCE, _POLL_US = 4, 50
_ENTRIES_AHEAD, _RECORDS_AHEAD = 16, 6
# A piece that fails its checksum so many times is damaged, though updates never pause.
_MOST_TRIES = 100
_SCALE_BYTES, _new_scale = 4, stack_words(1)


def obtain(address: int, pieces: int, count: int, mode: int) -> int:
    """Carry out ascending copies, each of one piece or of side data. Returns 0 or a ``failure``."""
    tier, scratch, status = tier_at(address, 0), allocate_bytes(count * SCRATCH_BYTES), -NO_MEMORY
    for _ in range(_MOST_TRIES if scratch else 0):
        serial = acquire_i64(tier.patch_serial)
        status = _obtain_once(tier, pieces, count, mode, scratch)
        if -status & 7 != DAMAGED or acquire_i64(tier.patch_serial) == serial:
            break
    free_bytes(scratch)
    if status:
        atomic_add(tier.counters + records.ERRORS, 1)
    return status


def turn_patches(address: int) -> int:
    """Publish the patches, or withdraw them once the file has been written."""
    tier = tier_at(address, 0)
    fence()
    for index in range(load_i64(tier.patch_count) * (load_i64(tier.patch_serial) & 1)):
        recent.forget(tier, load_i64(tier.patch_places + 8 * index))
    return atomic_add(tier.patch_serial, 1)


def check_versions(address: int, copies: int, count: int, _: int) -> int:
    """Return a ``failure`` if rows of the tier's own file may not be those of memory, or 0."""
    tier = tier_at(address, 0)
    for index in range(count):
        place = copy_at(copies, index).place
        table = table_of(tier, place)
        version = acquire_i64(table.version)
        if not place & SIDE and (version < 0 or 0 <= table.forked_version != version):
            return failure(CHANGED if version < 0 else FORKED, find_extent(tier, place), 0, 0)
    return 0


@inline
def _obtain_once(tier: Any, pieces: int, count: int, mode: int, scratch: int) -> int:
    absent, coming = scratch, scratch + count * COPY_BYTES
    positions, status, deadline, reused = coming + count * COPY_BYTES, 0, 0, 0
    # The first round sets aside the pieces that others are reading, and the second waits for them.
    while count and not status:
        absent_count = coming_count = 0
        for index in range(count):
            piece, state = copy_at(pieces, index), ABSENT
            if _take_patch(tier, piece):
                continue
            if mode < BULK:
                recent.expect(tier, copy_at(pieces, min(index + _ENTRIES_AHEAD, count - 1)).place)
                recent.expect_record(tier, copy_at(pieces, min(index + _RECORDS_AHEAD, count - 1)))
                state = recent.find(tier, piece)
                while state == COMING and now_ns() < deadline:
                    sleep_us(_POLL_US)
                    state = recent.find(tier, piece)
            if state == FOUND:
                reused += 1
                continue
            given = pieces + index * COPY_BYTES
            if state == ABSENT or deadline:
                copy_bytes(absent + absent_count * COPY_BYTES, given, COPY_BYTES)
                absent_count += 1
            else:
                copy_bytes(coming + coming_count * COPY_BYTES, given, COPY_BYTES)
                coming_count += 1
        status = _read_and_keep(tier, absent, absent_count, mode, positions)
        pieces, count = coming, coming_count
        reads = load_i64(tier.counters + records.READS)
        read_ns = load_i64(tier.counters + records.WAIT_NS) // reads if reads else 1000 * _POLL_US
        deadline = now_ns() + _PATIENCE * count * read_ns
    atomic_add(tier.counters + records.REUSED, reused)
    return status


@inline
def _take_patch(tier: Any, piece: Any) -> bool:
    """Copy a piece from the patches, if it is one. They may be replaced meanwhile."""
    serial = acquire_i64(tier.patch_serial)
    if not serial & 1:
        return False
    number = find_place(tier.patch_places, 8, load_i64(tier.patch_count), piece.place)
    start = number * table_of(tier, piece.place).piece_bytes
    if load_i64(tier.patch_places + 8 * number) != piece.place or start + piece.size > PATCH_BYTES:
        return False
    copy_bytes(piece.address, tier.patches + start, piece.size)
    fence()
    return load_i64(tier.patch_serial) == serial


@inline
def _read_and_keep(tier: Any, pieces: int, count: int, mode: int, positions: int) -> int:
    keeps, status = mode == LOOKUP and count > 0, 0
    if keeps:
        recent.announce_all(tier, pieces, count, positions)
    most = _READS_A_STEP if keeps else max(count, 1)
    for first in range(0, count, most):
        copies, step = pieces + first * COPY_BYTES, min(most, count - first)
        status = status or call_step(tier.fetch_rows, tier.address, copies, step, mode)
        for index in range(first, first + step if keeps else first):
            if status:
                recent.forget(tier, copy_at(pieces, index).place)
            else:
                recent.keep(tier, copy_at(pieces, index), load_word(positions + 8 * index))
    return status


def fetch_scaled(address: int, pieces: int, count: int, mode: int) -> int:
    """As ``fetch``. FP8 rows whose scales lie apart are read into a buffer, and joined to them."""
    tier, size = tier_at(address, 0), 2 * count * COPY_BYTES
    for index in range(count):
        size += copy_at(pieces, index).size
    copies = allocate_bytes(size)
    if not copies:
        return -NO_MEMORY
    copy_count = _split_scales(tier, pieces, count, copies)
    status = call_step(tier.fetch, address, copies, copy_count, mode)
    _join_scales(tier, pieces, count, copies)
    free_bytes(copies)
    return status


@inline
def _split_scales(tier: Any, pieces: int, count: int, copies: int) -> int:
    """List a copy for each piece's values, then those for scales, and return how many there are."""
    copy_bytes(copies, pieces, count * COPY_BYTES)
    total, address = count, copies + 2 * count * COPY_BYTES
    for index in range(count):
        values = copy_at(copies, index)
        table, start = table_of(tier, values.place), values.place & ~OFFSET_MASK
        if table.lacks_scales:
            row, rows = (values.place - start) // table.row_bytes, values.size // table.row_bytes
            dim = table.row_bytes - _SCALE_BYTES
            values.place, values.size, values.address = start + row * dim, rows * dim, address
            if table.scale_bytes:
                scales, total = copy_at(copies, total), total + 1
                scales.place = SIDE + start + row * table.scale_bytes
                scales.size, scales.address = rows * table.scale_bytes, address + rows * dim
            address += rows * table.row_bytes
    return total


@inline
def _join_scales(tier: Any, pieces: int, count: int, copies: int) -> None:
    scale = _new_scale()
    for index in range(count):
        piece, values = copy_at(pieces, index), copy_at(copies, index)
        table = table_of(tier, piece.place)
        dim, size = table.row_bytes - _SCALE_BYTES, table.scale_bytes
        store_word(scale, table.scale)
        for row in range(piece.size // table.row_bytes * table.lacks_scales):
            # A bfloat16 is the upper half of a float32.
            copy_bytes(scale + _SCALE_BYTES - size, values.address + values.size + row * size, size)
            copy_bytes(piece.address + row * table.row_bytes, values.address + row * dim, dim)
            copy_bytes(piece.address + row * table.row_bytes + dim, scale, _SCALE_BYTES)
