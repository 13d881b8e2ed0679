"""Reader processes check every row, while the owner makes every kind of change and any is killed.

Rows are those of tests/serving/stress.py: a number in the even columns and a version in the odd
ones. A version is ``model * TICKS + tick``. Each atomic reload and each new owner starts a model,
and every other change is a tick. A ledger in shared memory says which versions a call may see.
"""

import json
import mmap
import multiprocessing
import os
import signal
import sys
import time

import numpy as np

import tierstore as ts
from tests.serving.stress import ROWS, SHAPES, Shuffle, rows_of, three_tiers

READERS, IDS_PER_CALL, TICKS = 3, 1 << 15, 1024
KEYED, ALL = "keyed", np.arange(ROWS)
TABLES, KEYS = [*SHAPES, KEYED], np.random.default_rng(0).integers(-(2**63), 2**63, ROWS)
CHANGES = (
    "migrations",
    "updates",
    "upserts",
    "deletes",
    "resizes",
    "atomic_reloads",
    "streamed_reloads",
)
MISHAPS = "killed_readers", "killed_owners", "stopped_readers"
FAULTS = "wrong", "torn", "stale", "unwritten", "mixed", "crashed"
KINDS = "rows", *CHANGES, *MISHAPS, *FAULTS
OWNER, SUPERVISOR = READERS, READERS + 1


def shared_array(*shape):
    return np.frombuffer(mmap.mmap(-1, 8 * int(np.prod(shape))), np.int64).reshape(shape)


def given(table, ids):
    return KEYS[ids] if table == KEYED else ids


def keyed_rows(ids, version):
    return rows_of("narrow", ids + ROWS * TABLES.index(KEYED), version)


