"""A generated language model with a large fp8 n-gram table, on flash and resident.

    python -m benches.inference_ngrams [--size 8GB] [--dram 5%] [--folder FOLDER] [--json FILE]

The model is a small Llama with random weights. As in DeepSeek's Engram, each token's 2-gram and
3-gram are hashed eight ways into the table, and the rows are added to the second layer's input.
The text is real: Python's language reference. The store first learns from half of it, and each
timed call reads a passage of the other half that no call has read. Decoding is fed the text's own
next word. The resident table is a torch tensor. A table that is already in the folder is reused.
"""

import argparse
import re
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

import tierstore as ts
from benches.common import format_table, hardware_line, take_turns, write_json
from examples.language_model import sentences
from tierstore._base.formats import FP8
from tierstore._base.sizes import parse_size
from tierstore.torch import tier

DIM, HASHES, WORDS = 256, 8, 32_000
PROMPT, STEPS = 256, 8
MULTIPLIERS = (
    torch.randint(1 << 45, (3, 2 * HASHES), generator=torch.Generator().manual_seed(0)) | 1
)
MULTIPLIERS[0, :HASHES] = 0  # these hash two words, and the others three


def write_table(path: Path, rows: int) -> None:
    """Write packed rows. Their values repeat, and their scales do not."""
    rng = np.random.default_rng(0)
    block = FP8.encode(rng.standard_normal((1 << 16, DIM), np.float32))[0][:, :DIM]
    unfinished = path.with_suffix(".part")
    with unfinished.open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (rows, FP8.row_bytes(DIM))}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, rows, len(block)):
            values = block[: rows - start]
            file.write(FP8.assemble(values, rng.random((len(values), 1)) / 448))
    unfinished.rename(path)


def hashed(words: Tensor, rows: int) -> Tensor:
    """Return the rows of each word after the first two, which are its context."""
    a, b, c = (words.unfold(0, 3, 1).unsqueeze(-1) * MULTIPLIERS).unbind(1)
    return (a ^ b ^ c) % rows


class ResidentTable(nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.rows = torch.from_numpy(np.load(path))

    def forward(self, ids: Tensor) -> Tensor:
        rows = nn.functional.embedding(ids, self.rows)
        values, scales = rows[..., :DIM], rows[..., DIM:].contiguous()
        return values.view(torch.float8_e4m3fn).float() * scales.view(torch.float32)


class Model(nn.Module):
    def __init__(self, rows: int, width: int, layers: int) -> None:
        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=WORDS,
            hidden_size=width,
            intermediate_size=8 * width // 3,
            num_hidden_layers=layers,
            num_attention_heads=width // 64,
        )
        self.llama = transformers.LlamaForCausalLM(config)
        self.ngrams = nn.Embedding(rows, DIM, device="meta")
        self.mix = nn.Linear(2 * HASHES * DIM, width)

    def forward(self, words: Tensor, cache: Any, table: nn.Module, prefetch: bool) -> Tensor:
        ids = hashed(words, self.ngrams.num_embeddings)
        if prefetch:  # the first layer runs while the rows are read
            table.weight.prefetch(ids)

        def add_rows(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return inputs[0] + self.mix(table(ids).flatten(1)), *inputs[1:]

        with self.llama.model.layers[1].register_forward_pre_hook(add_rows):
            return self.llama(words[None, 2:], cache=cache, logits_to_keep=1).logits


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="8GB", help="of the table")
    parser.add_argument("--dram", default="5%")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--folder", type=Path, help="on flash; default: a temporary one in /var/tmp"
    )
    parser.add_argument("--json", metavar="FILE")
    args = parser.parse_args(argv)
    print(f"Measured on {hardware_line()}")
    rows = parse_size("--size", args.size) // FP8.row_bytes(DIM)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary, torch.inference_mode():
        path = (args.folder or Path(temporary)) / f"ngrams-{rows}.npy"
        if not path.exists():
            write_table(path, rows)
        results = measure(args, path, rows)
    headers = ["", "prefill tokens/s", "of resident", "decode tokens/s", "of resident"]
    print(format_table(headers, [[name, *row.values()] for name, row in results.items()]))
    if args.json:
        write_json(args.json, {"settings": vars(args) | {"folder": None}, "results": results})


def measure(args: argparse.Namespace, path: Path, rows: int) -> dict[str, dict[str, float]]:
    text = re.findall(r"\w+|[^\w\s]", " ".join(sentences()))
    history, new = torch.tensor([zlib.crc32(word.encode()) % WORDS for word in text]).chunk(2)
    torch.manual_seed(0)
    model = Model(rows, args.width, args.layers).eval()
    table = ts.Table.from_packed(np.load(path, "r"), dim=DIM, dtype="fp8", layout="torch")
    tiers = [ts.Tier("dram", args.dram), ts.Tier("flash", in_place=True, direct=True)]
    with tier(model, include="ngrams", store=ts.Store({"ngrams": table}, tiers)) as store:
        for passage in history.split(4096):
            model.ngrams(hashed(passage, rows))
            store.rebalance()
        in_dram = (store.placement("ngrams")[hashed(new, rows)] == 0).mean()
        dense = sum(parameter.numel() for parameter in model.parameters())
        print(
            f"{dense / 1e6:.0f}M other parameters; {in_dram:.0%} of the new lookups are in DRAM\n"
        )
        ways = {
            "resident": (ResidentTable(path), False),
            "flash": (model.ngrams, False),
            "flash, prefetch": (model.ngrams, True),
        }
        first, *others = (model(history[:34], None, *way) for way in ways.values())
        torch.testing.assert_close(others, [first] * 2, atol=0, rtol=0)

        prompts = iter(new[: len(new) // 2].unfold(0, PROMPT + 2, PROMPT))
        steps = iter(new[len(new) // 2 :].unfold(0, 3, 1))
        prefill = take_turns(
            {name: lambda words, way=way: model(words, None, *way) for name, way in ways.items()},
            lambda _: next(prompts),
            rounds=args.rounds,
        )
        cache = transformers.DynamicCache()
        model(history[: PROMPT + 2], cache, *ways["resident"])

        def step(words: Tensor, way: tuple[nn.Module, bool]) -> None:
            model(words, cache, *way)
            cache.crop(-1)  # so that every step has the same context to attend to

        decode = take_turns(
            {name: lambda words, way=way: step(words, way) for name, way in ways.items()},
            lambda _: next(steps),
            rounds=STEPS * args.rounds,
        )
    return {
        name: {
            "prefill_tokens_per_second": PROMPT / prefill[name],
            "prefill_ratio": prefill["resident"] / prefill[name],
            "decode_tokens_per_second": 1 / decode[name],
            "decode_ratio": decode["resident"] / decode[name],
        }
        for name in ways
    }


if __name__ == "__main__":
    main()
