"""Published language models, served from their own files, against transformers' own load."""

import copy
import functools
import gc
import secrets
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import tierstore as ts
from tests.processes import run_python
from tests.support import need

torch, hf, peft, _ = map(need, ("torch", "transformers", "peft", "accelerate"))
models, ours = need("tests.torch.language_models"), need("tierstore.torch")
from_pretrained, store_of, tier = ours.from_pretrained, ours.store_of, ours.tier
Auto, answers, IDS = hf.AutoModelForCausalLM, models.answers, models.IDS
identical = functools.partial(torch.testing.assert_close, atol=0, rtol=0)
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A function that gives a family's folder and the name of its table."""

    @functools.cache
    def publish(family):
        folder = tmp_path_factory.mktemp("model")
        return folder, models.publish(family, folder)

    return publish


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("qwen", "qwen in fp8", "gemma 3n", "gemma 4")),
        ("qwen", {"dtype": torch.float32, "device_map": "auto"}),
        ("qwen in fp8", {"dtype": "float32", "device_map": "cpu"}),
        ("gemma 4", {"dtype": torch.float16}),
    ],
)
def test_a_model_gives_the_stock_models_bits(family, options, published):
    folder, table = published(family)
    stock = Auto.from_pretrained(folder, **options)
    model = from_pretrained(Auto, folder, dram="10%", include=table, **options)
    assert (type(model), model.num_parameters()) == (type(stock), stock.num_parameters())
    with store_of(model) as store:
        assert list(store.tables) == [table]
        for _ in range(2):
            identical(answers(model), answers(stock))
            store.rebalance()
        assert store.stats().tiers["flash"].reads > 0


def test_a_model_from_the_hub_gives_the_stock_models_bits():
    kind, name = hf.AutoModelForSeq2SeqLM, "google/flan-t5-small"  # its head is saved untied
    model = from_pretrained(kind, name, include="shared")
    assert list(store_of(model).tables) == ["shared"]
    identical(answers(model), answers(kind.from_pretrained(name)))


@pytest.mark.parametrize("family", ["qwen", "qwen in fp8", "llama"])
def test_a_model_is_saved_even_over_the_folder_that_it_is_served_from(family, published, tmp_path):
    folder, table = published(family)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    model, stock = from_pretrained(Auto, tmp_path, include=table), Auto.from_pretrained(folder)
    for each, place in ((model, tmp_path), (stock, tmp_path / "stock")):
        each.save_pretrained(place)
    identical(answers(model), answers(stock))
    load = need("safetensors.torch").load_file
    saved = {k: v for file in tmp_path.glob("*.safetensors") for k, v in load(file).items()}
    identical(saved, load(tmp_path / "stock" / "model.safetensors"))
    identical(*(Auto.from_pretrained(p).state_dict() for p in (tmp_path, tmp_path / "stock")))


def test_layers_that_accelerate_keeps_on_disk_work_around_a_table(published, tmp_path):
    folder, table = published("qwen in fp8")
    parts = [f"model.{name}" for name, _ in Auto.from_pretrained(folder).model.named_children()]
    devices = dict.fromkeys([*parts, "lm_head"], "cpu") | {"model.layers": "disk"}
    model = from_pretrained(
        Auto, folder, include=table, device_map=devices, offload_folder=tmp_path
    )
    identical(answers(model), answers(Auto.from_pretrained(folder)))


def test_threads_load_at_once_and_leave_transformers_as_it_was(published):
    (folder, table), kinds = published("qwen"), (hf.Qwen4ExpForCausalLM, hf.PreTrainedModel, Auto)
    expected = answers(Auto.from_pretrained(folder))
    before = [dict(vars(kind)) for kind in kinds]
    with ThreadPoolExecutor(3) as pool:
        loaded = list(
            pool.map(
                lambda kind: from_pretrained(kind, folder, include=table), [Auto, kinds[0], Auto]
            )
        )
        identical(list(pool.map(answers, loaded)), [expected] * 3)
    assert ([dict(vars(kind)) for kind in kinds], torch.get_default_dtype()) == (
        before,
        torch.float32,
    )
    assert type(Auto.from_pretrained(folder).get_submodule(table)) is torch.nn.Embedding
    store = weakref.ref(store_of(loaded[0]))
    del loaded
    gc.collect()
    assert store() is None


def test_a_worker_uses_the_owners_store(published):
    (folder, table), name = published("qwen in fp8"), f"test-{secrets.token_hex(4)}"
    owner = from_pretrained(Auto, folder, include=table, share=name)
    with store_of(owner), ts.Store.attach(name) as store:
        worker = from_pretrained(Auto, folder, store=store)
        assert store_of(worker) is store
        identical(answers(worker), answers(Auto.from_pretrained(folder)))


def test_a_store_of_another_version_is_refused(published):
    folder, table = published("llama")
    with pytest.raises(ts.TierStoreError, match="version"):
        from_pretrained(Auto, folder, store=ts.Store({table: torch.full((64, 16), 2.0)}))


