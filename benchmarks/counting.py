"""Models that draw a log-normal length, and then count down to their stop token."""

import collections
import json
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import optax
from safetensors.numpy import save_file

from maxengine.post_training import DistillEngine
from maxengine.pretrained import LoRA, load, rollouts
from maxengine.pretrained.sampling.decoding import Decoding

SIGMA = 0.8
HEIGHTS = 8, 24, 64  # The answers that a step with 64 slots may be compiled for.
_FIELDS = "lag", "busy_slots"


def count_down(tensors: dict[str, Any], opener: int, chain: list[int], mean: float) -> None:
    """Edits a Llama's tensors in place. It has to be wider than the chain is long.

    Args:
      opener: The last token of every prompt. It leads into the chain, anywhere.
      chain: The stop token, and then the counters.
    """
    for name, x in tensors.items():  # Each layer does all of its work, and adds nothing.
        x *= not name.endswith(("o_proj.weight", "down_proj.weight"))
    embedding = tensors["model.embed_tokens.weight"]
    head, width = np.zeros_like(embedding), embedding.shape[1]
    embedding[[opener, *chain[1:]]] = np.eye(len(chain), width)
    logs = np.log(np.arange(1, len(chain) + 1))
    head[chain, 0] = 40 - logs - (logs - np.log(mean) + SIGMA**2 / 2) ** 2 / (2 * SIGMA**2)
    head[chain[:-1], np.arange(1, len(chain))] = 40
    tensors["model.norm.weight"][:] = width**-0.5
    tensors["lm_head.weight"] = head


def write_small_model(folder: Path, max_tokens: int) -> Path:
    """Writes one of a single layer, whose mean length is a quarter of `max_tokens`.

    Its tokenizer has one word, "go", and no chat template.
    """
    import tokenizers
    from transformers import TokenizersBackend

    width = 3 * max_tokens // 2
    words = {word: i for i, word in enumerate(["<end>", *map(str, range(1, width)), "go"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "go"))
    TokenizersBackend(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    config = {"model_type": "llama", "vocab_size": len(words), "hidden_size": width, "head_dim": 8}
    config |= {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config |= {"max_position_embeddings": 2 * max_tokens, "bos_token_id": None, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config))
    names = ["input_layernorm", "post_attention_layernorm"]
    shapes = dict.fromkeys(names, (width,)) | {"self_attn.o_proj": (width, 8)}
    shapes |= {f"self_attn.{x}_proj": (8, width) for x in "qkv"} | {"mlp.down_proj": (width, 8)}
    shapes |= {f"mlp.{x}_proj": (8, width) for x in ("gate", "up")}
    shapes = {f"layers.0.{name}": x for name, x in shapes.items()}
    shapes |= {"embed_tokens": (len(words), width), "norm": (width,)}
    tensors = {f"model.{name}.weight": np.ones(x, np.float32) for name, x in shapes.items()}
    count_down(tensors, words["go"], list(range(width)), max_tokens / 4)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def counts(folder: Path, max_tokens: int, max_lag: int, batches: int) -> dict[str, float]:
    """Returns the sampler's calls for a batch of 8 groups of 8, as means over all batches."""
    found, read, prefill = collections.Counter[str](), Decoding.read, Decoding.prefill

    def counted(self: Decoding, rows: Any, picking: Any = None) -> Any:
        found["Readings" if picking is None else "Decoding steps"] += 1
        if picking is not None:
            found[f"Steps of {rows.slots.shape[1]}"] += 1
        return read(self, rows, picking)

    def counted_prompts(self: Decoding, packed: Any) -> None:
        found["Prompts"] += int((packed.slots >= 0).sum())
        prefill(self, packed)

    model = load(folder, lora=LoRA(1), dtype="float32")
    # Nothing is trained, and this engine's batches need no forward pass.
    engine = DistillEngine(model, optax.sgd(0), teacher=load(folder, dtype="float32"))
    sizes = {"n": 8, "rows": 8, "max_tokens": max_tokens, "max_lag": max_lag}
    source = rollouts(engine, ["go"] * 1000, model.tokenizer, **sizes)  # type: ignore[arg-type]
    found.update(
        dict.fromkeys(["Decoding steps", *(f"Steps of {x}" for x in HEIGHTS), "Readings"], 0)
    )
    with mock.patch.multiple(Decoding, read=counted, prefill=counted_prompts):
        drawn = [next(source) for _ in range(batches)]
    means = {name: count / batches for name, count in found.items()}
    means["Answer's length"] = float(np.mean([(x["tokens"] >= 0).sum(axis=-1) for x in drawn]))
    return means | {name: float(np.nanmean([x[name] for x in drawn])) for name in _FIELDS}
