"""Pictures of noise, and examples about them, for the tests and for their references."""

import numpy as np
from PIL import Image

WITH_IMAGES = "idefics3", "qwen3_5", "gemma4"
# For each example, the width and the height of each of its pictures.
SIZES = [[(30, 17)], [(9, 40), (23, 23)], [(64, 50)]]


def picture(width, height, seed=0):
    rng = np.random.default_rng([width, height, seed])
    coarse = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8))
    return coarse.resize((width, height), Image.Resampling.BILINEAR)


def example(*images, question="what is it", answer="a cat"):
    parts = [{"type": "image", "image": x} for x in images]
    parts.insert(1, {"type": "text", "text": question})
    turns = ("user", parts), ("assistant", answer)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def examples():
    return [example(*(picture(*size) for size in sizes)) for sizes in SIZES]
