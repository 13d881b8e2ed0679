"""Small random language models of many families, tiered, against the same models untouched."""

import copy

import pytest

import tierstore as ts
from tests.support import need

torch, hf = need("torch"), need("transformers")
tier = need("tierstore.torch").tier
nn, same = torch.nn, torch.testing.assert_close
pytestmark = pytest.mark.slow
models = need("tests.torch.language_models")
IDS, answers = models.IDS, models.answers
TIERS = [ts.Tier("dram", "30%"), ts.Tier("cxl", emulated=True)]
SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = SIZES | {"intermediate_size": 16, "max_position_embeddings": 32}
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 8}
BOTH = {"vocab_size": 64, "d_model": 16} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
# For each: its class, its settings, how many tables are tiered, and one of them.
MODELS = {
    "bert": ("BertModel", ENCODER, 3, "embeddings.word_embeddings"),
    "bert, tied": ("BertForMaskedLM", ENCODER, 2, "bert.embeddings.position_embeddings"),
    "roberta": ("RobertaForSequenceClassification", ENCODER, 3, "word_embeddings"),
    "gpt-2, tied": ("GPT2LMHeadModel", SIZES, 1, "transformer.wpe"),
    "opt": ("OPTForCausalLM", SIZES | {"ffn_dim": 16, "tie_word_embeddings": False}, 2, "tokens"),
    "llama": ("LlamaForCausalLM", DECODER, 1, "model.embed_tokens"),
    "qwen 3": ("Qwen3ForCausalLM", DECODER, 1, "model.embed_tokens"),
    "gemma 3": ("Gemma3TextModel", DECODER, 1, "embed_tokens"),
    "gemma 3n, tied": ("Gemma3nForCausalLM", models.GEMMA_3N, 1, "model.embed_tokens_per_layer"),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 2}, 1, "embed_tokens"),
    "qwen 4": ("Qwen4ExpForCausalLM", models.QWEN, 2, "ngram_embedding"),
    "bart": ("BartModel", BOTH | {"scale_embedding": True}, 3, "shared"),
    "bart, tied": ("BartForConditionalGeneration", BOTH, 2, "decoder.embed_positions"),
    "t5": ("T5Model", T5, 3, "shared"),
    "t5, tied": ("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0}, 2, "bias"),
}


@pytest.mark.parametrize("family", MODELS)
def test_a_model_answers_as_before_in_memory_and_from_its_published_form(family, tmp_path):
    name, settings, count, table = MODELS[family]
    kind = getattr(hf, name)
    config = kind.config_class(
        **settings | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    )
    torch.manual_seed(0)
    model = kind(config).eval()
    expected, state = answers(model), copy.deepcopy(model.state_dict())
    model.save_pretrained(tmp_path, max_shard_size="4KB")
    with torch.device("meta"):
        streamed = kind(config).eval()
    for contender, checkpoint in ((model, None), (streamed, tmp_path)):
        with tier(contender, checkpoint=checkpoint, tiers=TIERS) as store:
            assert len(store.tables) == count
            assert any(found.endswith(table) for found in store.tables)
            same(answers(contender), expected, atol=0, rtol=0)
            same(contender.state_dict(), state, atol=0, rtol=0)


def test_a_base_model_loads_from_the_checkpoint_of_one_with_a_head_and_old_names(tmp_path):
    whole = hf.BertForPreTraining(hf.BertConfig(**ENCODER)).eval()
    state = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for key, tensor in whole.state_dict().items()
    }
    torch.save(state, tmp_path / "pytorch_model.bin")
    with torch.device("meta"):
        base = hf.BertModel(whole.config).eval()
    tier(base, checkpoint=tmp_path)
    same(answers(base), answers(whole.bert), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("model.norm.weight"), "missing.*model.norm.weight"),
        (lambda state: state.pop("model.embed_tokens.weight"), "no 'model.embed_tokens.weight'"),
        (lambda state: state.update({"lm_head.scale": torch.ones(1)}), "unexpected.*lm_head.scale"),
        (lambda state: state.update({"lm_head.weight": torch.ones(1)}), "lm_head.weight"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named_and_changes_nothing(change, cause):
    model, other = (hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)).eval() for _ in range(2))
    expected, state = answers(model), other.state_dict()
    change(state)
    with pytest.raises(ts.TierStoreError, match=cause):
        tier(model, checkpoint=state)
    same(answers(model), expected, atol=0, rtol=0)


def test_a_head_that_was_saved_apart_is_untied_as_transformers_does(tmp_path):
    saved = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)).eval()
    saved.lm_head.weight.data[:-1] = saved.model.embed_tokens.weight[:-1]
    saved.save_pretrained(tmp_path)
    with torch.device("meta"):
        config = hf.LlamaConfig(**DECODER, tie_word_embeddings=True)
        model, worker = (hf.LlamaForCausalLM(config).eval().requires_grad_(False) for _ in range(2))
    dense = {key: value for key, value in saved.state_dict().items() if "embed" not in key}
    tier(worker, store=tier(model, checkpoint=tmp_path), checkpoint=dense)
    expected = answers(saved)
    dense["lm_head.weight"].zero_()  # the worker has a copy
    same([answers(model), answers(worker)], [expected] * 2, atol=0, rtol=0)
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_a_checkpoint_leaves_dense_layers_on_their_device(other_device):
    model, saved = (hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)).eval() for _ in range(2))
    model.lm_head.to(other_device)
    tier(model, checkpoint=saved.state_dict())
    assert (model.lm_head.weight.device.type, model.device.type) == (other_device, "cpu")
    same(model.lm_head.weight.cpu(), saved.lm_head.weight)


class SASRec(nn.Module):
    """Self-attentive sequential recommendation, which scores items with their own embeddings."""

    def __init__(self, head):
        super().__init__()
        self.items, self.places = nn.Embedding(64, 16, padding_idx=0), nn.Embedding(8, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        self.kind = head
        if head == "layer":
            self.head = nn.Linear(16, 64, bias=False)
            self.head.weight = self.items.weight
        self.eval()

    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=self.items.weight.device)
        last = self.block(self.items(ids) * 4 + self.places(places))[:, -1]
        if self.kind == "candidates":
            return last @ self.items.weight[IDS[0]].T
        return self.head(last) if self.kind == "layer" else last @ self.items.weight.T


@pytest.mark.parametrize(
    ("head", "exclude", "tables"),
    [
        ("layer", None, ["places"]),
        ("product", "items", ["places"]),
        ("candidates", None, ["items", "places"]),
    ],
)
def test_sasrec_with_a_tied_head(head, exclude, tables):
    model = SASRec(head)
    with torch.inference_mode():
        expected = model(IDS)
        assert list(tier(model, exclude=exclude, tiers=TIERS).tables) == tables
        same(model(IDS), expected)
