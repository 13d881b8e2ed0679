"""A torch model in worker processes on one shared store: its speed, its rollouts and its memory.

    python -m benches.workers speed rollouts [--size 256MiB] [--folder FOLDER]
    python -m benches.workers memory --size 2GiB

Traffic is generated. The owner is ``tierstore share``, with a DRAM tier over the save itself. The
folder keeps the models for further runs, and needs three times the size on a real disk.
"""

import argparse
import contextlib
import functools
import mmap
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import tierstore as ts
from benches.common import format_table, hardware_line, skewed_ids, take_turns
from tierstore._base.sizes import MIB, parse_size
from tierstore.torch import attach, save, tier

WORKERS, TABLES, DIM, BAG, ROLLOUTS = 4, 4, 64, 20, 20
DRAM, NARROW_ROWS, LOOKUPS = "2%", 2000, 2_000_000
NAME = f"benchmark-{os.getpid()}"
FORK = multiprocessing.get_context("fork")  # as gunicorn's --preload does
_MAPPING = re.compile(
    r"(?ms)^(?:\S+ ){5} *(/.*?)$.*?Rss: +(\d+).*?Pss: +(\d+).*?^Anonymous: +(\d+)"
)
Line = tuple[str, float | str, str]
"""What was measured, the figure, and its target."""


class Ranker(nn.Module):
    """Pools a bag from each table, and scores the result with two layers."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, DIM, mode="sum") for _ in range(TABLES))
        self.top = nn.Sequential(nn.Linear(TABLES * DIM, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, ids: Sequence[Tensor]) -> Tensor:
        return self.top(torch.cat([bag(own) for bag, own in zip(self.bags, ids, strict=True)], 1))


class Files:
    """Two versions of the model as saves, and the first one's tables as one file of rows."""

    def __init__(self, folder: Path, size_bytes: int) -> None:
        self.rows = size_bytes // (TABLES * DIM * 4)
        self.build = functools.partial(Ranker, self.rows)
        self.saves = [folder / f"{self.rows}-{version}.tierstore" for version in (0, 1)]
        self.matrix, self.served = folder / f"{self.rows}.rows", folder / "model.tierstore"
        if not self.matrix.exists():
            for path in reversed(self.saves):
                model = self.build()
                weights = [bag.weight.detach().numpy() for bag in model.bags]
                with tier(model.eval()):
                    save(model, path)
            with self.matrix.open("wb") as file:
                for table in weights:
                    table.tofile(file)
                os.fsync(file.fileno())

    def put_in_place(self, version: int) -> None:
        """Rename a version over the file that the owner loads."""
        (draft := self.served.with_suffix(".next")).symlink_to(self.saves[version % 2].name)
        draft.replace(self.served)

    def new_ids(self, rng: np.random.Generator, batch: int, narrow: bool = True) -> list[Tensor]:
        """Return skewed ids, of all rows or of a few that are scattered over each table."""
        count = TABLES * batch * BAG
        ids = skewed_ids(rng, NARROW_ROWS if narrow else self.rows, count)
        ids *= self.rows // NARROW_ROWS if narrow else 1
        return list(torch.from_numpy(ids.reshape(TABLES, batch, BAG)))

    def on_a_mapping(self) -> nn.Module:
        """Return the plain model, with its tables in a mapping that is advised to be random."""
        with self.matrix.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        mapping.madvise(mmap.MADV_RANDOM)
        model, tables = Ranker(1), torch.frombuffer(mapping, dtype=torch.float32)
        for bag, rows in zip(model.bags, tables.view(TABLES, -1, DIM), strict=True):
            bag.weight = nn.Parameter(rows)
        return model.eval().requires_grad_(False)


@contextlib.contextmanager
def owning(files: Files, *tiers: str) -> Iterator[subprocess.Popen[bytes]]:
    """Yield the owner, once it is ready."""
    files.put_in_place(0)
    command = [sys.executable, "-m", "tierstore", "share", files.served, "--name", NAME]
    command += [f"--tier={each}" for each in tiers or (f"dram={DRAM}", "flash=direct")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as owner:
        try:
            assert owner.stdout and owner.stdout.readline(), "the owner did not start"
            yield owner
        finally:
            owner.terminate()


def memory_mib(pids: Sequence[int], mapped_rows: Path | None = None) -> float:
    """Return what some processes take together: their own memory, /dev/shm, and mapped files.

    PSS would leave out unmapped shared memory, and share libraries with other programs.
    """
    own_kib, files_kib = 0, dict[object, int]()
    for pid in pids:
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
        own_kib += int(re.findall(r"Pss_Anon: +(\d+)", text)[0])
        mapped = dict[str, int]()
        for path, rss, pss, copied in _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_text()):
            if mapped_rows and path == str(mapped_rows.resolve()):
                own_kib += int(pss)
            elif not path.startswith("/dev/shm/"):
                mapped[path] = mapped.get(path, 0) + int(rss) - int(copied)
        files_kib |= {path: max(kib, files_kib.get(path, 0)) for path, kib in mapped.items()}
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(link).startswith("/dev/shm/"):
                    files_kib[link.stat().st_ino] = link.stat().st_blocks // 2
    return (own_kib + sum(files_kib.values())) * 1024 / MIB


