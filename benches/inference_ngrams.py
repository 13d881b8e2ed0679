"""Qwen's n-gram table on flash, served by `from_pretrained` and by three rivals.

    python -m benches.inference_ngrams FOLDER --text FOLDER [--rows 176e6] [--dram 512MiB]

The first run writes a ``qwen4_exp`` checkpoint to FOLDER, and later ones reuse it. Its table has
random FP8 rows of the published width, in 512 parts; its other layers are tiny. The text's files go
through a real tokenizer and the model's own hash. Only the table's module is timed.

The rivals are a mapping advised ``MADV_RANDOM``, the same with ``MADV_WILLNEED`` on each call's
rows first, and tierstore with no DRAM tier. Each is a process in a memory cgroup with the same
limit, which needs privileges; the two mappings share one. Each is first given the rows that are
read most in the earlier files, as many as it can hold. Every timed call reads new text.
"""

import argparse
import contextlib
import json
import mmap
import multiprocessing
import os
import re
import resource
import time
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

import tierstore as ts
from benches.common import format_table, hardware_line, take_turns, write_json
from benches.flash.limited import memory_group
from benches.flash.model import drop_cache
from tierstore._base.sizes import MIB, parse_size
from tierstore.torch import from_pretrained, store_of

DIM, HEADS, PARTS, PROMPT, SCALE = 160, 16, 512, 2048, 0.01
TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"
HEADER_BYTES = 128 << 10
# For each name, a function of ids; and one that counts the disk's reads so far.
Contenders = tuple[dict[str, Callable[[Tensor], Tensor]], Callable[[], int]]


