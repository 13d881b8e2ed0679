"""Sentence search with a published model whose token table stays on flash.

    pip install ".[transformers]"
    python examples/language_model.py --query "Wie fängt man eine Ausnahme ab?" --check

transformers loads the dense layers. The token table is read from the model's own file, with the
hottest rows in DRAM. The default text is the language reference that comes with Python.
"""

import argparse
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import tierstore as ts
from tierstore.torch import from_pretrained, store_of

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
Batch = Mapping[str, Tensor]


def load(name: str, dram: str = "2%") -> nn.Module:
    """Load a model of BERT's kind, with `dram` of its token table in memory."""
    return from_pretrained(transformers.AutoModel, name, dram=dram, include="*word_embeddings")


def sentences(text: str | None = None) -> list[str]:
    """Return the distinct sentences of a text, in order."""
    found = re.split(r"(?<=[.!?])\s+|\n\n", " ".join(topics.values()) if text is None else text)
    words = (sentence.split() for sentence in found)
    return list(dict.fromkeys(" ".join(each) for each in words if 4 <= len(each) <= 60))


def batches(tokenizer: Any, texts: Sequence[str], size: int) -> Iterator[Batch]:
    for start in range(0, len(texts), size):
        part = list(texts[start : start + size])
        yield tokenizer(part, padding=True, truncation=True, max_length=128, return_tensors="pt")


@torch.inference_mode()
def embed(model: nn.Module, batch: Batch) -> Tensor:
    """Return the mean of each sentence's token vectors, at unit length."""
    vectors = model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)
    return nn.functional.normalize(vectors.sum(1))


def embed_all(model: nn.Module, stream: Iterable[Batch]) -> Tensor:
    """Embed batches, while the rows of the next are read from flash."""
    table = model.get_input_embeddings().weight
    pipeline = ts.Pipeline(
        lambda batch: batch,
        lambda batch: embed(model, batch),
        depth=1,
        prefetch=lambda batch: table.prefetch(batch["input_ids"]),
    )
    return torch.cat(list(pipeline.map(stream)))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default=MODEL, help="a name on the Hugging Face hub, or a folder"
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file to search")
    parser.add_argument("--query", default="Wie fängt man eine Ausnahme ab?")
    parser.add_argument("--sentences", type=int, default=512, help="the most to search")
    parser.add_argument("--batch", type=int, default=16, help="sentences in a batch")
    parser.add_argument("--dram", default="2%", help="a size, or a share of the token table")
    parser.add_argument("--check", action="store_true", help="compare with the stock model")
    args = parser.parse_args(argv)
    if min(args.sentences, args.batch) < 1:
        parser.error("--sentences and --batch must be at least 1")
    try:
        texts = sentences(args.text and args.text.read_text("utf-8"))[: args.sentences]
        if not texts:
            raise ValueError(f"{args.text} has no sentence of 4 to 60 words")
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = load(args.model, args.dram)
    except (OSError, ValueError, ts.TierStoreError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from error

    with store_of(model) as store:
        start = time.perf_counter()
        vectors = embed_all(model, batches(tokenizer, texts, args.batch))
        seconds = time.perf_counter() - start
        scores = vectors @ embed(model, next(batches(tokenizer, [args.query], 1)))[0]
        for score, index in zip(*scores.topk(min(3, len(texts))), strict=True):
            print(f"{score:.2f}  {texts[index]}")
        print(f"{len(texts) / seconds:,.0f} sentences a second (measured)")
        for table in store.tables:
            print(f"{(store.placement(table) == 0).mean():.1%} of {table} is in DRAM")
    if args.check:
        stock = transformers.AutoModel.from_pretrained(args.model).eval()
        expected = torch.cat([embed(stock, b) for b in batches(tokenizer, texts, args.batch)])
        print(f"largest difference from the stock model: {(vectors - expected).abs().max():g}")


if __name__ == "__main__":
    main()
