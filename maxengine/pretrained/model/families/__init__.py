"""The families that `load` reads, each in a file of its own, and the reading of a config."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from maxengine.pretrained.model import packed
from maxengine.pretrained.model.config import Config, Unsupported
from maxengine.pretrained.model.families.gemma3 import Gemma3
from maxengine.pretrained.model.families.gemma4 import Gemma4, Gemma4Unified
from maxengine.pretrained.model.families.gpt_oss import GptOss
from maxengine.pretrained.model.families.idefics3 import Idefics3
from maxengine.pretrained.model.families.llama import Llama
from maxengine.pretrained.model.families.mistral import Mistral
from maxengine.pretrained.model.families.qwen2 import Qwen2
from maxengine.pretrained.model.families.qwen3 import Qwen3
from maxengine.pretrained.model.families.qwen3_5 import Qwen3_5, Qwen3_5Moe
from maxengine.pretrained.model.families.qwen3_moe import Qwen3Moe
from maxengine.pretrained.model.families.smollm3 import SmolLM3
from maxengine.pretrained.model.files import read_json

FAMILIES: dict[str, type[Config]] = {
    "llama": Llama,
    "mistral": Mistral,
    "smollm3": SmolLM3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen3_5,
    "qwen3_5_text": Qwen3_5,
    "qwen3_5_moe": Qwen3_5Moe,
    "qwen3_5_moe_text": Qwen3_5Moe,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
    "gpt_oss": GptOss,
    "idefics3": Idefics3,
}


def read_config(folder: Path) -> Config:
    """Reads a config as transformers does, and raises on whatever `Decoder` would get wrong."""
    from transformers import AutoConfig

    raw = read_json(folder / "config.json")
    if (family := raw.get("model_type")) not in FAMILIES:
        raise _refusal(folder, Unsupported("model_type", family, list(FAMILIES)))
    of_nvidia = folder / "hf_quant_config.json"
    packing = packed.settings_of(folder, raw, read_json(of_nvidia) if of_nvidia.exists() else None)
    if raw.get("auto_map"):
        raise _refusal(folder, Unsupported("auto_map", raw["auto_map"]))
    filled = AutoConfig.for_model(**raw)  # It fills in defaults, and runs no model's code.
    text = filled.get_text_config()
    config = FAMILIES[family](
        family=family,
        settings=json.dumps(text.to_dict(), default=str),
        is_multimodal=text is not filled,
        vocab_size=text.vocab_size,
        is_tied=bool(filled.tie_word_embeddings),
        end_tokens=_end_tokens(folder, raw.get("eos_token_id", text.eos_token_id)),
        dtype=_dtype_in(raw) or _dtype_in(raw.get("text_config") or {}) or "float32",
        packing=json.dumps(packing),
    )
    for setting in config.unsupported():
        raise _refusal(folder, setting)
    return config


def _refusal(folder: Path, setting: Unsupported) -> ValueError:
    name, value, supported = setting
    remedy = f"Only {supported} can be loaded." if supported else "Use a model without it."
    return ValueError(f"{folder} has {name}={value!r:.200}, which is not implemented. {remedy}")


def _dtype_in(raw: dict[str, Any]) -> str | None:
    return raw.get("dtype") or raw.get("torch_dtype")


def _end_tokens(folder: Path, found: Any) -> tuple[int, ...]:
    if (folder / "generation_config.json").exists():
        found = read_json(folder / "generation_config.json").get("eos_token_id", found)
    return () if found is None else tuple(np.ravel(found).tolist())