OWN_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_model_with_its_own_code_is_served(published, tmp_path, monkeypatch):
    folder, table = published("llama")
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    shutil.copytree(folder, own := tmp_path / "own")
    (own / "own.py").write_text(OWN_CODE)
    classes = '"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}'
    config = (own / "config.json").read_text().replace('"llama"', f'"own", {classes}')
    (own / "config.json").write_text(config)
    model = from_pretrained(Auto, own, include=table, trust_remote_code=True)
    assert (type(model).__name__, list(store_of(model).tables)) == ("OwnModel", [table])
    identical(answers(model), answers(Auto.from_pretrained(folder)))


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (Auto, {}, r"64 MiB or more.*include: \['model.embed_tokens_per_layer'\].*is tied"),
        (Auto, {"include": "model.embed_tokens"}, "tied to 'lm_head.weight'"),
        (Auto, {"include": "ngrams"}, "matches no table"),
        (Auto, {"dram": "lots"}, "lots"),
        (Auto, {"dram": "1MiB", "tiers": [ts.Tier("dram")]}, "only one"),
        (Auto, {"store": "name"}, "Store.attach"),
        ("gemma", {}, "model_class"),
    ],
)
def test_a_mistaken_call_is_named(kind, options, cause, published):
    with pytest.raises(ts.TierStoreError, match=cause):
        from_pretrained(kind, published("gemma 4")[0], **options)


@pytest.mark.parametrize("tier_first", [True, False])
def test_lora_trains_over_a_table_and_is_saved_without_reading_it(tier_first, published, tmp_path):
    folder, _ = published("llama")

    def trained(*steps):
        model = Auto.from_pretrained(folder, dtype=torch.float32)
        for step in steps:
            model = step(model)
        optimiser = torch.optim.SGD(model.parameters(), lr=1)
        model.train()(IDS, labels=IDS).loss.backward()
        optimiser.step()
        return model.eval()

    def adapt(model):
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"])
        )

    steps = [lambda model: tier(model) and model, adapt]
    model, stock = trained(*steps[:: 1 if tier_first else -1]), trained(adapt)
    identical(answers(model), answers(stock))
    store_of(model).close()
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    base = Auto.from_pretrained(folder, dtype=torch.float32)
    identical(answers(peft.PeftModel.from_pretrained(base, tmp_path)), answers(stock))


@pytest.mark.parametrize("with_table", [False, True])
def test_an_adapters_folder_is_served_unless_it_has_its_own_table(with_table, published, tmp_path):
    folder, table = published("llama")
    config = peft.LoraConfig(r=2, target_modules=["embed_tokens"], init_lora_weights=False)
    adapted = peft.get_peft_model(Auto.from_pretrained(folder), config)
    adapted.save_pretrained(tmp_path, save_embedding_layers=with_table)
    load = functools.partial(from_pretrained, Auto, tmp_path, include=table)
    if with_table:
        with pytest.raises(ts.TierStoreError, match=r"cannot be replaced.*exclude"):
            load(ignore_mismatched_sizes=True)
    else:
        identical(answers(load()), answers(Auto.from_pretrained(tmp_path)))


def test_a_state_dict_from_before_an_update_is_not_saved_with_later_rows(published, tmp_path):
    folder, table = published("llama")
    store = tier(model := Auto.from_pretrained(folder))
    state = model.state_dict()
    store.update(table, [3], torch.ones(1, 16))
    with pytest.raises(ts.TierStoreError, match="has changed since"):
        model.save_pretrained(tmp_path, state_dict=state)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mean_resizing", [True, False])
def test_resizing_a_tiered_vocabulary_says_to_resize_first(mean_resizing, published):
    folder, table = published("llama")
    model = from_pretrained(Auto, folder, include=table)
    before, config = answers(model), copy.deepcopy(model.config)
    with pytest.raises(ts.TierStoreError, match="resize first"):
        model.resize_token_embeddings(72, mean_resizing=mean_resizing)
    identical(answers(model), before)
    assert model.config == config


PEAKS = """
import re, sys, torch, transformers
from tests.torch.language_models import answers
from tierstore.torch import from_pretrained

def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

for folder, include in ((sys.argv[1], "*ngram_embedding"), (sys.argv[2], None)):
    model = from_pretrained(transformers.AutoModelForCausalLM, folder, dram="1MiB", include=include)
    answers(model)
    model.save_pretrained(sys.argv[3])
    print(peak_bytes())
"""


def test_no_table_is_in_memory_whole_to_load_to_answer_or_to_save(published, tmp_path):
    models.publish("qwen", tmp_path / "large", ple_embed_dim=2560, ngram_vocab_size_base=40_000)
    table_bytes = 2560 * 2 * 40_000
    peaks = run_python(PEAKS, published("qwen")[0], tmp_path / "large", tmp_path / "saved")
    shutil.rmtree(tmp_path)
    small, large = map(int, peaks.split())
    assert large - small < table_bytes / 4
