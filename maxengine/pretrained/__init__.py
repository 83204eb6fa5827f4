"""From a Hugging Face folder to a tuned model. It needs the `pretrained` extra.

It is one decoder and not a zoo, and imports only maxengine's public API.
"""

import importlib.util

for _name in "huggingface_hub", "jinja2", "safetensors", "transformers":
    if importlib.util.find_spec(_name) is None:
        raise ImportError(
            f"maxengine.pretrained needs {_name}. Install maxengine with its extra, as in "
            'pip install ".[pretrained]".'
        )

from maxengine.pretrained._batches import chat_batches
from maxengine.pretrained._decoder import Decoder
from maxengine.pretrained._export import export
from maxengine.pretrained._generate import Samples, generate
from maxengine.pretrained._load import load
from maxengine.pretrained._lora import LoRA
from maxengine.pretrained._rollouts import rollouts

__all__ = ["Decoder", "LoRA", "Samples", "chat_batches", "export", "generate", "load", "rollouts"]
