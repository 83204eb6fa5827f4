"""SmolVLM and Idefics3, whose language model is a Llama."""

from collections.abc import Iterator

from maxengine.pretrained.model.config import Unsupported
from maxengine.pretrained.model.families.llama import Llama


class Idefics3(Llama):
    architecture = "Idefics3"
    other_parts = "vision_model", "connector"
    text_path = "model.text_model"

    def unsupported(self) -> Iterator[Unsupported]:
        if self.given["model_type"] != "llama":
            yield Unsupported("text_config.model_type", self.given["model_type"], ["llama"])
        yield from super().unsupported()
