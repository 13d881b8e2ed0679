"""Plain views of a trace, to compare with what a test wrote."""

import itertools

import pytest

from tierstore._base.errors import TierStoreError
from tierstore.traces import open_trace


def samples_of(trace, batch_samples=1000):
    """Return the trace as nested lists: sample, feature, row numbers."""
    samples = []
    for batch in trace.batches(batch_samples):
        ids = batch.indices.tolist()
        bags = [ids[a:b] for a, b in itertools.pairwise(batch.offsets.tolist())]
        samples += [bags[sample :: batch.samples] for sample in range(batch.samples)]
    return samples


def pattern(samples):
    """Number each feature's ids as first seen: what stays the same however ids get their rows."""
    seen = {}
    return [
        [
            [seen.setdefault((feature, id_), len(seen)) for id_ in bag]
            for feature, bag in enumerate(sample)
        ]
        for sample in samples
    ]


def totals(trace):
    return len(trace.tables), trace.samples, trace.lookups, trace.distinct_rows


def sized(*names, rows=1_000_000):
    """Declare tables, so that their ids come back as they were written."""
    return {name: {"rows": rows} for name in names}


def refusal(paths, **options):
    """Return the message with which a trace is refused."""
    with pytest.raises(TierStoreError) as caught:
        open_trace(paths, **options)
    return str(caught.value)
