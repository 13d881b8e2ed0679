import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.stores import Scripted
from tierstore._base.errors import CapacityError, PolicyError
from tierstore._base.shapes import table_shape
from tierstore._engine.counts import count_pages, merge_counts
from tierstore._engine.engine import DryMover, Engine
from tierstore._engine.protocol import Moves, build_layout

# Pages 0 to 3 take 100 bytes, and pages 4 to 6 take 200. The first tier starts full, with 0 to 2.
SHAPES = {"small": table_shape(4, 25, "fp32", 1), "large": table_shape(6, 25, "fp32", 2)}
FIRST_PLACEMENT = [0, 0, 0, 1, 1, 1, 1]
NOTHING = count_pages(np.zeros(0, np.int64))


class Latencies:
    def latency_ns(self, traffic):
        self.traffic = traffic
        return np.array([100.0, 250.0])


class RecordingMover(DryMover):
    def __init__(self, failure=None):
        self.moved, self.failure = [], failure

    def move(self, moves):
        if self.failure:
            raise self.failure
        self.moved += moves.pages.tolist()
        return True


def make_engine(policy=None, mover=None, latencies=None, budget_bytes=400):
    layout = build_layout(SHAPES, [300, None])
    parts = policy or Scripted(), mover or DryMover(), latencies or Latencies()
    return Engine(layout, *parts, budget_bytes)


def run(engine, answer):
    engine.policy.answer = answer
    return engine.run_epoch(NOTHING)


def test_a_policy_sees_counts_traffic_latencies_and_what_was_applied():
    latencies = Latencies()
    engine = make_engine(latencies=latencies)
    run(engine, Moves([4, 1, 0, 2], [0, 1, 1, 0]))
    engine.run_epoch(count_pages(np.array([4, 0, 4, 6, 4]), lookups=20, sample_rate=0.25))
    epoch = engine.policy.epochs[1]
    assert (epoch.index, epoch.lookups, epoch.sample_rate, epoch.budget_bytes) == (1, 20, 0.25, 400)
    assert (epoch.pages.tolist(), epoch.counts.tolist()) == ([0, 4, 6], [1, 3, 1])
    assert epoch.placement.tolist() == [1, 1, 0, 1, 0, 1, 1]
    assert (epoch.applied.pages.tolist(), epoch.applied.tiers.tolist()) == ([0, 1, 4], [1, 1, 0])
    assert epoch.free_bytes[0] == 0
    assert epoch.traffic_bytes.tolist() == [1200, 800]
    assert epoch.latency_ns.tolist() == [100, 250]
    assert latencies.traffic.migration_bytes.tolist() == [400, 400]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (Moves([3], [0]), "capacity"),
        (Moves([0, 4], [1, 0]), "capacity"),
        (Moves([0, 1, 2, 3, 4], [1, 1, 1, 0, 0]), "budget"),
        (Moves([0, 0], [1, 0]), "more than once"),
        (Moves([7], [1]), "page 7"),
        (Moves([-1], [1]), "page -1"),
        (Moves([0], [2]), "tier 2"),
        (Moves([0], [257]), "tier 257"),
        (Moves([0.0], [1]), "integer"),
        (Moves([[0]], [[1]]), "1-D"),
        (Moves([0, 1], [1]), "2 pages and 1 tiers"),
        (None, "must return Moves"),
    ],
)
def test_a_wrong_answer_changes_nothing(answer, reason):
    mover = RecordingMover()
    engine = make_engine(mover=mover)
    with pytest.raises(PolicyError, match=reason):
        run(engine, answer)
    assert (engine.placement.tolist(), mover.moved) == (FIRST_PLACEMENT, [])
    assert engine.policy_errors == 1
    run(engine, Moves([0], [1]))
    assert len(engine.policy.epochs[-1].applied.pages) == 0
    assert mover.moved == [0]


@given(st.lists(st.lists(st.integers(0, 1), min_size=7, max_size=7), max_size=6))
def test_answers_are_judged_on_their_end_state(targets):
    engine, sizes = make_engine(), np.array([100] * 4 + [200] * 3)
    current, moved_pages = np.array(FIRST_PLACEMENT), 0
    for target in map(np.array, targets):
        if sizes[target == 0].sum() <= 300 and sizes[target != current].sum() <= 400:
            run(engine, Moves(np.arange(7), target))
            moved_pages, current = moved_pages + (target != current).sum(), target
        else:
            with pytest.raises(PolicyError):
                run(engine, Moves(np.arange(7), target))
        assert engine.placement.tolist() == current.tolist()
        assert engine.resident_pages[:, 1].tolist() == [current[:4].sum(), current[4:].sum()]
        assert engine.pages_moved_in.sum() == engine.pages_moved_out.sum() == moved_pages


@pytest.mark.parametrize("failure", [MemoryError, KeyboardInterrupt])
def test_moves_that_the_mover_did_not_make_are_not_counted(failure):
    engine = make_engine(mover=RecordingMover(failure))
    with pytest.raises(failure):
        run(engine, Moves([0], [1]))
    assert engine.placement.tolist() == FIRST_PLACEMENT
    assert not engine.pages_moved_in.any()


def test_a_policy_cannot_write_to_the_placement():
    engine = make_engine()
    run(engine, Moves())
    with pytest.raises(ValueError, match="WRITEABLE"):
        engine.policy.epochs[0].placement.flags.writeable = True


@pytest.mark.parametrize("asks", [False, True])
def test_only_a_policy_that_asks_is_shown_the_future(asks):
    engine = make_engine()
    engine.policy.needs_foresight = asks
    engine.run_epoch(NOTHING, count_pages(np.array([5])))
    assert (engine.policy.epochs[0].next_pages is not None) == asks


@pytest.mark.parametrize(
    ("placement", "reason"), [([0] * 7, "capacity"), ([1] * 6, "6 pages"), ([2] * 7, "tier 2")]
)
def test_a_wrong_first_placement_is_refused(placement, reason):
    policy = Scripted()
    policy.start = lambda layout: placement
    with pytest.raises(PolicyError, match=reason):
        make_engine(policy)


def test_tiers_must_hold_the_tables_and_room_for_every_row_is_enough():
    with pytest.raises(CapacityError, match=r"999 bytes.*1,000 bytes"):
        build_layout(SHAPES, [300, 699])
    ragged = table_shape(5, 25, "fp32", 4)
    assert build_layout({"t": ragged}, [ragged.total_bytes]).capacity_bytes.tolist() == [800]


@given(st.lists(st.lists(st.sampled_from([0, 1, 9, 2**31, 2**32 - 2])), min_size=1, max_size=4))
def test_merged_counts_equal_the_counts_of_the_whole(parts):
    merged = merge_counts([count_pages(np.array(part, np.int64)) for part in parts])
    whole = [page for part in parts for page in part]
    assert merged.pages.tolist() == sorted(set(whole))
    assert merged.counts.tolist() == [whole.count(page) for page in merged.pages]
    assert merged.lookups == len(whole)


def test_pages_past_32_bits_are_counted_apart():
    counts = count_pages(np.array([2**32 + 5, 5, 2**32 + 5]))
    assert (counts.pages.tolist(), counts.counts.tolist()) == ([5, 2**32 + 5], [1, 2])