def speed(files: Files) -> list[Line]:
    """Take turns between a served model and plain tiered ones, all with every row in DRAM."""
    rng = np.random.default_rng(0)
    with owning(files, "dram"), attach(files.build, NAME) as served:
        private, attached = files.build().eval(), files.build().eval()
        tier(private, checkpoint=files.served, tiers=[ts.Tier("dram")])
        attached.top = private.top
        tier(attached, store=ts.Store.attach(NAME))
        contenders = {"served": served, "attached": attached, "private": private}
        for model in (private, attached):
            model.requires_grad_(False)
        seconds = take_turns(
            contenders, lambda _: files.new_ids(rng, 1, False), rounds=200, calls=50
        )
    lines: list[Line] = [("a served call at batch 1, us", 1e6 * seconds["served"], "")]
    for store in ("attached", "private"):
        ratio = seconds[store] / seconds["served"]
        lines.append((f"served / a tiered model, {store} store", f"{ratio:.3f}", ">= 0.97"))
    return lines


def rollouts(files: Files) -> list[Line]:
    """Roll out again and again while one worker calls without a pause, at batch 1.

    A rollout lasts from the SIGHUP until the old model is freed. The usual p99 is of the rests.
    """
    stop, (ours, theirs) = FORK.Event(), FORK.Pipe()

    def call() -> None:
        served, rng = attach(files.build, NAME), np.random.default_rng(0)
        times, count = np.ones((4_000_000, 2)), 0  # written now, so that memory is flat
        while not stop.is_set():
            ids, began = files.new_ids(rng, 1), time.monotonic()
            served(ids)
            times[count], count = (began, time.monotonic()), count + 1
        theirs.send((times[:count], served.errors))

    spans, memory = [], []
    with owning(files) as owner:
        (worker := FORK.Process(target=call, daemon=True)).start()
        with ts.Store.attach(NAME) as watched:
            while watched.stats().epochs < 5:
                time.sleep(0.2)
            first = time.monotonic()
            for turn in range(1, ROLLOUTS + 1):
                time.sleep(1)
                files.put_in_place(turn)
                began = time.monotonic()
                owner.send_signal(signal.SIGHUP)
                while (
                    (s := watched.stats()).generation < turn
                    or s.processes < 3
                    or s.outdated_processes
                ):
                    time.sleep(0.1)
                time.sleep(0.1)
                spans.append((began, time.monotonic()))
                memory.append(memory_mib([owner.pid, worker.pid or 0]))
        stop.set()
        times, errors = ours.recv()
    assert not errors
    began, ended = times[times[:, 0] > first].T
    is_during = np.any([(ended > start) & (began < end) for start, end in spans], axis=0)
    usual, during = (1e6 * (ended - began)[each] for each in (~is_during, is_during))
    return [
        ("a rollout, seconds", float(np.median(np.diff(spans))), ""),
        ("usual p99, us", np.percentile(usual, 99), ""),
        ("p99 in rollouts / usual", np.percentile(during, 99) / np.percentile(usual, 99), "<= 2"),
        ("usual slowest call, ms", usual.max() / 1e3, ""),
        ("slowest call in rollouts, ms", during.max() / 1e3, ""),
        *((f"MiB after rollout {turn}", memory[turn - 1], "flat") for turn in (1, 5, 10, ROLLOUTS)),
    ]


def memory(files: Files) -> list[Line]:
    """Give the whole service's memory after the same calls, on a store and on a mapping."""

    def serve(model: Callable[..., Any], narrow: bool, others: list[int]) -> float:
        turn = FORK.Barrier(WORKERS + 1)

        def work(seed: int) -> None:
            rng = np.random.default_rng(seed)
            for _ in range(LOOKUPS // (WORKERS * TABLES * 16 * BAG)):
                model(files.new_ids(rng, 16, narrow))
            turn.wait(), turn.wait()

        workers = [FORK.Process(target=work, args=[n], daemon=True) for n in range(WORKERS)]
        for worker in workers:
            worker.start()
        turn.wait()
        total = memory_mib([os.getpid(), *others, *(w.pid or 0 for w in workers)], files.matrix)
        turn.wait()
        for worker in workers:
            worker.join()
        return total

    lines: list[Line] = []
    traffic = {"narrow": True, "wide": False}
    for label, narrow in traffic.items():  # first, since nothing of a store is loaded yet
        lines.append((f"MiB, mapping, {label}", serve(files.on_a_mapping(), narrow, []), ""))
    for label, narrow in traffic.items():
        with owning(files) as owner, attach(files.build, NAME) as served:
            lines.append((f"MiB, tierstore, {label}", serve(served, narrow, [owner.pid]), ""))
    return lines


def main() -> None:
    """Run the benchmark and print its tables."""
    parts = {part.__name__: part for part in (memory, speed, rollouts)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--size", default="256MiB", help="of all rows")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"Measured on {hardware_line()}\n{TABLES} tables of fp32 x {DIM}, {options.size} in all")

    size_bytes = parse_size("--size", options.size)

    def run(folder: Path, part: str | None) -> None:
        files = Files(folder, size_bytes)
        if part is not None:
            print(format_table(["what", "figure", "target"], parts[part](files)), end="\n\n")

    with tempfile.TemporaryDirectory(dir=".") as scratch:
        # Each in a child, so that neither making the files nor one part counts in another's memory.
        for part in (None, *options.parts):
            (
                child := FORK.Process(target=run, args=(options.folder or Path(scratch), part))
            ).start()
            child.join()
            if child.exitcode:
                sys.exit(1)


if __name__ == "__main__":
    main()
