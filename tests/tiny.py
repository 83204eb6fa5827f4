"""Tiny pretrained models, which transformers wrote, and tokenizers of characters."""

import json
import shutil
import string

import jax
import numpy as np
import tokenizers
from flax import nnx
from safetensors.numpy import load_file, save_file

from helpers import DATA
from maxengine.pretrained import LoRA, load

MODELS = DATA / "pretrained"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = "llama", "llama3", "llama_biased", "mistral", "qwen2", "qwen3", "smollm3", "gemma3"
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


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
