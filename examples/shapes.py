"""Draws pictures of shapes, and has the command teach SmolVLM to describe them in a fixed form."""

import json
import random
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw

from maxengine.pretrained import chat, load

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = "red", "green", "blue", "orange"
CORNERS = {"triangle": 3, "square": 4, "circle": 60}
PLACES = {"left": 70, "right": 250}


def write_examples(file: Path, count: int, rng: random.Random) -> list[dict[str, str]]:
    records = []
    for number in range(count):
        colour, shape, place = (rng.choice(list(x)) for x in (COLOURS, CORNERS, PLACES))
        picture = Image.new("RGB", (320, 240), "white")
        circle = PLACES[place], rng.randint(70, 170), rng.randint(35, 60)
        ImageDraw.Draw(picture).regular_polygon(circle, CORNERS[shape], fill=colour)
        picture.save(file.with_name(name := f"{file.stem}-{number}.png"))
        answer = f"{colour} {shape}, {place}"
        records.append({"image": name, "prompt": "What is where?", "completion": answer})
    file.write_text("".join(json.dumps(x) + "\n" for x in records))
    return records


def accuracy(name: str, records: list[dict[str, str]]) -> float:
    model = load(name, images=True, dtype="float32")
    model.processor.limit(64)
    prompts = [{"prompt": x["prompt"], "image": f"shapes/{x['image']}"} for x in records]
    answers = chat(model, prompts, max_tokens=12)
    print(f"{name} says {answers[0]!r} of a {records[0]['completion']}.")
    right = [x.strip() == y["completion"] for x, y in zip(answers, records, strict=True)]
    return sum(right) / len(right)


Path("shapes").mkdir(exist_ok=True)
write_examples(Path("shapes/train.jsonl"), 64, random.Random(0))
tests = write_examples(Path("shapes/test.jsonl"), 16, random.Random(1))
before = accuracy(MODEL, tests)
# One tile of 64 tokens is enough for these, and a CPU takes 17 times as long for the default.
command = ["sft", MODEL, "shapes/train.jsonl", "--out", "shapes/tuned", "--image-tokens", "64"]
subprocess.run([sys.executable, "-m", "maxengine", *command], check=True)
print(f"Held-out accuracy: {before:.0%} before, {accuracy('shapes/tuned', tests):.0%} after")
