"""Readers check every row, while the owner makes every kind of change and any of them is killed.

The readers of a shared store are processes, and those of a private one are threads of its owner.
The last tier is memory, the store's own file, or a save that is read in place. Over a *large*
file most pages are not tracked, so they take each other's cells in the index.

Rows are those of tests/stamped.py. A version is ``model * TICKS + tick``. Each atomic reload and
each new owner starts a model, and every other change is a tick. A ledger in shared memory says
which versions a call may see.
"""

import json
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import tierstore as ts
from tests import faults as injected
from tests.stamped import ROWS, SHAPES, Shuffle, rows_of, three_tiers

PROCESSES, THREADS, TICKS = 3, 8, 1024
KEYED, ALL = "keyed", np.arange(ROWS)
TABLES, KEYS = [*SHAPES, KEYED], np.random.default_rng(0).integers(-(2**63), 2**63, ROWS)
# How often each is made.
CHANGES = {
    "migrations": 25,
    "updates": 20,
    "upserts": 15,
    "deletes": 15,
    "resizes": 9,
    "atomic_reloads": 8,
    "streamed_reloads": 8,
}
MISHAPS = "killed_readers", "killed_owners", "stopped_readers"
FAULTS = "wrong", "torn", "stale", "unwritten", "mixed", "crashed"
KINDS = "rows", *CHANGES, *MISHAPS, *FAULTS
OWNER, SUPERVISOR = THREADS, THREADS + 1  # readers have the numbers below


class Setting(NamedTuple):
    name: str | None
    """To share the store under, or None for a private one."""
    last_tier: str
    """``"memory"``, ``"own file"``, ``"large file"`` or ``"in place"``."""
    folder: str

    @property
    def tiers(self):
        places = {"memory": {}, "in place": {"in_place": True}}
        return three_tiers(self.percent, **places.get(self.last_tier, {"path": self.folder}))

    @property
    def percent(self):
        """Of each tier in memory, at first."""
        return 8 if self.last_tier == "large file" else 30

    @property
    def changes(self):
        is_read_only = self.last_tier == "in place"
        return ["migrations", "resizes", "atomic_reloads"] if is_read_only else list(CHANGES)

    @property
    def ids_per_call(self):
        """Enough that changes fall within calls. One that waits for a disk is long anyway."""
        return 1 << 15 if self.last_tier == "memory" else 1 << 9

    @property
    def readers(self):
        return PROCESSES if self.name else THREADS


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
        self.seen_models = shared_array(THREADS)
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


def read(store, ids_per_call, ledger, number, rng):
    model, offsets = 0, np.arange(len(TABLES) * ids_per_call + 1)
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
        ids = rng.integers(ROWS, size=ids_per_call)
        faults, model = ledger.faults_of(call, ids, model)
        ledger.count(number, rows=len(ids) * (len(TABLES) if way == 2 else 1), **faults)
        ledger.seen_models[number] = model