class Ledger:
    """Each word has one writer at a time and there is no lock, so a kill does it no harm."""

    def __init__(self):
        self.begun, self.done = shared_array(2, len(TABLES), ROWS)
        """Each row's version in the last change that began, and in the last that returned."""
        self.flips = shared_array(ROWS)
        """For each key: odd from when a delete begins until the key is surely back."""
        self.first_model = shared_array(1)
        """The present owner's. Readers take a moment to find that owner."""
        self.seen_models = shared_array(READERS)
        self._counts = shared_array(SUPERVISOR + 1, len(KINDS))

    def count(self, process, **counts):
        for kind, count in counts.items():
            self._counts[process, KINDS.index(kind)] += count

    def totals(self, kinds):
        return {kind: int(self._counts[:, KINDS.index(kind)].sum()) for kind in kinds}

    def faults_of(self, call, ids, least_model=0):
        """Count the faults in ``call()``, which gives the rows `ids` of some tables, by name.

        Also returns their model.
        """
        oldest, flips = self.done.copy(), self.flips.copy()
        found = call()
        newest, first_model = self.begun.copy(), self.first_model[0]
        may_be_absent = (flips % 2 == 1) | (flips != self.flips)
        faults, first_versions = dict.fromkeys(FAULTS, 0), next(iter(found.values()))[:, 1]
        model = int(first_versions[np.argmax(first_versions > 0)] // TICKS)
        if least_model <= model < first_model:  # the rows of a dead owner
            oldest[:], may_be_absent[:] = 0, True
        for name, rows in found.items():
            table, pairs, versions = TABLES.index(name), rows.view(np.int64), rows[:, 1].copy()
            is_there = name != KEYED or (pairs[:, 0] != 0) | ~may_be_absent[ids]
            for kind, is_faulty in {
                "wrong": rows[:, 0] != ids + ROWS * table,
                "stale": versions < oldest[table][ids],
                "unwritten": versions > newest[table][ids],
                "mixed": (versions < model * TICKS) | (versions >= (model + 1) * TICKS),
            }.items():
                faults[kind] += np.count_nonzero(is_faulty & is_there)
            faults["torn"] += np.count_nonzero(pairs != pairs[:, :1])
        return faults, model


def read(name, ledger, number, rng):
    store, model = ts.Store.attach(name, timeout_seconds=120, threads=1 + number % 2), 0
    offsets = np.arange(len(TABLES) * IDS_PER_CALL + 1)
    columns = np.cumsum([dim for dim, _ in SHAPES.values()])

    def call():
        if way == 0:
            return {table: store.gather(table, given(table, ids))}
        if way == 1:
            return {table: store.lookup(table, given(table, ids)[:, None])}
        indices = np.concatenate([given(each, ids) for each in TABLES])
        pooled = store.lookup_batch(indices, offsets, tables=TABLES)
        return dict(zip(TABLES, np.hsplit(pooled, columns), strict=True))

    while True:
        way, table = rng.integers(3), rng.choice(TABLES).item()
        ids = rng.integers(ROWS, size=IDS_PER_CALL)
        faults, model = ledger.faults_of(call, ids, model)
        ledger.count(number, rows=len(ids) * (len(TABLES) if way == 2 else 1), **faults)
        ledger.seen_models[number] = model


class Owner:
    """Makes one change after another. Each kind in `CHANGES` is a method."""

    def __init__(self, name, ledger, rng):
        self._ledger, self._rng = ledger, rng
        self._version = int(ledger.begun.max())
        self._next_model()
        ledger.first_model[0] = self._version // TICKS
        options = {"interval_seconds": 0.01, "share": name}
        self._store = ts.Store(self._tables(), three_tiers(), Shuffle(), **options)
        self._loaded()

    def run(self):
        while True:
            kind = self._rng.choice(CHANGES, p=[0.25, 0.2, 0.15, 0.15, 0.09, 0.08, 0.08]).item()
            self._version += 1
            if (self._version + 1) % TICKS == 0:
                kind = "atomic_reloads"
            getattr(self, kind)()
            self._ledger.count(OWNER, **{kind: 1})

    def migrations(self):
        self._store.rebalance()

    def updates(self):
        table, ids = self._rng.integers(len(SHAPES)), self._some_ids(400)
        self._ledger.begun[table, ids] = self._version
        self._store.update(TABLES[table], ids, rows_of(TABLES[table], ids, self._version))
        self._ledger.done[table, ids] = self._version

    def upserts(self):
        ids = self._some_ids(800)
        self._ledger.begun[-1, ids] = self._version
        self._store.upsert(KEYED, KEYS[ids], keyed_rows(ids, self._version))
        self._ledger.done[-1, ids] = self._version
        self._ledger.flips[ids] += self._ledger.flips[ids] % 2

    def deletes(self):
        ids = self._some_ids(400)
        self._ledger.flips[ids] |= 1
        self._store.delete(KEYED, KEYS[ids])
        self._ledger.done[-1, ids] = self._version  # so a row that is still there is stale

    def resizes(self):
        tier, share = self._rng.choice(["dram", "near"]).item(), self._rng.integers(5, 45)
        self._store.resize(tier, f"{share}%")

    def atomic_reloads(self):
        self._next_model()
        self._store.reload(self._tables())
        self._loaded()

    def streamed_reloads(self):
        self._store.reload(self._tables(), atomic=False)
        self._loaded()

    def _some_ids(self, count):
        return self._rng.choice(ROWS, count, replace=False)

    def _next_model(self):
        self._version += TICKS - self._version % TICKS

    def _tables(self):
        """With each model, tables grow or shrink and change places, and one comes or goes."""
        self._ledger.begun[:] = self._version
        model = self._version // TICKS
        ids = np.arange(ROWS + 100 * (model % 3))
        tables = {
            name: ts.Table(rows_of(name, ids, self._version), page_rows=page_rows)
            for name, (_, page_rows) in SHAPES.items()
        }
        order = self._some_ids(ROWS)
        tables[KEYED] = ts.Table(keyed_rows(order, self._version), keys=KEYS[order])
        return (
            {"passing": np.ones((99, 4)), **dict(reversed(tables.items()))} if model % 2 else tables
        )

    def _loaded(self):
        self._ledger.done[:] = self._version
        self._ledger.flips += self._ledger.flips % 2


class Supervisor:
    """Kills and stops the others at random, until the first fault or until `least` is met."""

    def __init__(self, name, least):
        self._name, self._least, self._ledger = name, least, Ledger()
        self._rng, self._processes = np.random.default_rng(0), {}

    def run(self):
        try:
            for number in range(OWNER + 1):
                self._start(number)
            while not self._has_failed() and not self._has_enough():
                # By changes and not by time, so that a slow machine gets as far between mishaps.
                self._wait_for_changes(self._rng.integers(12))
                time.sleep(self._rng.exponential(0.01))
                mishap = self._rng.choice(MISHAPS, p=[0.6, 0.3, 0.1]).item()
                getattr(self, mishap)(int(self._rng.integers(READERS)))
                self._ledger.count(SUPERVISOR, **{mishap: 1})
            # Every reader finds the last owner by itself.
            self._wait(lambda: self._ledger.seen_models.min() >= self._ledger.first_model[0])
        finally:
            for number in self._processes:
                self._kill(number)
        faults = {kind: count for kind, count in self._ledger.totals(FAULTS).items() if count}
        return {"counts": self._ledger.totals(self._least), "faults": faults}

    def killed_readers(self, number):
        self._kill(number)
        self._start(number)

    def killed_owners(self, _):
        self._kill(OWNER)
        time.sleep(self._rng.choice([0, 0.2]))  # before or after the readers have noticed
        self._start(OWNER)

    def stopped_readers(self, number):
        os.kill(self._processes[number].pid, signal.SIGSTOP)
        self._wait_for_changes(10, seconds=2)
        os.kill(self._processes[number].pid, signal.SIGCONT)

    def _start(self, number):
        name, ledger, rng = self._name, self._ledger, self._rng.spawn(1)[0]

        def work():
            sys.setswitchinterval(1e-4)
            if number == OWNER:
                Owner(name, ledger, rng).run()
            else:
                ledger.seen_models[number] = 0
                read(name, ledger, number, rng)

        self._processes[number] = multiprocessing.get_context("fork").Process(target=work)
        self._processes[number].start()

    def _kill(self, number):
        process = self._processes[number]
        process.kill()
        process.join()
        self._ledger.count(SUPERVISOR, crashed=process.exitcode != -signal.SIGKILL)

    def _has_failed(self):
        are_alive = all(process.is_alive() for process in self._processes.values())
        return not are_alive or any(self._ledger.totals(FAULTS).values())

    def _has_enough(self):
        return all(n >= self._least[kind] for kind, n in self._ledger.totals(self._least).items())

    def _wait_for_changes(self, count, seconds=None):
        def changes():
            return sum(self._ledger.totals(CHANGES).values())

        goal, deadline = changes() + count, time.monotonic() + (seconds or np.inf)
        self._wait(lambda: changes() >= goal or time.monotonic() > deadline)

    def _wait(self, condition):
        deadline = time.monotonic() + 60
        while not condition() and not self._has_failed():
            assert time.monotonic() < deadline, "the store has stalled"
            time.sleep(0.005)


def load_compiled_code(name):
    """Once, here, so that each forked process is at work within milliseconds."""
    owner = Owner(name, Ledger(), np.random.default_rng(0))
    with owner._store, ts.Store.attach(name) as store:
        for kind in CHANGES:
            store.lookup_batch(ALL[:4], np.arange(5), tables=TABLES)
            getattr(owner, kind)()


def main(name, rows):
    load_compiled_code(name)
    least = {"rows": rows} | dict.fromkeys(CHANGES, 15) | dict.fromkeys(MISHAPS, 10)
    print(json.dumps(Supervisor(name, least | {"stopped_readers": 3}).run()))
