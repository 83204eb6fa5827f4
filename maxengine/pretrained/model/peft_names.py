"""How PEFT names a model's layers, and lays out the adapters of experts."""

from collections.abc import Callable, Sequence

import numpy as np

from maxengine.pretrained.model.decoder import Decoder, Named
from maxengine.pretrained.model.experts import ExpertMatrices, Router
from maxengine.pretrained.model.files import plain_name


def with_peft_names(model: Decoder, is_adapted: Callable[[Named], bool]) -> list[Named]:
    """Returns the linear layers, with the names under which PEFT saves their adapters.

    PEFT wraps the module of the experts once for each matrix that `is_adapted`, with `down_proj`
    outermost, and the names say only how deep each wrapper is.
    """
    layers = list(model.linear_layers())
    named = [x for x in layers if not isinstance(x.node, ExpertMatrices)]
    adapted = [x for x in layers if isinstance(x.node, ExpertMatrices) and is_adapted(x)]
    places = {(x.name, x.layers) for x in adapted}
    for layer in adapted:
        path, _, matrix = layer.name.rpartition(".")
        is_inner = matrix != "down_proj" and (f"{path}.down_proj", layer.layers) in places
        named.append(layer._replace(name=f"{path}.base_layer" if is_inner else path))
    return named


def is_among(layer: Named, targets: Sequence[str]) -> bool:
    return any(f".{layer.names[0]}".endswith(f".{plain_name(target)}") for target in targets)


def joined_experts(matrix: str, x: np.ndarray) -> np.ndarray:
    """Lays the experts' "lora_A" or "lora_B" out as PEFT does, in one matrix."""
    if matrix == "lora_A":
        return x.reshape(-1, x.shape[-1])
    return np.ascontiguousarray(np.moveaxis(x, 0, -1).reshape(x.shape[1], -1))


def split_experts(matrix: str, x: np.ndarray, rank: int) -> np.ndarray:
    if matrix == "lora_A":
        return x.reshape(-1, rank, x.shape[-1])
    return np.moveaxis(x.reshape(len(x), rank, -1), -1, 0)


def has_adapter(layer: Named) -> bool:
    return layer.node.lora_A is not None


def in_peft(model: Decoder, name: str) -> str:
    """Returns a module's name in the model that transformers makes of the base's folder."""
    if model.config.is_multimodal and name.startswith("model."):
        return name.replace("model.", f"{model.config.text_path}.", 1)
    return name


def targets_of(model: Decoder) -> dict[str, list[str]]:
    """Returns the settings that make PEFT adapt the same layers."""
    layers = list(filter(has_adapter, model.linear_layers()))
    if len(model.stacks()) == 1 and not (model.config.is_multimodal or model.has_experts):
        return {"target_modules": [x.name.rpartition(".")[2] for x in layers]}
    # A short name would select the layers for images too, or the experts.
    modules: list[str] = []
    parameters: list[str] = []
    for layer in layers:
        names = [in_peft(model, name) for name in layer.names]
        if isinstance(layer.node, ExpertMatrices):
            parameters += names
        elif isinstance(layer.node, Router):
            parameters += [f"{name}.weight" for name in names]
        else:
            modules += names
    # vLLM requires the first key, even if it is empty.
    return {"target_modules": modules} | ({"target_parameters": parameters} if parameters else {})
