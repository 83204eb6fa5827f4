"""What a model's config.json says, for the families that `Decoder` reproduces."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "smollm3": "SmolLM3",
    "gemma3_text": "Gemma3",
}
ACTIVATIONS = "silu", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh"
NO_WINDOW = 2**30
# Each of these changes what the model computes, if it is set.
_NOT_IMPLEMENTED = (
    "quantization_config",
    "auto_map",
    "attention_dropout",
    "attn_logit_softcapping",
    "use_bidirectional_attention",
    "rope_interleaved",
)
_ATTENTION = "q_proj", "k_proj", "v_proj", "o_proj"


@dataclasses.dataclass(frozen=True)
class Config:
    """A decoder's shape and switches. Those that differ between layers have an entry for each.

    Attributes:
      biased: The names of the linear layers that have a bias.
      windows: How many positions back each layer sees, its own included.
      frequencies: Of each layer's rotary embedding. Zeros leave its queries and keys unturned.
      positions: The length of the longest text that it was made for.
      soft_cap: The bound on the logits, if any.
      end_tokens: The ids at which the folder says that an answer ends.
      dtype: The one that the folder says its weights have.
    """

    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    activation: str
    norm_eps: float
    attention_scale: float
    biased: tuple[str, ...]
    windows: tuple[int, ...]
    frequencies: tuple[tuple[float, ...], ...] = dataclasses.field(repr=False)
    positions: int
    soft_cap: float | None
    is_tied: bool
    end_tokens: tuple[int, ...]
    dtype: str

    @property
    def is_gemma(self) -> bool:
        return self.family == "gemma3_text"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path.parent} has no {path.name}. Pass a folder that transformers or PEFT saved."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}). Download or save it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds no JSON object. Download or save it again.")
    return content


def _refuse(folder: Path, name: str, value: object, supported: object = None) -> ValueError:
    remedy = f"Only {supported} can be loaded." if supported else "Use a model without it."
    return ValueError(f"{folder} has {name}={value!r}, which is not implemented. {remedy}")


def read_config(folder: Path) -> Config:
    """Reads a config as transformers does, and raises on whatever `Decoder` would get wrong."""
    from transformers import AutoConfig

    raw = read_json(folder / "config.json")
    if raw.get("model_type") not in FAMILIES:
        raise _refuse(folder, "model_type", raw.get("model_type"), list(FAMILIES))
    for name in _NOT_IMPLEMENTED:
        if raw.get(name):
            raise _refuse(folder, name, raw[name])
    given = AutoConfig.for_model(**raw).to_dict()  # It fills in defaults, and runs no model's code.
    family, layers = given["model_type"], given["num_hidden_layers"]
    key = "hidden_activation" if family == "gemma3_text" else "hidden_act"
    if given[key] not in ACTIVATIONS:
        raise _refuse(folder, key, given[key], ACTIVATIONS)
    head_dim = given.get("head_dim") or given["hidden_size"] // given["num_attention_heads"]
    kinds = _layer_kinds(folder, given)
    frequencies = [_frequencies(folder, given, kind, head_dim) for kind in kinds]
    if family == "smollm3":  # In no_rope_layers, 1 means that the layer does use it.
        frequencies = [x * given["no_rope_layers"][i] for i, x in enumerate(frequencies)]
    is_gemma = family == "gemma3_text"
    return Config(
        family=family,
        vocab_size=given["vocab_size"],
        hidden_size=given["hidden_size"],
        intermediate_size=given["intermediate_size"],
        layers=layers,
        heads=given["num_attention_heads"],
        kv_heads=given["num_key_value_heads"],
        head_dim=head_dim,
        activation=given[key],
        norm_eps=given["rms_norm_eps"],
        attention_scale=(given["query_pre_attn_scalar"] if is_gemma else head_dim) ** -0.5,
        biased=_biased(given),
        windows=tuple(
            given["sliding_window"] if kind == "sliding_attention" else NO_WINDOW for kind in kinds
        ),
        frequencies=tuple(tuple(x.tolist()) for x in frequencies),
        positions=_positions(given),
        soft_cap=given["final_logit_softcapping"] if is_gemma else None,
        is_tied=given["tie_word_embeddings"],
        end_tokens=_end_tokens(folder, given),
        dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
    )


def _layer_kinds(folder: Path, given: dict[str, Any]) -> list[str]:
    family, layers = given["model_type"], given["num_hidden_layers"]
    if family in ("llama", "mistral"):
        if family == "mistral" and given.get("layer_types"):  # That is another model, Ministral.
            raise _refuse(folder, "layer_types", given["layer_types"])
        is_sliding = family == "mistral" and given["sliding_window"] is not None
        return ["sliding_attention" if is_sliding else "full_attention"] * layers
    for kind in given["layer_types"]:
        lacks_window = kind == "sliding_attention" and not given["sliding_window"]
        if lacks_window or kind not in ("sliding_attention", "full_attention"):
            raise _refuse(folder, "layer_types", kind)
    return given["layer_types"]


def _biased(given: dict[str, Any]) -> tuple[str, ...]:
    family = given["model_type"]
    if family == "qwen2":
        return _ATTENTION[:3]
    names: tuple[str, ...] = ()
    if family != "mistral" and given["attention_bias"]:
        names += _ATTENTION
    if family in ("llama", "smollm3") and given["mlp_bias"]:
        names += "gate_proj", "up_proj", "down_proj"
    return names


def _frequencies(folder: Path, given: dict[str, Any], kind: str, head_dim: int) -> np.ndarray:
    rope = given["rope_parameters"].get(kind, given["rope_parameters"])
    share = rope.get("partial_rotary_factor", given.get("partial_rotary_factor", 1))
    if share != 1:
        raise _refuse(folder, "partial_rotary_factor", share)
    # In float32, as the models were trained: far along, the rounding of these shows in the angles.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    plain = 1 / np.float32(rope["rope_theta"]) ** exponents
    if rope["rope_type"] == "default":
        return plain
    if rope["rope_type"] == "linear":
        return plain / rope["factor"]
    if rope["rope_type"] != "llama3":
        raise _refuse(folder, "rope_type", rope["rope_type"], ["default", "linear", "llama3"])
    # Those that turn often within the original context stay, and the slow ones are stretched.
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return plain * (kept + (1 - kept) / rope["factor"])


def _positions(given: dict[str, Any]) -> int:
    """A linear scaling stretches the positions that the config names."""
    rope = given["rope_parameters"]
    stretch = rope["factor"] if rope.get("rope_type") == "linear" else 1
    return int(given["max_position_embeddings"] * stretch)


def _end_tokens(folder: Path, given: dict[str, Any]) -> tuple[int, ...]:
    found = given.get("eos_token_id")
    if (folder / "generation_config.json").exists():
        found = read_json(folder / "generation_config.json").get("eos_token_id", found)
    return () if found is None else tuple(np.ravel(found).tolist())
