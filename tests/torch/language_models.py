"""Small random language models whose tables are the large ones of their published relatives."""

import json

import torch
import transformers

IDS = torch.tensor([[5, 31, 14, 15, 9, 26], [3, 58, 9, 7, 9, 32]])
DECODER = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GEMMA = DECODER | {
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 4,
    "num_kv_shared_layers": 0,
    "layer_types": ["sliding_attention", "full_attention"],
}
GEMMA_3N = GEMMA | {
    "laurel_rank": 4,
    "altup_num_inputs": 2,
    "activation_sparsity_pattern": [0.0, 0.0],
}
QWEN = DECODER | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "moe_intermediate_size": 8,
    "num_experts": 2,
    "shared_expert_intermediate_size": 8,
    "num_experts_per_tok": 1,
    "hc_lowrank": 4,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "ple_embed_dim": 128,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 12,
    "make_ngram_vocab_size_divisible_by": 12,
}
# For each: its class, its settings, and its large table.
FAMILIES = {
    "qwen": ("Qwen4ExpForCausalLM", QWEN, "model.layers.0.ple.ple_embedding.ngram_embedding"),
    "gemma 3n": ("Gemma3nForCausalLM", GEMMA_3N, "model.embed_tokens_per_layer"),
    "gemma 4": (
        "Gemma4ForCausalLM",
        GEMMA | {"global_head_dim": 8},
        "model.embed_tokens_per_layer",
    ),
    "llama": ("LlamaForCausalLM", DECODER, "model.embed_tokens"),
}
FAMILIES["qwen in fp8"] = FAMILIES["qwen"]


def publish(family, folder, **settings):
    """Write a model to a folder in bf16, in several files, and return its table's name."""
    name, defaults, table = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind._from_config(kind.config_class(**defaults | settings), dtype=torch.bfloat16)
    rows = model.get_submodule(table).weight.data.uniform_(-1, 1)
    if "fp8" in family:
        module = transformers.integrations.FP8Embedding(*rows.shape)
        module.weight.data, module.weight_scale.data = (
            (rows * 400).to(module.weight.dtype),
            torch.tensor([0.0025]),
        )
        model.set_submodule(table, module)
    model.save_pretrained(folder, max_shard_size=max(rows.nbytes // 3, 8000))
    if "fp8" in family:
        dense = [
            n
            for n, m in model.named_modules()
            if isinstance(m, torch.nn.Linear) or n.endswith(".experts")
        ]
        config = json.loads((folder / "config.json").read_text())
        del config["architectures"]  # as in one that was not written by save_pretrained
        config["quantization_config"] = {
            "quant_method": "fp8",
            "modules_to_convert": ["ngram_embedding"],
            "modules_to_not_convert": dense,
        }
        (folder / "config.json").write_text(json.dumps(config))
    return table


@torch.inference_mode()
def answers(model):
    """Return a model's first output and, if it can generate, its next tokens."""
    inputs = {"decoder_input_ids": IDS[:, :4]} if model.config.is_encoder_decoder else {}
    found = [model(IDS, **inputs)[0]]
    if model.can_generate():
        mask = torch.ones_like(IDS)
        found.append(model.generate(IDS, attention_mask=mask, max_new_tokens=4, num_beams=2))
    return found
