"""Llama 2 and 3, and SmolLM2."""

from maxengine.pretrained.model.config import FULL, Config


class Llama(Config):
    architecture = "Llama"

    @property
    def biased(self) -> tuple[str, ...]:
        in_mlp = ("gate_proj", "up_proj", "down_proj") if self.given["mlp_bias"] else ()
        return super().biased + in_mlp

    def layer_type(self, number: int) -> str:
        return FULL
