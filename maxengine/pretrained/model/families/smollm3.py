"""SmolLM3, which is Llama with some layers that have no rotary embedding."""

import numpy as np

from maxengine.pretrained.model.families.llama import Llama


class SmolLM3(Llama):
    architecture = "SmolLM3"

    def layer_type(self, number: int) -> str:
        return self.given["layer_types"][number]

    def turning(self, number: int) -> tuple[np.ndarray, float]:
        frequencies, gain = super().turning(number)
        # In spite of that name, 1 means that the layer does use the rotary embedding.
        return (frequencies, gain) if self.given["no_rope_layers"][number] else (0 * frequencies, 1)
