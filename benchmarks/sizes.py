"""The configs of real models, so that steps at their sizes need no download."""

import json
from pathlib import Path
from typing import Any

LLAMA = {"model_type": "llama", "dtype": "bfloat16", "vocab_size": 128_256, "rope_theta": 5e5}
LLAMA |= {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {"1B": (2048, 8192, 16, 32), "8B": (4096, 14_336, 32, 32), "70B": (8192, 28_672, 80, 64)}


def written(size: str, folder: str) -> str:
    """Writes the config of Llama 3 at this size in `folder`, and returns that."""
    config: dict[str, Any] = LLAMA | dict(zip(NAMES, SHAPES[size], strict=True))
    config["tie_word_embeddings"] = size == "1B"
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder
