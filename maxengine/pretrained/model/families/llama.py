"""Llama 2 and 3, and the families that differ from them in a setting or two."""

from collections.abc import Iterator

import numpy as np

from maxengine.pretrained.model.config import FULL, SLIDING, Config, Unsupported


class Llama(Config):
    architecture = "Llama"

    @property
    def biased(self) -> tuple[str, ...]:
        in_mlp = ("gate_proj", "up_proj", "down_proj") if self.given["mlp_bias"] else ()
        return super().biased + in_mlp

    def layer_type(self, number: int) -> str:
        return FULL


class SmolLM3(Llama):
    architecture = "SmolLM3"

    def layer_type(self, number: int) -> str:
        return self.given["layer_types"][number]

    def turning(self, number: int) -> tuple[np.ndarray, float]:
        frequencies, gain = super().turning(number)
        # In spite of that name, 1 means that the layer does use the rotary embedding.
        return (frequencies, gain) if self.given["no_rope_layers"][number] else (0 * frequencies, 1)


class Mistral(Config):
    architecture = "Mistral"

    @property
    def biased(self) -> tuple[str, ...]:
        return ()

    def layer_type(self, number: int) -> str:
        return FULL if self.given["sliding_window"] is None else SLIDING

    def unsupported(self) -> Iterator[Unsupported]:
        if self.given.get("layer_types"):  # That is another model, Ministral.
            yield Unsupported("layer_types", self.given["layer_types"])
        yield from super().unsupported()
