"""Qwen2 and 2.5, whose queries, keys and values have a bias."""

from maxengine.pretrained.model.config import ATTENTION, Config


class Qwen2(Config):
    architecture = "Qwen2"

    @property
    def biased(self) -> tuple[str, ...]:
        return ATTENTION[:3]
