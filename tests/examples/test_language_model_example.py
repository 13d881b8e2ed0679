"""The language-model example and its benchmarks, on a small model that is published to a folder."""

import sys

import numpy as np
import pytest

from tests.processes import run
from tests.support import need

hf, example = need("transformers"), need("examples.language_model")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    words = " ".join(example.sentences()[:200]).lower().split()
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    hf.BertTokenizer({token: at for at, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    hf.BertModel(hf.BertConfig(vocab_size=5000, hidden_size=64, **sizes)).save_pretrained(folder)
    return str(folder)


def test_the_example_finds_its_query_and_equals_stock(published, capsys):
    query = example.sentences()[7]
    example.main(["--model", published, "--sentences", "40", "--query", query, "--check"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == f"1.00  {query}"
    assert lines[-2:] == [
        "2.0% of embeddings.word_embeddings is in DRAM",
        "largest difference from the stock model: 0",
    ]


def test_the_example_names_a_text_that_it_cannot_read(published, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        example.main(["--model", published, "--text", str(tmp_path / "absent.txt")])
    assert "absent.txt" in capsys.readouterr().err


def test_the_ngram_benchmark_writes_a_checkpoint_that_transformers_loads(published, tmp_path):
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "reference.txt").write_text(" ".join(example.sentences()[:200]))
    sizes = "--rows", 1000, "--history", 100, "--new", 100, "--rounds", 0
    text = "--text", tmp_path / "text", "--tokenizer", published
    run(sys.executable, "-m", "benches.inference_ngrams", tmp_path, *text, *sizes)
    model, info = hf.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    table = model.model.layers[0].ple.ple_embedding.ngram_embedding
    assert table(need("torch").from_numpy(np.load(tmp_path / "ids.npz")["new"])).isfinite().all()
