import itertools
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierstore._base.errors import TierStoreError
from tierstore._engine.protocol import check_moves, check_start
from tierstore.policies import Frequency, Moves, Static, policy_names
from tierstore.testing import check_policy, epochs, layouts

pytestmark = pytest.mark.slow

EXAMPLES = 2000 if os.environ.get("HYPOTHESIS_PROFILE") == "thorough" else 60


@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize("name", policy_names())
def test_every_built_in_policy_passes(name, tight):
    check_policy(name, examples=EXAMPLES, tight=tight, restarts=True)


class Idle:
    def start(self, layout):
        self.layout, self.last = layout, layout.tier_count - 1
        return np.full(layout.page_count, self.last, np.uint8)

    def step(self, epoch):
        return Moves()

    def fits(self, epoch, page, *, room=True, budget=True):
        size = self.layout.page_bytes[self.layout.table_of(page)]
        return (not room or size <= epoch.free_bytes[0]) and (
            not budget or size <= epoch.budget_bytes
        )

    def toggle(self, epoch):
        if epoch.placement[0] == 0 and self.fits(epoch, 0, room=False):
            return Moves([0], [self.last])
        return Moves([0], [0]) if self.fits(epoch, 0) else Moves()


class AllInDram(Idle):
    def start(self, layout):
        return super().start(layout) * 0


class Overfills(Idle):
    def step(self, epoch):
        return Moves([0], [0]) if self.fits(epoch, 0, room=False) else Moves()


class Overspends(Idle):
    def step(self, epoch):
        return Moves([0], [0]) if self.fits(epoch, 0, budget=False) else Moves()


class AssumesOnePageSize(Idle):
    def step(self, epoch):
        room = min(epoch.free_bytes[0], epoch.budget_bytes) // self.layout.page_bytes[0]
        pages = epoch.pages[epoch.placement[epoch.pages] > 0][:room]
        return Moves(pages, np.zeros_like(pages))


class RepeatsAPage(Idle):
    def step(self, epoch):
        return Moves([0, 0], [self.last] * 2)


class InventsAPage(Idle):
    def step(self, epoch):
        return Moves(epoch.pages + 1, np.full(len(epoch.pages), self.last))


class FailsWhenIdle(Idle):
    def step(self, epoch):
        epoch.counts.max()
        return Moves()


class WritesThePlacement(Idle):
    def step(self, epoch):
        epoch.placement[0] = 0


class SharesState(Idle):
    calls = itertools.count()

    def step(self, epoch):
        return self.toggle(epoch) if next(self.calls) % 2 else Moves()


class Unseeded(Idle):
    def step(self, epoch):
        return self.toggle(epoch) if os.urandom(1)[0] % 2 else Moves()


class Thrashes(Idle):
    def step(self, epoch):
        return self.toggle(epoch) if epoch.index % 7 == 6 else Moves()


class ShortHeat(Idle):
    def heat(self):
        return np.zeros(1)


class NeverForgets(Idle):
    def heat(self):
        return np.arange(self.layout.page_count, 0, -1)

    def forget(self, pages):
        pass


class KeepsItsFirstPlacement(Static):
    first = None

    def start(self, layout):
        self.first = super().start(layout) if self.first is None else self.first
        return self.first


def test_a_second_start_is_checked_only_when_asked_for():
    check_policy(KeepsItsFirstPlacement, examples=30)
    with pytest.raises(AssertionError, match=r"past its capacity.*once started again"):
        check_policy(KeepsItsFirstPlacement, restarts=True)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (AllInDram, r"start\(\).*past its capacity"),
        (Overfills, "past its capacity"),
        (Overspends, "past the budget"),
        (AssumesOnePageSize, "past (the budget|its capacity)"),
        (RepeatsAPage, "more than once"),
        (InventsAPage, "names page"),
        (FailsWhenIdle, "raised ValueError in epoch 0"),
        (WritesThePlacement, "read-only"),
        (SharesState, "not deterministic"),
        (Unseeded, "not deterministic|does not settle"),
        (Thrashes, "does not settle"),
        (ShortHeat, r"heat\(\) must return"),
        (NeverForgets, r"still has heat after forget\(\[0\]\)"),
    ],
)
def test_a_broken_policy_is_caught(policy, message):
    with pytest.raises(AssertionError, match=message) as caught:
        check_policy(policy)
    assert str(caught.value).startswith(policy.__name__)


def test_a_failure_shrinks_to_one_page_and_one_epoch():
    with pytest.raises(AssertionError) as caught:
        check_policy(Overfills)
    assert "page_offsets: [0, 1]\n" in str(caught.value)
    assert "capacity_bytes: [0, 64]\n" in str(caught.value)
    assert str(caught.value).splitlines()[-1].startswith("  epoch 0: reads {}, latency_ns [")


def test_settling_can_be_waived_and_tight_tiers_asked_for():
    check_policy(Thrashes, settles=False, examples=30)
    check_policy(Idle, examples=30)
    with pytest.raises(AssertionError, match="past its capacity"):
        check_policy(Idle, tight=True)


def test_a_policy_object_is_refused():
    with pytest.raises(TierStoreError, match="a new policy for each case"):
        check_policy(Static())


@given(st.data())
def test_the_strategies_give_epochs_that_agree_with_their_layout(data):
    layout, policy = data.draw(layouts(tight=True)), Frequency()
    placement, resident = check_start(layout, policy.start(layout))
    epoch = data.draw(epochs(layout, placement))
    assert np.array_equal(epoch.free_bytes, layout.capacity_bytes - layout.page_bytes @ resident)
    check_moves(layout, placement, resident, epoch.budget_bytes, policy.step(epoch))
