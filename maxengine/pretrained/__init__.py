"""From a Hugging Face folder to a tuned model. This needs the `pretrained` extra."""

import importlib.util

for _name in "huggingface_hub", "jinja2", "safetensors", "transformers":
    if importlib.util.find_spec(_name) is None:
        raise ImportError(
            f"maxengine.pretrained needs {_name}. Install maxengine with its extra, as in "
            'pip install ".[pretrained]".'
        )

from maxengine.pretrained.data.batches import chat_batches, text_batches
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.export import export
from maxengine.pretrained.model.load import load
from maxengine.pretrained.model.lora import LoRA
from maxengine.pretrained.rl.answers import Answer
from maxengine.pretrained.rl.rewards import Batched
from maxengine.pretrained.rl.rollouts import rollouts
from maxengine.pretrained.sampling.chat import chat, score
from maxengine.pretrained.sampling.generate import Samples, generate

__all__ = [
    "Answer",
    "Batched",
    "Decoder",
    "LoRA",
    "Samples",
    "chat",
    "chat_batches",
    "export",
    "generate",
    "load",
    "rollouts",
    "score",
    "text_batches",
]
