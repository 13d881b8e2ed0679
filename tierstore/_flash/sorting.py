"""Sorts pairs of words in raw memory. NumPy's sorts allocate, and so may raise inside a read."""

from tierstore._base.jit import inline
from tierstore._base.raw import stack_words, store_word
from tierstore._flash.calls import load_word

PAIR_BYTES = 16
_DIGIT_BITS, _DIGITS = 8, 256
_new_counts = stack_words(_DIGITS)


@inline
def sort_pairs(pairs: int, spare: int, count: int) -> int:
    """Sort by the first word, which is not negative. Returns which of the two arrays has them."""
    counts, first, differing = _new_counts(), load_word(pairs), 0
    for index in range(count):
        differing |= load_word(pairs + index * PAIR_BYTES) ^ first
    shift = 0
    while differing >> shift:
        if not differing >> shift & 1:
            shift += 1
            continue
        for digit in range(_DIGITS):
            store_word(counts + 8 * digit, 0)
        for index in range(count):
            cell = counts + 8 * (load_word(pairs + index * PAIR_BYTES) >> shift & _DIGITS - 1)
            store_word(cell, load_word(cell) + PAIR_BYTES)
        target = spare
        for digit in range(_DIGITS):
            size = load_word(counts + 8 * digit)
            store_word(counts + 8 * digit, target)
            target += size
        for pair in range(pairs, pairs + count * PAIR_BYTES, PAIR_BYTES):
            cell = counts + 8 * (load_word(pair) >> shift & _DIGITS - 1)
            target = load_word(cell)
            store_word(target, load_word(pair))
            store_word(target + 8, load_word(pair + 8))
            store_word(cell, target + PAIR_BYTES)
        pairs, spare, shift = spare, pairs, min(shift + _DIGIT_BITS, 63)
    return pairs
