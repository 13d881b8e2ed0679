"""Awkward keys, the ways to write them, and pooling from a dictionary."""

import numpy as np

from tests.reference import pool

# Unsigned here. Some share their low half, and some their high half.
KEYS = [
    *(0, 1, 2, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1),
    *(high << 32 for high in range(1, 6)),
    *(high << 58 | 7 for high in range(50, 58)),
]


def spelling(rng, keys):
    """Return the same keys unsigned, signed, or as a list that mixes the two."""
    unsigned = np.array(keys, np.uint64)
    signed = unsigned.view(np.int64)
    mixed = [int(pair[rng.integers(2)]) for pair in zip(unsigned, signed, strict=True)]
    return (unsigned, signed, mixed)[rng.integers(3)]


def pool_known(rows_by_key, dim, keys, starts, **options):
    """Pool as the reference does, leaving out the keys that the dictionary lacks."""
    numbers = {key: number for number, key in enumerate(rows_by_key)}
    rows = np.reshape(list(rows_by_key.values()), (-1, dim))
    return pool(rows, [numbers.get(key, -1) for key in keys], starts, skip=True, **options)
