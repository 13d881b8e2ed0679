"""Readers of an index while it changes, with the writer stopped or let on between any two loads.

The index's own functions run here as plain Python, on a memory that logs the writer's stores. A
reader then runs while that log is played back, so orders that threads would seldom meet are common.
"""

import random
import types

import pytest

from tierstore._keys import buckets, index

BUCKETS, KEYS, LIST_AT, KEYS_AT, ROWS_AT = 4, range(24), 1000, 2000, 3000


class Memory(dict):
    """Words by address, with the index at 0. Stores in `pending` land a few before each load."""

    def __init__(self, rng):
        self.rng, self.log, self.pending, self.pace = rng, [], [], 0

    def load(self, address):
        while self.pending and self.rng.random() < self.pace:
            self.update([self.pending.pop(0)])
        return self.get(address, 0)

    def store(self, address, value):
        self[address] = value
        self.log.append((address, value))

    def slots(self, address, size, value):
        return sum((self.load(address + size * slot) == value) << slot for slot in range(5))

    def functions(self):
        """Return the functions of the index, made to run on this memory."""
        names = {}
        for module in (index, buckets):
            for name, value in vars(module).items():
                code = getattr(getattr(value, "py_func", value), "__code__", None)
                names[name] = types.FunctionType(code, names) if code else value
        names.update(
            dict.fromkeys(["load_i64", "load_u32", "acquire_i64", "acquire_u32"], self.load),
            **dict.fromkeys(["release_i64", "release_u32"], self.store),
            **dict.fromkeys(["prefetch", "order_loads"], lambda *_: None),
            header_at=lambda *_: types.SimpleNamespace(buckets=BUCKETS, seed=0),
            home_of=lambda key, *_: 3 if key % 4 else 0,  # long runs, which go round the end
            slots_like=lambda bucket, key: self.slots(bucket, 8, key),
            empty_slots=lambda bucket: self.slots(bucket + buckets.ROWS_AT, 4, 0),
            lowest_bit=lambda bits: (bits & -bits).bit_length() - 1,
            rarely=bool,
            load_item=lambda address, _, at: self[address + 8 * at],
            store_item=lambda address, _, at, value: self.store(address + 8 * at, value),
            _new_list=lambda: LIST_AT,
        )
        return types.SimpleNamespace(**names)


def change(code, rng, present, rows):
    """Remove or add one key. No row is used twice, as is so for as long as one reader runs."""
    key = rng.choice(KEYS)
    if key in present:
        assert code._remove(0, key) == present.pop(key)
    elif len(present) < 17:
        present[key] = next(rows)
        code._insert(0, key, present[key])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_reader_finds_each_lasting_key_and_never_another_keys_row(seed):
    rng, present, rows = random.Random(seed), {}, iter(range(10**6))
    memory = Memory(rng)
    code = memory.functions()
    for _ in range(60):
        before, states, memory.log = dict(memory), [dict(present)], []
        for _ in range(6):
            change(code, rng, present, rows)
            states.append(dict(present))
        after, log = dict(memory), list(memory.log)
        for key in KEYS:
            for pace in (0, 0.3, 0.6, 0.9):  # at 0, the writer has been killed
                cut = rng.randint(0, len(log))
                memory.clear()
                memory.update([*before.items(), *log[:cut], (KEYS_AT, key)])
                memory.pending, memory.pace = log[cut:], pace
                code.probe(0, KEYS_AT, 8, 1, ROWS_AT, -1)
                assert memory[ROWS_AT] in {state.get(key, -1) for state in states}
        memory.clear()
        memory.update(after)
        memory.pending = []


def test_a_slot_that_changes_hands_under_a_reader_gives_no_wrong_row():
    memory, found = Memory(random.Random(0)), set()
    code = memory.functions()
    code._fill(64, 0, 7, 70)
    before, memory.log = dict(memory), []
    code._empty(64, 0)
    code._fill(64, 0, 8, 80)
    for _ in range(200):
        memory.update(before)
        memory.pending, memory.pace = list(memory.log), 0.7
        found.add(code.row_in_slot(64, 0, 8))
    assert found == {-1, 80}
