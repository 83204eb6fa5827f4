"""Small models of every family with random weights, so that checks need no download."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from maxengine.pretrained import Decoder
from maxengine.pretrained.model.families import read_config
from maxengine.pretrained.model.parts import Tensor

VOCABULARY = 512
SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
SHAPE |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
SHAPE |= {
    "max_position_embeddings": 65_536,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 100}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32}
# With these, no token's choice of experts depends on rounding.
ALL_EXPERTS = {"num_experts_per_tok": 4, "top_k_experts": 4}
RECURRENT: dict[str, Any] = {"layer_types": ["linear_attention", "full_attention"]}
RECURRENT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
RECURRENT |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
GEMMA4 = WINDOWS | {"model_type": "gemma4_text", "global_head_dim": 32}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 100},
    "smollm3": {"no_rope_layers": [1, 0]},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"num_experts_per_tok": 2},
    "qwen3_5": RECURRENT | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": RECURRENT
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "num_experts_per_tok": 2}
    | {"shared_expert_intermediate_size": 32},
    "gemma3": WINDOWS | {"model_type": "gemma3_text", "query_pre_attn_scalar": 32},
    "gemma4": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}  # type: ignore[operator]
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY},
    "gemma4_moe": GEMMA4
    | EXPERTS
    | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0},
    "gemma4_unified": GEMMA4 | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True},
    "gpt_oss": WINDOWS
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def written(family: str, parent: Path, **changes: Any) -> Path:
    """Writes a folder that `load` reads, with a tokenizer of bytes, and returns it."""
    (folder := parent / family).mkdir(parents=True, exist_ok=True)
    settings = SHAPE | {"model_type": family, "dtype": "bfloat16"} | FAMILIES[family] | changes
    (folder / "config.json").write_text(json.dumps(settings))
    config, rng, tensors = read_config(folder), np.random.default_rng(0), {}

    def draw(tensor: Tensor) -> np.ndarray:
        for name in tensor.names:
            usual = _usual_value(name, config.norm_offset, tensor.shape)
            drawn = (usual + 0.02 * rng.standard_normal(tensor.shape)).astype("bfloat16")
            tensors[name] = drawn.mT.copy() if tensor.is_transposed else drawn
        return np.zeros(())

    Decoder(config, draw)
    save_file(tensors, folder / "model.safetensors")
    _tokenizer().save_pretrained(folder)
    return folder


def _usual_value(name: str, norm_offset: float, shape: tuple[int, ...]) -> Any:
    """Returns the value around which a trained model has this tensor's entries."""
    if name.endswith("A_log"):  # From slow fading to fast.
        return np.linspace(-4, 0, shape[0])
    if name.endswith("conv1d.weight"):
        return np.linspace(0.1, 0.5, shape[-1])
    if name.endswith("linear_attn.norm.weight"):
        return 1
    if name.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores down.
        return 0.3 - norm_offset
    return 1 - norm_offset if "norm" in name else float("scal" in name)


def _tokenizer() -> Any:
    import tokenizers
    from transformers import TokenizersBackend

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)
    return TokenizersBackend(tokenizer_object=backend, eos_token=special[2], chat_template=CHATML)