def write_model(folder: Path, rows: int, words: int) -> nn.Module:
    """Write the checkpoint, and return the module that hashes tokens."""
    sizes = ("hidden_size", "head_dim", "linear_key_head_dim", "linear_value_head_dim")
    sizes += ("moe_intermediate_size", "shared_expert_intermediate_size", "hc_lowrank")
    config = transformers.Qwen4ExpTextConfig(
        **dict.fromkeys(sizes, 16),
        vocab_size=words,
        eos_token_id=0,
        num_hidden_layers=1,
        layer_types=["linear_attention"],
        num_experts=2,
        num_experts_per_tok=1,
        ple_layer_ids=[1],
        ple_embed_dim=HEADS * DIM,
        ngram_vocab_size_base=rows // HEADS,
        make_ngram_vocab_size_divisible_by=PARTS,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    rows = model.get_submodule(TABLE).num_embeddings
    model.set_submodule(TABLE, stand_in := nn.Identity())  # so the module around it returns ids
    stand_in.weight = torch.empty(0)
    for module in model.to_empty(device="cpu").modules():
        model._init_weights(module)
    dense = model.state_dict() | {f"{TABLE}.weight_scale": torch.tensor([SCALE]).bfloat16()}
    safetensors.torch.save_file(dense, folder / "dense.safetensors")
    config.quantization_config = {"quant_method": "fp8", "modules_to_convert": ["ngram_embedding"]}
    config.save_pretrained(folder)
    parts = write_table(folder / "table.safetensors", rows // PARTS)
    places = dict.fromkeys(dense, "dense.safetensors") | dict.fromkeys(parts, "table.safetensors")
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return model.get_submodule(TABLE.rpartition(".")[0])


def write_table(path: Path, part_rows: int) -> list[str]:
    """Write the parts, each a window of one random block, and return their keys."""
    size = part_rows * DIM
    block = np.random.default_rng(0).integers(0, 256, size + PARTS, np.uint8) & 0xF7  # no NaN
    entry = {"dtype": "F8_E4M3", "shape": [part_rows, DIM]}
    header = {
        f"{TABLE}.shard_{n}.weight": entry | {"data_offsets": [n * size, (n + 1) * size]}
        for n in range(PARTS)
    }
    with path.open("wb") as file:
        file.write((HEADER_BYTES - 8).to_bytes(8, "little"))
        file.write(json.dumps(header).encode().ljust(HEADER_BYTES - 8))
        for part in range(PARTS):
            file.write(block[part : part + size])
            drop_cache(path)
        file.flush()
        os.fsync(file.fileno())
    return list(header)


def prepare(args: argparse.Namespace) -> None:
    """Write the model, the rows that the earlier text reads most, and the ids of the later text."""
    files = sorted(file for file in args.text.rglob("*") if file.is_file())
    np.random.default_rng(0).shuffle(files)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    hasher = write_model(args.folder, int(args.rows), len(tokenizer))
    hashed, wanted = [], args.history + args.new
    for file in files:
        # Indentation and ruled lines would repeat a few rows, and so flatter every cache.
        text = re.sub(r"(\W)\1{2,}", r"\1", re.sub(r"\s+", " ", file.read_text("utf-8")))
        tokens = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"][:, : 4 * PROMPT]
        hashed.append(hasher(tokens.long(), None).view(-1, HEADS).int().numpy())
        if sum(map(len, hashed)) >= wanted:
            break
    else:
        raise SystemExit(f"{args.text} has {sum(map(len, hashed))} tokens, and {wanted} are needed")
    history, new = np.split(np.concatenate(hashed), [args.history])
    rows, counts = np.unique(history, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    np.savez(args.folder / "ids.npz", hottest=rows[order], new=new)


def mappings(args: argparse.Namespace, join: Callable[[], None]) -> Contenders:
    with (args.folder / "table.safetensors").open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    mapping.madvise(mmap.MADV_RANDOM)
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only buffers
        weight = torch.frombuffer(mapping, dtype=torch.float8_e4m3fn, offset=HEADER_BYTES)
    scale = torch.tensor([SCALE]).bfloat16()

    def look_up(ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, weight.view(-1, DIM)).to(scale.dtype) * scale

    def request_and_look_up(ids: Tensor) -> Tensor:
        for start in (HEADER_BYTES + DIM * ids.unique()).tolist():
            within = start % mmap.PAGESIZE
            mapping.madvise(mmap.MADV_WILLNEED, start - within, within + DIM)
        return look_up(ids)

    hottest = np.load(args.folder / "ids.npz")["hottest"][: int(0.8 * args.limit) // mmap.PAGESIZE]
    join()
    for ids in torch.from_numpy(hottest[::-1].copy()).long().split(PROMPT * HEADS):
        request_and_look_up(ids)
    return (
        {"mapping": look_up, "mapping, MADV_WILLNEED": request_and_look_up},
        lambda: resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512 // mmap.PAGESIZE,
    )


def tierstore(dram_bytes: int, args: argparse.Namespace, join: Callable[[], None]) -> Contenders:
    hottest = np.load(args.folder / "ids.npz")["hottest"][: dram_bytes // DIM].copy()
    join()
    tiers = [ts.Tier("dram", dram_bytes), ts.Tier("flash", in_place=True)][0 if dram_bytes else 1 :]
    model = from_pretrained(
        transformers.AutoModelForCausalLM, args.folder, tiers=tiers, include=TABLE
    )
    table, store = model.get_submodule(TABLE), store_of(model)
    for ids in torch.from_numpy(hottest).split(PROMPT * HEADS) if dram_bytes else ():
        table(ids)
        store.rebalance()
    name = "tierstore" if dram_bytes else "tierstore, no DRAM tier"
    if dram_bytes:
        print(f"{store.stats().tiers['dram'].resident_bytes / MIB:.0f} MiB of rows are in DRAM")
    return {name: table}, lambda: store.stats().tiers["flash"].reads


def serve(build: Callable[..., Contenders], args: Any, group: Path, pipe: Connection) -> None:
    """Time each call that is asked for, where it runs."""
    tables, reads = build(args, lambda: (group / "cgroup.procs").write_text(str(os.getpid())))
    check = torch.arange(0, int(args.rows), int(args.rows) // 1000)
    pipe.send({name: table(check).view(torch.int16).numpy() for name, table in tables.items()})
    while turn := pipe.recv():
        ids, before = torch.from_numpy(turn[1]).long(), reads()
        start = time.perf_counter()
        tables[turn[0]](ids)
        pipe.send((time.perf_counter() - start, reads() - before))


def used_mib(group: Path) -> float:
    file = next(f for n in ("memory.current", "memory.usage_in_bytes") if (f := group / n).exists())
    return int(file.read_text()) / MIB


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, dict[str, float]]:
    drop_cache(args.folder / "table.safetensors")
    children, pipes, groups, checks = [], {}, {}, []
    for number, build in enumerate(
        [mappings, partial(tierstore, 0), partial(tierstore, args.dram)]
    ):
        group = stack.enter_context(memory_group(str(number), args.limit))
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(
            target=serve, args=(build, args, group, theirs)
        )
        child.start()
        theirs.close()
        stack.callback(child.join)
        stack.callback(child.kill)
        children.append((ours, group))
    for pipe, group in children:
        for name, rows in pipe.recv().items():
            pipes[name], groups[name] = pipe, group
            checks.append(rows)
    np.testing.assert_array_equal(checks, [checks[0]] * len(checks))

    def race(make_ids: Callable[[str], Any], rounds: int) -> dict[str, list[tuple[float, int]]]:
        calls: dict[str, list[tuple[float, int]]] = {name: [] for name in pipes}

        def call(name: str, ids: np.ndarray) -> None:
            pipes[name].send((name, ids))
            calls[name].append(pipes[name].recv())

        take_turns({name: partial(call, name) for name in pipes}, make_ids, rounds=rounds)
        return {name: made[1:] for name, made in calls.items()}  # the first round warms up

    for_prompts, for_steps = np.array_split(np.load(args.folder / "ids.npz")["new"], 2)
    prompts = iter(for_prompts[: len(for_prompts) // PROMPT * PROMPT].reshape(-1, 1, PROMPT, HEADS))
    steps = iter(np.random.default_rng(0).permutation(for_steps))
    prefill = race(lambda _: next(prompts), args.rounds)
    decode = {
        batch: race(
            lambda _, b=batch: np.stack([next(steps) for _ in range(b)])[:, None], 8 * args.rounds
        )
        for batch in (1, 32)
    }
    return {
        name: {
            "prompt tokens/s": PROMPT / np.median(prefill[name], 0)[0],
            "reads a token": np.mean(prefill[name], 0)[1] / PROMPT,
            **{f"step at batch {b}, ms": 1e3 * np.median(decode[b][name], 0)[0] for b in decode},
            "memory, MiB": used_mib(groups[name]),
        }
        for name in pipes
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="on flash")
    parser.add_argument("--text", type=Path, help="a folder of UTF-8 files, for the first run")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--rows", type=float, default=176e6, help="Qwen publishes 320e6")
    parser.add_argument("--history", type=int, default=2_000_000, help="earlier tokens")
    parser.add_argument("--new", type=int, default=400_000, help="tokens to time")
    parser.add_argument("--dram", type=partial(parse_size, "--dram"), default="512MiB")
    parser.add_argument("--limit", type=partial(parse_size, "--limit"), default="1GiB")
    parser.add_argument("--rounds", type=int, default=15, help="0 only writes the files")
    parser.add_argument("--json", metavar="FILE")
    args = parser.parse_args()
    torch.set_num_threads(1)  # a forked child cannot use threads that its parent has
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    if not (args.folder / "ids.npz").exists():
        if args.text is None:
            parser.error("the first run needs --text")
        args.folder.mkdir(parents=True, exist_ok=True)
        prepare(args)
    if not args.rounds:
        return
    size = (args.folder / "table.safetensors").stat().st_size
    args.rows = (size - HEADER_BYTES) // DIM
    print(f"Measured on {hardware_line()}\nThe table is {size / 2**30:.1f} GiB")
    transformers.Qwen4ExpForCausalLM  # noqa: B018 - imported once, for all the children
    with contextlib.ExitStack() as stack:
        results = measure(args, stack)
    print(format_table(["", *results["mapping"]], [[n, *r.values()] for n, r in results.items()]))
    if args.json:
        write_json(args.json, {"results": results})


if __name__ == "__main__":
    main()
