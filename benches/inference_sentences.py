"""A published sentence model with its token table on flash, beside stock: memory and speed.

    python -m benches.inference_sentences [--model NAME] [--dram 2%] [--json FILE]

The store first learns from half of the text. All that is measured uses the other half, each
sentence once. Memory is taken in a forked process for each contender (Linux only), after it has
served: its anonymous and shared memory beyond that of the model with no table, plus the part of the
table that is in the page cache.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import re
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from benches.common import format_table, hardware_line, time_turns, write_json
from examples import language_model as example
from tierstore.torch import store_of

LIBC = ctypes.CDLL(None)


def process_bytes() -> int:
    """Return the memory of this process that no file backs, less what the allocator has spare."""
    LIBC.malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))


def table_in(file: Path) -> range:
    """Return where the largest tensor lies in a safetensors file."""
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        entries = json.loads(stream.read(size)).values()
    spans = [range(*(8 + size + at for at in e["data_offsets"])) for e in entries if "shape" in e]
    return max(spans, key=len)


def cached_bytes(file: Path, span: range) -> int:
    page = os.sysconf("SC_PAGE_SIZE")
    mapping = np.memmap(file, np.uint8, "r")
    flags = np.zeros(-(-len(mapping) // page), np.uint8)
    if LIBC.mincore(mapping.ctypes, ctypes.c_size_t(len(mapping)), flags.ctypes):
        raise OSError(f"cannot tell which pages of {file} are cached")
    return page * int((flags[span.start // page : span.stop // page] & 1).sum())


def drop_cache(file: Path) -> None:
    with file.open("rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load_stock(folder: Path, *, with_table: bool = True) -> nn.Module:
    model = transformers.AutoModel.from_pretrained(folder).eval()
    if not with_table:
        model.set_input_embeddings(nn.Embedding(1, model.get_input_embeddings().embedding_dim))
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # resident, where transformers left it mapped
    return model


def load_tiered(folder: Path, dram: str, history: Sequence[Any]) -> tuple[Any, Any]:
    store = store_of(model := example.load(str(folder), dram))
    for batch in history:
        model.get_input_embeddings()(batch["input_ids"])
    store.rebalance()
    return model, store


def memory(kind: str, folder: Path, dram: str, history: list[Any], served: list[Any]) -> list[int]:
    """Return the process's growth, and the table's bytes in the page cache."""
    file, before = folder / "model.safetensors", process_bytes()
    drop_cache(file)
    if kind.startswith("tiered"):
        model, store = load_tiered(folder, dram, history)
        if kind != "tiered":  # fills every buffer that the store has
            table = model.get_input_embeddings()
            for ids in torch.randperm(table.num_embeddings).split(512):
                table(ids)
            store.rebalance()
    else:
        model = load_stock(folder, with_table=kind == "stock")
        drop_cache(file)  # it no longer needs the file
    for batch in served:
        example.embed(model, batch | {"input_ids": batch["input_ids"] * (kind != "no table")})
    return [process_bytes() - before, cached_bytes(file, table_in(file))]


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def race(models: dict[str, nn.Module], batches: list[Any]) -> dict[str, float]:
    """Give each model the same batches, and compare their times batch by batch."""
    streams, outputs = {n: iter(batches) for n in models}, {n: [] for n in models}
    seconds = time_turns(
        {n: lambda b, n=n: outputs[n].append(example.embed(models[n], b)) for n in models},
        lambda name: next(streams[name]),
        rounds=len(batches) - 1,
    )
    torch.testing.assert_close(outputs["tiered"], outputs["stock"], atol=0, rtol=0)
    return {
        "batch": len(batches[0]["input_ids"]),
        **{f"{name}_ms": 1e3 * statistics.median(times) for name, times in seconds.items()},
        "speed": statistics.median(np.divide(seconds["stock"], seconds["tiered"])),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=example.MODEL)
    parser.add_argument("--dram", default="2%")
    parser.add_argument("--rounds", type=int, default=25, help="at batch 8; four times at batch 1")
    parser.add_argument("--json", metavar="FILE")
    args = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()
    print(f"Measured on {hardware_line()}")
    folder = Path(transformers.utils.cached_file(args.model, "model.safetensors")).parent
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(args.model), example.sentences()
    transformers.AutoConfig.from_pretrained(args.model)  # fetches it into that folder
    old, new = texts[: len(texts) // 2], texts[len(texts) // 2 :]

    def cut(part: list[str], size: int) -> list[Any]:
        return [dict(batch) for batch in example.batches(tokenizer, part, size)]

    history, singles = cut(old, 32), 4 * args.rounds
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a forked child cannot use threads that its parent has
    load_stock(folder, with_table=False)
    before = process_bytes()
    load_tiered(folder, args.dram, history[:1])[1].close()
    code_bytes = process_bytes() - before
    usage = {
        kind: in_child(memory, kind, folder, args.dram, history, cut(new[:4], 1))
        for kind in ("no table", "stock", "tiered", "tiered, every row read")
    }
    table_bytes, base_bytes = len(table_in(folder / "model.safetensors")), usage.pop("no table")[0]
    shares = {kind: (sum(used) - base_bytes) / table_bytes for kind, used in usage.items()}
    cells = [[k, *(size / 1e6 for size in usage[k]), f"{shares[k]:.1%}"] for k in usage]
    print(f"\nThe table is {table_bytes / 1e6:.0f} MB, and the rest {base_bytes / 1e6:.0f} MB.")
    print(f"Loading the compiled kernel takes {code_bytes / 1e6:.0f} MB, once in a process.\n")
    print(format_table(["", "process MB", "page cache MB", "of the table"], cells))

    torch.set_num_threads(threads)
    tiered, store = load_tiered(folder, args.dram, history)
    with store:
        models = {"stock": load_stock(folder), "tiered": tiered}
        speeds = [
            race(models, cut(new[:singles], 1)),
            race(models, cut(new[singles : singles + 8 * args.rounds], 8)),
        ]
    print("\nThe outputs are bit-identical.\n")
    headers = ["batch", "stock ms", "tiered ms", "of stock's speed"]
    print(format_table(headers, [list(speed.values()) for speed in speeds]))
    if args.json:
        write_json(args.json, {"settings": vars(args), "table_in_memory": shares, "speed": speeds})


if __name__ == "__main__":
    main()
