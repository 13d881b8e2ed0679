"""What a store asks of every built-in policy: restarts, forgetting, and recovery."""

import contextlib
import dataclasses
import itertools
import sys
import weakref

import numpy as np
import pytest

from tests.policies.rig import Rig, layout_of, zipf
from tierstore._base.errors import TierStoreError
from tierstore.policies import Moves, make_policy

COUNTING = ["frequency", "learned", "cxl-aware"]
MOVING = [*COUNTING, "lru"]
SHARES = zipf(5000)


@pytest.mark.parametrize("name", COUNTING)
def test_saved_heat_restarts_warm(name):
    layout = layout_of(5000, [250, 5000])
    before = Rig(name, layout)
    before.run(SHARES, 20)
    heat = before.engine.heat()
    after = Rig(name, dataclasses.replace(layout, heat=heat))
    assert after.engine.heat() == pytest.approx(heat, rel=1e-6)
    assert SHARES[after.placement == 0].sum() > SHARES[before.placement == 0].sum() - 0.005
    assert after.run(SHARES, 1, ids=500)[0] < 10


@pytest.mark.parametrize("room", [125, 250, 500])
@pytest.mark.parametrize("name", MOVING)
def test_started_again_with_other_room_it_keeps_its_pages_and_goes_on_learning(name, room):
    policy = make_policy(name)
    before = Rig(policy, layout_of(5000, [250, 5000]))
    before.run(SHARES, 100, ids=200)
    after = Rig(policy, layout_of(5000, [room, 5000], heat=before.engine.heat()))
    least = 0.7 if name == "lru" else 0.85  # to lru, all the pages of one epoch are equal
    assert ((before.placement == 0) & (after.placement == 0)).sum() > least * min(room, 250)
    moved_on, fresh = zipf(5000, seed=1), Rig(name, layout_of(5000, [room, 5000]))
    for rig in (after, fresh):
        rig.run(moved_on, 25, ids=2000)
    assert moved_on[after.placement == 0].sum() > moved_on[fresh.placement == 0].sum() - 0.04


@pytest.mark.parametrize("name", [*MOVING, "oracle"])
def test_saved_heat_is_not_kept_in_memory(name):
    policy, heat = make_policy(name), np.ones(10, np.float32)
    kept = weakref.ref(heat)
    policy.start(layout_of(10, [2, 10], heat=heat))
    del heat
    assert kept() is None


@pytest.mark.parametrize("heat", [1e3, 1e12, 1e30])
@pytest.mark.parametrize("name", COUNTING)
def test_heat_from_a_long_profile_gives_way_to_the_present(name, heat):
    rig = Rig(name, layout_of(4, [2, 4], heat=np.array([heat, heat, 0, 0])))
    for _ in range(10):
        rig.step([0, 0, 16, 16])
    assert rig.placement.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("name", COUNTING)
def test_pages_sampled_once_displace_those_never_sampled(name):
    rig = Rig(name, layout_of(1000, [200, 1000]))
    for first in range(200, 400, 50):
        rig.step(np.isin(np.arange(1000), range(first, first + 50)), sample_rate=1 / 64)
        assert not rig.placement[200 : first + 50].any()


@pytest.mark.parametrize("name", MOVING)
def test_a_forgotten_page_has_no_heat_and_is_the_first_to_leave(name):
    rig = Rig(policy := make_policy(name), layout_of(4, [2, 4]))
    rig.step([30, 0, 0, 0])
    rig.step([0, 900, 0, 0])
    policy.forget(np.array([1]))
    assert (policy.heat() > 0).tolist() == [True, False, False, False]
    rig.step([0, 0, 0, 5])
    assert rig.placement.tolist() == [0, 1, 1, 0]


def test_static_forgets_without_changing_the_heat_that_it_was_given():
    policy, heat = make_policy("static"), np.array([3.0, 2.0, 1.0])
    policy.start(layout_of(3, [1, 3], heat=heat))
    policy.forget(np.array([0]))
    policy.forget(np.array([2]))
    assert (policy.heat().tolist(), heat.tolist()) == ([0, 2, 0], [3, 2, 1])


@pytest.mark.parametrize("page", [-1, 3])
@pytest.mark.parametrize("name", [*MOVING, "static"])
def test_a_page_that_does_not_exist_cannot_be_forgotten(name, page):
    (policy := make_policy(name)).start(layout_of(3, [1, 3], heat=np.ones(3)))
    with pytest.raises(TierStoreError, match="below 3"):
        policy.forget(np.array([page]))


@pytest.mark.parametrize("name", MOVING)
def test_moves_that_were_not_made_are_asked_for_again(name):
    rig = Rig(policy := make_policy(name), layout_of(400, [3, 400]))
    counts = np.zeros(400)
    counts[[200, 300, 399]] = 9
    step = policy.step
    policy.step = lambda epoch: step(epoch) and Moves()
    assert rig.step(counts) == 0
    del policy.step
    assert rig.step(counts) == 6


@contextlib.contextmanager
def failing_at(line):
    """Raise MemoryError when the policies' code is about to run its so-manyth distinct line."""
    seen = set()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("tierstore.policies"):
            return None
        seen.add((frame.f_code, frame.f_lineno))
        if event == "line" and len(seen) > line:
            raise MemoryError
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MOVING, "oracle"])
def test_it_recovers_from_an_exception_at_any_line_of_a_step(name):
    hot = [np.isin(np.arange(300), range(n, n + 3)) * 1000 for n in (130, 270, 20)]
    for line in itertools.count():
        rig = Rig(name, layout_of(300, [3, 300]), latency_ns=[100, 300])
        rig.step(hot[0], hot[0])
        try:
            with failing_at(line):
                rig.step(hot[1] * 9, hot[1])
            break
        except MemoryError:
            pass
        if (heat := rig.engine.heat()) is not None:
            assert heat.min() == 0 < heat[130] < np.inf, line
        for _ in range(3):
            rig.step(hot[2] * 9, hot[2])
        assert np.flatnonzero(rig.placement == 0).tolist() == [20, 21, 22], line
    assert line > 20


@pytest.mark.parametrize("options", [{"half_life": 0}, {"margin": -1}, {"margin": "1"}])
@pytest.mark.parametrize("name", COUNTING)
def test_bad_options_are_refused(name, options):
    with pytest.raises(TierStoreError, match=next(iter(options))):
        make_policy(name, **options)
