"""Low-rank adapters, with PEFT's meanings."""

import dataclasses
import math
import re
import zlib
from collections.abc import Callable, Sequence

import numpy as np
from flax import nnx
from jax import Array

from maxengine._numerics.checks import whole_number
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.layers import Linear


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
        down = place(rng.uniform(-bound, bound, (*stack, lora.rank, inputs)))
        up = place(np.zeros((*stack, outputs, lora.rank)))
        attach(layer, down, up, (lora.alpha or lora.rank) / lora.rank)


def attach(layer: Linear, down: Array, up: Array, scale: float) -> None:
    layer.lora_A, layer.scale = nnx.LoRAParam(down), scale
    # Checkpoints record this, since the same numbers have another effect under another alpha.
    layer.lora_B = nnx.LoRAParam(up, built_with=f"LoRA's alpha={scale * up.shape[-1]:.6g}")