class Owner:
    """Makes one change after another. Each kind in `CHANGES` is a method."""

    def __init__(self, setting, ledger, rng):
        self._setting, self._ledger, self._rng = setting, ledger, rng
        self._version = int(ledger.begun.max())
        self._next_model()
        ledger.first_model[0] = self._version // TICKS
        build = ts.Store.open if setting.last_tier == "in place" else ts.Store
        options = {"interval_seconds": 0.01, "share": setting.name, "discard_changes": True}
        self.store = build(self._source(), setting.tiers, Shuffle(), **options)
        self._loaded()

    def run(self):
        kinds = [kind for kind in self._setting.changes for _ in range(CHANGES[kind])]
        while True:
            kind = self._rng.choice(kinds).item()
            self._version += 1
            if (self._version + 1) % TICKS == 0:
                kind = "atomic_reloads"
            getattr(self, kind)()
            # A change that was lost is found here, before a later one can hide it.
            faults, _ = self._ledger.faults_of(self._every_row, ALL, self._version // TICKS)
            self._ledger.count(OWNER, **faults)
            if kind != "migrations":
                self._ledger.count(OWNER, **{kind: 1})

    def migrations(self):
        before = self.store.placement("wide")
        self.store.rebalance()
        self._ledger.count(OWNER, migrations=(self.store.placement("wide") != before).any())

    def updates(self):
        """Two threads write into the same pages, while a third moves them."""
        table, ids = self._rng.integers(len(SHAPES)), self._some_ids(800)

        def update(ids):
            self._ledger.begun[table, ids] = self._version
            self.store.update(TABLES[table], ids, rows_of(TABLES[table], ids, self._version))
            self._ledger.done[table, ids] = self._version

        with ThreadPoolExecutor(2) as pool:
            updating = pool.map(update, np.split(ids, 2))
            self.migrations()
            list(updating)

    def upserts(self):
        ids = self._some_ids(800)
        self._ledger.begun[-1, ids] = self._version
        self.store.upsert(KEYED, KEYS[ids], keyed_rows(ids, self._version))
        self._ledger.done[-1, ids] = self._version
        self._ledger.flips[ids] += self._ledger.flips[ids] % 2

    def deletes(self):
        ids = self._some_ids(400)
        self._ledger.flips[ids] |= 1
        self.store.delete(KEYED, KEYS[ids])
        self._ledger.done[-1, ids] = self._version  # so a row that is still there is stale

    def resizes(self):
        share = self._setting.percent * self._rng.uniform(1 / 6, 1.5)
        self.store.resize(self._rng.choice(["dram", "near"]).item(), f"{share:.1f}%")

    def atomic_reloads(self):
        self._next_model()
        self.store.reload(self._source())
        self._loaded()

    def streamed_reloads(self):
        self.store.reload(self._source(), atomic=False)
        self._loaded()

    def _some_ids(self, count):
        return self._rng.choice(ROWS, count, replace=False)

    def _next_model(self):
        self._version += TICKS - self._version % TICKS

    def _every_row(self):
        return {table: self.store.gather(table, given(table, ALL)) for table in TABLES}

    def _source(self):
        if self._setting.last_tier != "in place":
            return self._tables()
        with ts.Store(self._tables(), [ts.Tier("dram")], "static") as store:
            store.save(path := os.path.join(self._setting.folder, "save"))
        return path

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
        # It is full, so each new key takes a row that another has just given up.
        tables[KEYED] = ts.Table(
            keyed_rows(order, self._version), keys=KEYS[order], page_rows=4 if model % 3 else 1
        )
        return (
            {"passing": np.ones((99, 4)), **dict(reversed(tables.items()))} if model % 2 else tables
        )

    def _loaded(self):
        self._ledger.done[:] = self._version
        self._ledger.flips += self._ledger.flips % 2


class Supervisor:
    """Kills and stops the others at random, until the first fault or until `least` is met."""

    def __init__(self, setting, least):
        self._setting, self._least, self._ledger = setting, least, Ledger()
        self._rng, self._processes = np.random.default_rng(0), {}

    def run(self):
        readers = self._setting.readers
        try:
            for number in [*range(readers), OWNER] if self._setting.name else [OWNER]:
                self._start(number)
            while not self._has_failed() and not self._has_enough():
                # By changes and not by time, so that a slow machine gets as far between mishaps.
                self._wait_for_changes(self._rng.integers(12))
                time.sleep(self._rng.exponential(0.01))
                if self._setting.name:  # a private store dies with its readers
                    mishap = self._rng.choice(MISHAPS, p=[0.6, 0.3, 0.1]).item()
                    getattr(self, mishap)(int(self._rng.integers(readers)))
                    self._ledger.count(SUPERVISOR, **{mishap: 1})
            # Every reader finds the last owner by itself.
            seen_models = self._ledger.seen_models[:readers]
            self._wait(lambda: seen_models.min() >= self._ledger.first_model[0])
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
        setting, ledger, rng = self._setting, self._ledger, self._rng.spawn(1)[0]

        def die(thread):
            traceback.print_exception(thread.exc_value)
            os._exit(1)

        def work():
            sys.setswitchinterval(1e-4)  # or the writers would spend the run waiting for the GIL
            threading.excepthook = die
            if number != OWNER:
                ledger.seen_models[number] = 0
                store = ts.Store.attach(setting.name, timeout_seconds=120, threads=1 + number % 2)
                return read(store, setting.ids_per_call, ledger, number, rng)
            owner = Owner(setting, ledger, rng)
            for each, own_rng in enumerate([] if setting.name else rng.spawn(THREADS)):
                arguments = owner.store, setting.ids_per_call, ledger, each, own_rng
                threading.Thread(target=read, args=arguments, daemon=True).start()
            owner.run()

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


def load_compiled_code(setting):
    """Once, here, so that each forked process is at work within milliseconds."""
    owner = Owner(setting, Ledger(), np.random.default_rng(0))
    with owner.store, ts.Store.attach(setting.name) if setting.name else owner.store as store:
        for kind in setting.changes:
            store.lookup_batch(ALL[:4], np.arange(5), tables=TABLES)
            getattr(owner, kind)()


def main(name, last_tier, folder, rows):
    """Print the counts and the faults of one run. An empty name makes the store private."""
    setting = Setting(name or None, last_tier, folder)
    if last_tier == "large file":
        injected.track_few_pages(pytest.MonkeyPatch())
    load_compiled_code(setting)
    least = {"rows": int(rows)} | dict.fromkeys(setting.changes, 15) | {"migrations": 50}
    if name:
        least |= dict.fromkeys(MISHAPS, 10) | {"stopped_readers": 3}
    if last_tier != "memory":  # each change waits for the disk
        least = {kind: count // 3 for kind, count in least.items()} | {"rows": int(rows)}
    print(json.dumps(Supervisor(setting, least).run()))
