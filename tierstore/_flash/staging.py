"""Brings the rows that a lookup needs from a file into memory of its own, all together.

A kernel locates a row of the tier at a negative address, and hands an array of such *slots* to
`stage`. That finds the distinct pieces, takes those that were read lately from `recent`, reads the
rest, and points each slot at its row. All of it runs inside the kernel's announced read.
"""

import functools
from typing import Any, NamedTuple

from tierstore._base.jit import c_function, inline
from tierstore._base.raw import (
    acquire_i64,
    allocate_bytes,
    atomic_add,
    caller,
    copy_bytes,
    fence,
    free_bytes,
    int_record,
    load_i64,
    record_reader,
    sleep_us,
    store_i32,
    store_i64,
    store_word,
)
from tierstore._base.sizes import CACHE_LINE_BYTES, MIB
from tierstore._flash import records
from tierstore._flash.calls import load_word, now_ns
from tierstore._flash.recent import (
    ABSENT,
    COMING,
    FOUND,
    announce_all,
    expect,
    expect_record,
    find,
    forget,
    keep,
    recent_at,
    words_of,
)
from tierstore._flash.records import (
    NO_MEMORY,
    OFFSET_MASK,
    ON_FLASH,
    READ,
    WANT_BYTES,
    failure,
    reader_at,
    span_of,
    want_at,
)
from tierstore._flash.sorting import PAIR_BYTES, sort_pairs
from tierstore._flash.stamps import INTACT, state_of_wants

STAGED_BYTES = 4 * MIB
"""The most that one thread stages at a time."""
# Others who wait for these pieces get them in steps of this many. Each step drains the queue.
_READS_A_STEP = 4096
# A piece that another is reading is awaited for this many times what reading it would take.
_PATIENCE, _POLL_US = 4, 50
_ENTRIES_AHEAD, _RECORDS_AHEAD = 16, 6
KEEP_NOTHING = -1

STAGER = int_record(
    "reader recent "
    "patch_count patch_places patch_rows overtaken "  # addresses; see `Homes.write_rows`
    "misses miss_count miss_mask "  # a ring of the pages that were missed, or 0 to note none
    "obtain"  # the address of that function
)
stager_at = record_reader(STAGER)
_call = caller(4)


class Staging(NamedTuple):
    """The functions below, compiled."""

    stage: Any
    obtain: Any
    forget: Any
    publish: Any


@functools.cache
def compiled_staging() -> Staging:
    """Return them, from the disk cache if they are there."""
    return Staging(
        c_function(stage), c_function(obtain), c_function(forget_pieces), c_function(publish)
    )


@inline
def _read_and_keep(stager: Any, wants: int, count: int, positions: int, salt: int) -> int:
    keeps = salt != KEEP_NOTHING
    reader, recent = reader_at(stager.reader, 0), recent_at(stager.recent, 0)
    announce_all(recent, wants, count if keeps else 0, positions)
    status = 0
    for first in range(0, count, _READS_A_STEP):
        step = min(_READS_A_STEP, count - first)
        status = status or _call(
            reader.fetch, stager.reader, wants + first * WANT_BYTES, step, READ
        )
        for index in range(first, first + step if keeps else first):
            if status:
                forget(recent, want_at(wants, index).place)
            else:
                keep(recent, want_at(wants, index), load_word(positions + 8 * index), salt)
    return status


def obtain(address: int, wants: int, count: int, salt: int) -> int:
    """Carry out wants of one piece each, reading only those that nobody has read lately.

    What is read is kept for others under `salt`, unless that is `KEEP_NOTHING`.
    Returns 0 or a ``failure``.
    """
    stager = stager_at(address, 0)
    reader, recent = reader_at(stager.reader, 0), recent_at(stager.recent, 0)
    if state_of_wants(reader, wants, count) != INTACT:
        return _call(reader.fetch, stager.reader, wants, count, records.VERIFY)
    absent = allocate_bytes(count * (2 * WANT_BYTES + 8))
    if not absent:
        return failure(NO_MEMORY, want_at(wants, 0).place, 0)
    coming, positions = absent + count * WANT_BYTES, absent + 2 * count * WANT_BYTES
    present_salt, status, deadline, reused = acquire_i64(stager.overtaken), 0, 0, 0
    # The first round sets aside the pieces that others are reading, and the second waits for them.
    while count and not status:
        absent_count = coming_count = 0
        for index in range(count):
            expect(recent, want_at(wants, min(index + _ENTRIES_AHEAD, count - 1)).place)
            expect_record(recent, want_at(wants, min(index + _RECORDS_AHEAD, count - 1)))
            state = find(recent, want_at(wants, index), present_salt)
            while state == COMING and now_ns() < deadline:
                sleep_us(_POLL_US)
                state = find(recent, want_at(wants, index), present_salt)
            if state == FOUND:
                reused += 1
            elif state == ABSENT or deadline:
                copy_bytes(
                    absent + absent_count * WANT_BYTES, wants + index * WANT_BYTES, WANT_BYTES
                )
                absent_count += 1
            else:
                copy_bytes(
                    coming + coming_count * WANT_BYTES, wants + index * WANT_BYTES, WANT_BYTES
                )
                coming_count += 1
        status = _read_and_keep(stager, absent, absent_count, positions, salt)
        wants, count = coming, coming_count
        reads = load_i64(reader.counters + records.READS)
        read_ns = load_i64(reader.counters + records.WAIT_NS) // reads if reads else 1000 * _POLL_US
        deadline = now_ns() + _PATIENCE * count * read_ns
    free_bytes(absent)
    atomic_add(reader.counters + records.REUSED, reused)
    return status


