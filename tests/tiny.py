"""Tiny pretrained models, which transformers wrote, and tokenizers of characters."""

import json
import re
import shutil
import string
from pathlib import Path

import jax
import numpy as np
import tokenizers
from flax import nnx
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from helpers import DATA
from maxengine.pretrained import LoRA, load

MODELS = DATA / "pretrained"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = "llama", "llama3", "llama_biased", "mistral", "qwen2", "qwen3", "smollm3", "gemma3"
RECENT = "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma3_with_vision", "gemma4", "gemma4_moe"
RECENT += "gemma4_unified", "gpt_oss"
EXPECTED = dict(np.load(MODELS / "logits.npz"))
TOKENS = EXPECTED["tokens"]
TURNS = "{% for m in messages %}<s>{{ m.role[0] }} BODY<end>\n{% endfor %}"
TURNS += "{{ '<s>a ' if add_generation_prompt }}"
PLAIN = TURNS.replace("BODY", "{{ m.content }}")


@jax.jit
def logits_of(model, *inputs):
    return model(*inputs or (TOKENS,))


def tuned(name="llama", targets=None, **options):
    """A model with adapters that are not 0."""
    model, rng = load(MODELS / name, lora=LoRA(2, 3, targets), **options), np.random.default_rng(0)
    adapters = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: x + np.float32(rng.normal(0, 0.2, x.shape)), adapters))
    return model


def edited(folder, name="llama", tensors=None, file="config.json", **settings):
    """Copies a fixture with other settings, and other tensors. None removes one."""
    folder = shutil.copytree(MODELS / name, folder / name)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
    if tensors:
        [path] = folder.glob("*.safetensors")
        save_file({k: x for k, x in (load_file(path) | tensors).items() if x is not None}, path)
    return folder


def make_tokenizer(template=PLAIN, alphabet=string.ascii_lowercase + "01234567 \n", merges=()):
    """By default its 40 ids are those of the tiny models, which end at <end> and <eot>."""
    from transformers import TokenizersBackend

    special = ["<pad>", "<s>", "<end>", "<eot>"]
    vocabulary = {token: index for index, token in enumerate([*special, *alphabet])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, list(merges)))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(special)
    return TokenizersBackend(tokenizer_object=backend, eos_token="<end>", chat_template=template)


def with_tokenizer(folder, name="llama", template=PLAIN, **changes):
    """Copies a fixture, and gives it a tokenizer."""
    make_tokenizer(template).save_pretrained(folder := edited(folder, name, **changes))
    return folder


def shallow_smollm2(folder):
    """Writes SmolLM2's first two layers, for tests of scripts that need no good answers."""
    source = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"]))
    folder.mkdir()
    for name in "tokenizer.json", "tokenizer_config.json", "generation_config.json":
        shutil.copyfile(source / name, folder / name)
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": 2}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(source / "model.safetensors")
    kept = {name: x for name, x in tensors.items() if not re.search(r"\.([2-9]|\d\d)\.", name)}
    save_file(kept, folder / "model.safetensors")
    return folder


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
