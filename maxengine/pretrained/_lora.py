"""Low-rank adapters, with PEFT's meanings, names and files."""

import dataclasses
import logging
import math
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from maxengine._numerics.checks import whole_number
from maxengine.pretrained._config import read_json
from maxengine.pretrained._decoder import Decoder
from maxengine.pretrained._files import TensorFiles
from maxengine.pretrained._layers import Linear

PREFIX = "base_model.model."  # Of every tensor in an adapter's file.
# The keys of adapter_config.json that are read, or that change nothing. Any other must be unset.
_UNDERSTOOD = {
    *("peft_type", "task_type", "peft_version", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "r", "lora_alpha", "use_rslora", "lora_dropout", "bias"),
    *("target_modules", "exclude_modules", "modules_to_save", "init_lora_weights"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
}


@dataclasses.dataclass(frozen=True)
class LoRA:
    """New adapters, for `load`. Each adds `alpha / rank * B @ A` to a weight, and starts at 0.

    Attributes:
      rank: Of each adapter.
      alpha: By default the rank.
      targets: The ends of layers' names, such as `["q_proj", "v_proj"]`, or one regular
        expression for whole names. By default every linear layer but the head.
    """

    rank: int
    alpha: float | None = None
    targets: Sequence[str] | str | None = None

    def __post_init__(self) -> None:
        whole_number("rank", self.rank)
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise ValueError(f"alpha={self.alpha} is out of range. Pass a number above 0.")


def _targeted(model: Decoder, targets: Sequence[str] | str | None) -> dict[str, Linear]:
    layers = dict(model.linear_layers())
    if targets is None or targets == "all-linear":
        return {name: layer for name, layer in layers.items() if name != "lm_head"}
    patterns = (
        {targets: targets}
        if isinstance(targets, str)
        else {x: rf"(.*\.)?{re.escape(x)}" for x in targets}
    )
    chosen: dict[str, Linear] = {}
    for given, pattern in patterns.items() or [("", "$^")]:
        matches = {
            name: {bool(re.fullmatch(pattern, name.format(i))) for i in range(model.config.layers)}
            for name in layers
        }
        if {True} not in matches.values() or {True, False} in matches.values():
            known = [name.rpartition(".")[2] for name in layers]
            raise ValueError(
                f"The target {given!r} must select a linear layer in all of the model's layers "
                f"alike. Pass a list of some of {known}."
            )
        chosen |= {name: layers[name] for name, found in matches.items() if found == {True}}
    return chosen


def add_adapters(model: Decoder, lora: LoRA, place: Callable[[np.ndarray], Array]) -> None:
    for name, layer in _targeted(model, lora.targets).items():
        *stack, outputs, inputs = layer.weight.shape
        # Seeded by name, so that every process and every restart begins alike.
        rng, bound = np.random.default_rng(zlib.crc32(name.encode())), inputs**-0.5
        down = rng.uniform(-bound, bound, (*stack, lora.rank, inputs))
        _attach(layer, place(down), place(np.zeros((*stack, outputs, lora.rank))))
        layer.scale = (lora.alpha or lora.rank) / lora.rank


def _attach(layer: Linear, down: Array, up: Array) -> None:
    layer.lora_A, layer.lora_B = nnx.LoRAParam(down), nnx.LoRAParam(up)


class Adapter:
    """A PEFT adapter on disk, whose settings have been checked."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.settings = folder, read_json(folder / "adapter_config.json")
        for name, value in self.settings.items():
            if not _is_implemented(name, value):
                raise ValueError(
                    f"The adapter in {folder} has {name}={value!r}, which is not implemented. "
                    "Merge it into its base with PEFT, and load the result."
                )
        if self.settings.get("lora_dropout"):
            message = "The adapter's lora_dropout=%s is not applied in training."
            logging.getLogger("maxengine").warning(message, self.settings["lora_dropout"])
        self.files = TensorFiles(folder, "adapter_model")
        self.base: str = self.settings.get("base_model_name_or_path") or ""

    def check_base(self, name: str, identity: str) -> None:
        """Raises if it was made for other weights. Of PEFT's own, only the name is known."""
        if "base" in self.files.metadata:
            is_other = self.files.metadata["base"] != identity
            remedy = f"Call load({str(self.folder)!r}), which finds its base."
        else:
            are_names = all(re.fullmatch(r"\w[\w.-]*/[\w.-]+", x) for x in (self.base, name))
            is_other = are_names and Path(self.base).name.lower() != Path(name).name.lower()
            remedy = "If they are the same, correct base_model_name_or_path in its config."
        if is_other:
            raise ValueError(
                f"The adapter in {self.folder} was trained on {self.base}, and {name} holds other "
                f"weights. {remedy}"
            )

    def attach_to(self, model: Decoder, place: Callable[[np.ndarray], Array]) -> None:
        files, rank = self.files, whole_number("r", self.settings.get("r"))
        divisor = math.sqrt(rank) if self.settings.get("use_rslora") else rank

        def read(name: str, stack: list[int], shape: tuple[int, int]) -> Array:
            names = [PREFIX + name.format(index) for index in range(math.prod(stack))]
            for each in names:
                files.claim(each, shape)
            return place(np.reshape([files.read(each) for each in names], (*stack, *shape)))

        for name, layer in model.linear_layers():
            *stack, outputs, inputs = layer.weight.shape
            if f"{PREFIX}{name.format(0)}.lora_A.weight" in files:
                down = read(f"{name}.lora_A.weight", stack, (rank, inputs))
                _attach(layer, down, read(f"{name}.lora_B.weight", stack, (outputs, rank)))
                layer.scale = self.settings.get("lora_alpha", 8) / divisor
        copy = f"{PREFIX}lm_head.base_layer.weight"  # PEFT saves an adapted head's own weight too.
        if copy in files and np.array_equal(files.read(copy), model.lm_head.weight[...]):
            files.claim(copy, model.lm_head.weight.shape)


def _is_implemented(name: str, value: Any) -> bool:
    if name == "peft_type":
        return value == "LORA"
    if name == "bias":
        return value == "none"
    if name == "modules_to_save":
        return set(value or ()) <= {"score", "classifier"}
    if name == "init_lora_weights":  # The others, such as PiSSA, change the base.
        return value in (True, False, "gaussian")
    return name in _UNDERSTOOD or not value
