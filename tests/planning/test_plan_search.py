import zlib

from hypothesis import given
from hypothesis import strategies as st

from tierstore._planning.search import Candidate, DramSearch, four_fifths

TOTAL = 1 << 30
FAMILIES = [(policy, rows) for rows in (1, 8) for policy in "ab"]


def cost(candidate):
    return candidate.dram_bytes + TOTAL // 50 // candidate.page_rows


def search(reaches):
    tried = []

    def try_all(candidates):
        tried.extend(candidates)
        return [reaches(candidate) for candidate in candidates]

    best = DramSearch(["a", "b"], [1, 8], TOTAL, 1, cost, try_all).cheapest()
    assert len(tried) == len(set(tried)) < 200
    return best, tried


@given(st.lists(st.floats(0, 30).map(lambda bits: int(2**bits)), min_size=4, max_size=4))
def test_the_answer_is_near_the_cheapest_threshold(thresholds):
    least = dict(zip(FAMILIES, thresholds, strict=True))
    best, _ = search(lambda candidate: candidate.dram_bytes >= least[candidate.family])
    assert best.dram_bytes >= least[best.family]
    assert cost(best) <= 1.03 * min(
        cost(Candidate(*family, size)) for family, size in least.items()
    )


@given(st.integers(0, 1 << 30), st.integers(1, 99))
def test_even_among_noise_every_larger_size_that_was_tried_reached(seed, percent):
    def reaches(candidate):
        return zlib.crc32(repr(candidate).encode(), seed) % 100 < percent

    best, tried = search(reaches)
    if best is None:
        assert not any(reaches(Candidate(*family, TOTAL)) for family in FAMILIES)
    else:
        larger = [c for c in tried if c.family == best.family and c.dram_bytes >= best.dram_bytes]
        assert all(map(reaches, larger)) and Candidate(*best.family, TOTAL) in larger
        assert Candidate(*best.family, four_fifths(best.dram_bytes)) in tried


def test_a_spike_is_not_recommended():
    best, _ = search(lambda c: 0.01 <= c.dram_bytes / TOTAL <= 0.03 or c.dram_bytes >= 0.8 * TOTAL)
    assert 0.8 <= best.dram_bytes / TOTAL <= 0.82
