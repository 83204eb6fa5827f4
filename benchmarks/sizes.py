"""The configs of real models, so that steps at their sizes need no download."""

import json
from pathlib import Path
from typing import Any

LLAMA: dict[str, Any] = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "rope_theta": 5e5,
}
LLAMA |= {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {"1B": (2048, 8192, 16, 32), "8B": (4096, 14_336, 32, 32), "70B": (8192, 28_672, 80, 64)}

QWEN3_5 = {"vocab_size": 248_320, "max_position_embeddings": 262_144, "head_dim": 256}
GEMMA4 = {"max_position_embeddings": 131_072, "final_logit_softcapping": 30.0}
# What a config leaves out has transformers' default, which is the real model's value.
OTHERS: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": {"model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072}
    | {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
    | {"tie_word_embeddings": True},
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128}
    | {"norm_topk_prob": True},
    "Qwen3.5-9B": {"model_type": "qwen3_5_text", **QWEN3_5},
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe_text", **QWEN3_5},
    "Gemma-3-12B": {"model_type": "gemma3_text", "hidden_size": 3840, "intermediate_size": 15_360}
    | {"num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 8}
    | {"sliding_window": 1024},
    "Gemma-4-E4B": {"model_type": "gemma4_text", "hidden_size": 2560, "intermediate_size": 10_240}
    | {"num_hidden_layers": 42, "num_key_value_heads": 2, "num_kv_shared_layers": 18, **GEMMA4},
    "Gemma-4-26B-A4B": {"model_type": "gemma4_text", "hidden_size": 2816, "intermediate_size": 2112}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
    | {"attention_k_eq_v": True, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704, **GEMMA4},
    # Gemma 3 12B's sizes, with Gemma 4's attention. They are not checked against its own config.
    "Gemma-4-12B": {"model_type": "gemma4_unified_text", "hidden_size": 3840}
    | {"intermediate_size": 15_360, "num_hidden_layers": 48, "num_attention_heads": 16}
    | {"num_key_value_heads": 8, "num_global_key_value_heads": 1}
    | {"attention_k_eq_v": True, **GEMMA4},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}


def written(size: str, folder: str) -> str:
    """Writes the config of Llama 3 at this size, or of one of `OTHERS`, and returns `folder`."""
    if size in OTHERS:
        config = OTHERS[size] | {"dtype": "bfloat16"}
    else:
        config = LLAMA | dict(zip(NAMES, SHAPES[size], strict=True))
        config["tie_word_embeddings"] = size == "1B"
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder
