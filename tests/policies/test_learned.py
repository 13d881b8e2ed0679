import numpy as np
import pytest

from tests.policies.rig import ROW_BYTES, Rig, layout_of, zipf
from tierstore.policies import Layout, Learned
from tierstore.policies._parts import forecast

CXL_NS, FLASH_NS = [100, 250], [100, 80_000]


def served(name, layout, epochs):
    """Return the share of the reads in the second half of `epochs` that DRAM serves."""
    rig, hits = Rig(name, layout), []
    for counts in epochs:
        hits.append(counts[rig.placement == 0].sum() / counts.sum())
        rig.step(counts)
    return np.mean(hits[len(hits) // 2 :])


def test_on_steady_traffic_it_comes_near_the_best_placement_and_moves_little():
    shares = zipf(20_000, 0.9)
    rig = Rig("learned", layout_of(20_000, [1000, 20_000]))
    moved, _ = rig.run(shares, 40)
    assert shares[rig.placement == 0].sum() > np.sort(shares)[-1000:].sum() - 0.005
    assert moved[30:].mean() < 0.1 * 1000


def test_a_thin_sample_moves_far_fewer_pages_and_serves_nearly_as_much():
    shares, rigs = (
        zipf(20_000, 1.0),
        [Rig("learned", layout_of(20_000, [1000, 20_000])) for _ in "ab"],
    )
    whole, thin = (
        rig.run(shares, 30, ids=2000, sample_rate=rate)[0][10:].sum()
        for rig, rate in zip(rigs, (1, 0.02), strict=True)
    )
    assert thin < 0.6 * whole
    assert shares[rigs[1].placement == 0].sum() > shares[rigs[0].placement == 0].sum() - 0.01


def test_it_learns_that_a_burst_is_not_read_again():
    random, epochs = np.random.default_rng(0), np.zeros((40, 4100), int)
    for index, counts in enumerate(epochs):
        counts[:100] = random.poisson(2, 100)
        counts[100 * (index + 1) :][:100] = 60
    layout = layout_of(4100, [100, 4100])
    assert (
        served("learned", layout, epochs) > 0.9 * 2 / 62 > 3 * served("frequency", layout, epochs)
    )


def test_it_drops_hot_pages_as_soon_as_they_die():
    epochs = np.zeros((80, 2000), int)
    for index, counts in enumerate(epochs):
        counts[10 * index :][:100] = 10  # each page is hot for ten epochs
    layout = layout_of(2000, [100, 2000])
    assert served("learned", layout, epochs) > 0.88 > served("frequency", layout, epochs) + 0.1


def test_it_keeps_part_of_a_loop_that_is_larger_than_dram():
    epochs = np.tile(np.eye(8, dtype=int).repeat(1000, axis=1), (10, 1))
    layout = layout_of(8000, [4000, 8000])
    assert served("learned", layout, epochs) > 0.45 > served("lru", layout, epochs) + 0.4


def test_each_table_has_its_own_corrections():
    # A page read once is worth keeping in the table that has a small hot set, and not in the other.
    random, epochs = np.random.default_rng(0), np.zeros((12, 120_000), int)
    for counts in epochs:
        counts[:100_000] = random.poisson(0.02, 100_000)
        counts[100_000:110_000] = random.poisson(0.08, 10_000)
    tables = {"page_bytes": [ROW_BYTES] * 2, "capacity_bytes": [4000 * ROW_BYTES, 1 << 30]}
    apart = Layout(table_names="ab", page_offsets=[0, 100_000, 120_000], **tables)
    together = layout_of(120_000, [4000, 120_000])
    assert served("learned", apart, epochs) > 1.05 * served("learned", together, epochs)


def test_a_move_must_gain_less_the_slower_the_next_tier_is():
    def moves(latency_ns):
        return Rig("learned", layout_of(2, [1, 2]), latency_ns=latency_ns).step([1000, 1220])

    assert (moves(CXL_NS), moves(FLASH_NS), moves([0, 80_000])) == (0, 2, 2)


def test_a_page_of_many_rows_must_gain_more_unless_the_next_tier_is_flash():
    layout = layout_of(2, [1, 2], row_bytes=[ROW_BYTES // 64])
    assert [Rig("learned", layout, latency_ns=ns).step([0, 1]) for ns in (CXL_NS, FLASH_NS)] == [
        0,
        2,
    ]


def test_a_page_must_lead_by_the_margin():
    assert [Rig(Learned(margin=m), layout_of(2, [1, 2])).step([2, 6]) for m in (3, 5)] == [2, 0]


def test_words_follow_exact_decayed_counts_through_merges_of_stamps():
    random, kept = np.random.default_rng(0), np.array([0.999, 0.99, 1.0])
    rates = np.geomspace(0.002, 3, 300)
    past, exact = forecast._new_history(layout_of(300, [3, 300])), np.zeros((300, 2))
    for epoch in range(1000):
        counts = random.poisson(rates).astype(float)
        read = np.flatnonzero(counts)
        forecast._merge_stamps(past, np.zeros(256, np.uint32))
        forecast._add(past, past.words[read], read, 0 * read, counts[read], counts.sum(), kept)
        exact = exact * kept[:2] + counts[:, None]
        if epoch == 900:
            forecast._forget(past, np.arange(0, 300, 7), np.zeros(43, np.intp))
            exact[::7] = 0
    stamps, codes = past.words >> 24, np.column_stack([past.words >> 12, past.words]) & 0xFFF
    held = 2.0 ** ((codes >> 6) - 24.0) * (1 + (codes & 63) / 64) * past.decay[stamps]
    assert held == pytest.approx(exact, rel=0.25, abs=0.05)
    assert held.sum(axis=0) == pytest.approx(exact.sum(axis=0), rel=0.02)
    assert (past.sums.sum(axis=(1, 2)) * past.decay).sum(axis=0) == pytest.approx(held.sum(axis=0))
    assert past.counters[forecast._READ_PAGES] == np.count_nonzero(past.words)