def forget_pieces(address: int, places: int, count: int) -> int:
    """Drop pieces from `recent`. Nobody may be keeping any meanwhile."""
    for index in range(count):
        forget(recent_at(stager_at(address, 0).recent, 0), load_word(places + 8 * index))
    return 0


def publish(address: int, value: int) -> int:
    """Store a word after all that came before it, and before all that follows."""
    fence()
    store_i64(address, value)
    fence()
    return 0


@inline
def _apply_patches(stager: Any, patch_count: int, pairs: int, count: int) -> None:
    """Copy the new rows that are being written over the staged ones. Both lists ascend."""
    patch = 0
    for pair in range(pairs, pairs + count * PAIR_BYTES, PAIR_BYTES):
        place = load_word(pair)
        while patch < patch_count - 1 and load_i64(stager.patch_places + 8 * patch) < place:
            patch += 1
        if load_i64(stager.patch_places + 8 * patch) == place:
            size = span_of(reader_at(stager.reader, 0), place).row_bytes
            copy_bytes(load_word(load_word(pair + 8)), stager.patch_rows + patch * size, size)


@inline
def _note_misses(stager: Any, pairs: int, count: int) -> None:
    first = atomic_add(stager.miss_count, count)
    for index in range(count):
        place = load_word(pairs + index * PAIR_BYTES)
        span = span_of(reader_at(stager.reader, 0), place)
        page = span.first_page + (place & OFFSET_MASK) // span.page_bytes
        store_i32(stager.misses + 4 * (first + index & stager.miss_mask), page)


@inline
def _list_pieces(reader: Any, pairs: int, count: int, wants: int, staged: int) -> int:
    """Turn sorted pairs of a place and a slot into wants, point the slots there, and count them."""
    pieces = start = stop = address = 0
    for pair in range(pairs, pairs + count * PAIR_BYTES, PAIR_BYTES):
        place = load_word(pair)
        if place >= stop:
            span, offset = span_of(reader, place), place & OFFSET_MASK
            inside = offset % span.piece_bytes
            want, start, address = want_at(wants, pieces), place - inside, staged
            want.place, want.address = start, address
            want.size = min(span.piece_bytes, span.size - offset + inside)
            stop, staged, pieces = start + want.size, staged + 8 * words_of(want.size), pieces + 1
        store_word(load_word(pair + 8), address + place - start)
    return pieces


def stage(address: int, held: int, slots: int, count: int) -> int:
    """Point the negative ones among the first slots at copies of their rows.

    Returns how many slots that covers, or a ``failure``. `held` is the address of a word, at first
    0, which owns the copies until the next call. A `count` of 0 only frees them.
    """
    free_bytes(load_word(held))
    store_word(held, 0)
    stager = stager_at(address, 0)
    reader = reader_at(stager.reader, 0)
    covered = misses = staged_bytes = last = 0
    while covered < count:
        slot = load_word(slots + 8 * covered)
        if slot < 0:
            last = slot - ON_FLASH
            size = 8 * words_of(span_of(reader, last).piece_bytes)
            if misses and staged_bytes + size > STAGED_BYTES:
                break
            misses, staged_bytes = misses + 1, staged_bytes + size
        covered += 1
    if not misses:
        return covered
    pairs = allocate_bytes(misses * (2 * PAIR_BYTES + WANT_BYTES) + staged_bytes + CACHE_LINE_BYTES)
    if not pairs:
        return failure(NO_MEMORY, last, 0)
    store_word(held, pairs)
    spare, wants = pairs + misses * PAIR_BYTES, pairs + 2 * misses * PAIR_BYTES
    staged = wants + misses * WANT_BYTES + CACHE_LINE_BYTES - 1 & -CACHE_LINE_BYTES
    pair = pairs
    for cell in range(slots, slots + 8 * covered, 8):
        if load_word(cell) < 0:
            store_word(pair, load_word(cell) - ON_FLASH)
            store_word(pair + 8, cell)
            pair += PAIR_BYTES
    pairs = sort_pairs(pairs, spare, misses)
    pieces = _list_pieces(reader, pairs, misses, wants, staged)
    while True:
        overtaken, patch_count = acquire_i64(stager.overtaken), acquire_i64(stager.patch_count)
        salt = KEEP_NOTHING if patch_count else overtaken
        status = _call(stager.obtain, address, wants, pieces, salt)
        if patch_count:
            _apply_patches(stager, patch_count, pairs, misses)
        fence()
        if load_i64(stager.overtaken) == overtaken:
            break
    if stager.misses and not status:
        _note_misses(stager, pairs, misses)
    return status or covered
