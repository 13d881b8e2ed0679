"""What one call of a module costs at batch 1, tiered beside stock.

    python -m benches.inference_modules [--json FILE]

Tables have 100,000 rows of dimension 64, a tenth of them in DRAM and the rest in an emulated tier.
Contenders take turns on fresh uniform ids.
"""

import argparse
import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn import quantized

import tierstore as ts
from benches.common import format_table, hardware_line, take_turns, write_json
from tierstore.torch import tier

DIM, IDS, TABLES = 64, 20, 8


class ScaledEmbedding(nn.Embedding):
    """A subclass, as Gemma and BART have."""

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * 8.0


def cases(rows: int) -> Iterator[tuple[str, nn.Module, Callable[[], tuple[Any, ...]]]]:
    """Yield a name, a stock module, and what draws the arguments of a call."""

    def ids() -> tuple[Tensor]:
        return (torch.randint(rows, (IDS,)),)

    def bag() -> tuple[Tensor, Tensor]:
        return *ids(), torch.zeros(1, dtype=torch.int64)

    def quantise(module: nn.Module, kind: Any) -> nn.Module:
        module.qconfig = torch.ao.quantization.float_qparams_weight_only_qconfig
        return kind.from_float(module)

    yield "Embedding", nn.Embedding(rows, DIM), ids
    yield "Embedding subclass", ScaledEmbedding(rows, DIM), ids
    yield "EmbeddingBag", nn.EmbeddingBag(rows, DIM, mode="sum"), bag
    yield "int8 Embedding", quantise(nn.Embedding(rows, DIM), quantized.Embedding), ids
    summing = nn.EmbeddingBag(rows, DIM, mode="sum", include_last_offset=True)
    yield (
        "int8 EmbeddingBag",
        quantise(summing, quantized.EmbeddingBag),
        lambda: (*ids(), torch.tensor([0, IDS])),
    )
    import torchrec

    names = [f"t{table}" for table in range(TABLES)]
    configs = [torchrec.EmbeddingBagConfig(rows, DIM, n, feature_names=[n]) for n in names]

    def features() -> tuple[Any]:
        values, offsets = torch.randint(rows, (TABLES * IDS,)), torch.arange(TABLES + 1) * IDS
        return (torchrec.KeyedJaggedTensor(names, values, offsets=offsets),)

    yield f"EmbeddingBagCollection of {TABLES}", torchrec.EmbeddingBagCollection(configs), features


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", metavar="FILE")
    args = parser.parse_args(argv)
    warnings.simplefilter("ignore")  # torch.ao's deprecations
    print(f"Measured on {hardware_line()}\n")
    results = []
    for name, stock, draw in cases(args.rows):
        tiered = copy.deepcopy(stock.eval())
        tiers = [ts.Tier("dram", "10%"), ts.Tier("cxl", emulated=True)]
        with tier(tiered, tiers=tiers), torch.inference_mode():
            seconds = take_turns(
                {"stock": lambda a, m=stock: m(*a), "tiered": lambda a, m=tiered: m(*a)},
                lambda _, draw=draw: draw(),
                rounds=args.rounds,
                calls=100,
                warmup_calls=10,
            )
        times = {f"{contender}_us": 1e6 * value for contender, value in seconds.items()}
        results.append({"module": name, **times, "speedup": seconds["stock"] / seconds["tiered"]})
    headers = [f"module, {IDS} ids a table", "stock µs", "tiered µs", "speed-up"]
    print(format_table(headers, [list(result.values()) for result in results]))
    if args.json:
        write_json(args.json, {"settings": vars(args), "modules": results})


if __name__ == "__main__":
    main()
