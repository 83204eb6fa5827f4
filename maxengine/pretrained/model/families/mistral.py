"""Mistral, where either all layers have a window or none has."""

from collections.abc import Iterator

from maxengine.pretrained.model.config import FULL, SLIDING, Config, Unsupported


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
