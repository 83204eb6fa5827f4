"""What the language-model examples share: options, the chat format and batches."""

import argparse
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer

import llama

Message = dict[str, str]
Row = tuple[list[int], list[bool]]  # Tokens, and which of them to learn.
T = TypeVar("T")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def options(doc: str | None, *, steps: int, learning_rate: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a name or a folder")
    parser.add_argument("--steps", type=positive, default=steps)
    parser.add_argument("--learning-rate", type=float, default=learning_rate)
    parser.add_argument("--rank", type=positive, default=8, help="of the LoRA adapters")
    parser.add_argument("--held-out", type=positive, default=32, help="examples to evaluate on")
    parser.add_argument("--export", type=Path, help="a folder for the merged model")
    return parser


def text_field(place: str, record: dict[str, Any], name: str) -> str:
    if not isinstance(value := record.get(name), str) or not value.strip():
        found = f"is {json.dumps(value)[:40]}" if name in record else f"is not among {list(record)}"
        raise SystemExit(f'{place}: "{name}" {found}. Give it some text.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise SystemExit(f'{place}: "{name}" has half a surrogate pair. Remove it.') from error
    return value


def exchange(prompt: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


class Chat:
    """A model's tokenizer and chat template."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        config = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
        file = folder / "chat_template.jinja"
        source = file.read_text("utf-8") if file.exists() else config.get("chat_template")
        if not source:
            raise SystemExit(f"{folder} has no chat template. Use an instruction-tuned model.")
        special = {name: config.get(name) or "" for name in ("bos_token", "eos_token")}
        environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self.template = environment.from_string(source, special)
        [self.end] = self.encode(special["eos_token"])

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def prompt(self, question: str) -> list[int]:
        messages = [{"role": "user", "content": question}]
        return self.encode(self.template.render(messages=messages, add_generation_prompt=True))

    def row(self, place: str, messages: list[Message], max_length: int) -> Row:
        """Tokenizes a conversation. Each answer is learned, up to and with its end token."""
        tokens, mask, done = list[int](), list[bool](), 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                before = self.template.render(messages=messages[:index], add_generation_prompt=True)
                after = self.template.render(messages=messages[: index + 1])
                context, answer = self.encode(before[done:]), self.encode(after[len(before) :])
                trailing = answer[::-1].index(self.end) if self.end in answer else 0
                tokens += context + answer
                mask += [False] * len(context) + [True] * (len(answer) - trailing)
                mask += [False] * trailing
                done = len(after)
        if not any(mask[:max_length]):
            raise SystemExit(
                f"{place}: the answer starts after {mask.index(True)} tokens, so none of it is "
                f"within --max-length {max_length}. Raise that, or shorten the prompt."
            )
        if len(tokens) > max_length:
            print(f"{place}: cut from {len(tokens)} tokens to --max-length {max_length}.")
        return tokens[:max_length], mask[:max_length]


def pad(rows: Sequence[Row], length: int) -> dict[str, np.ndarray]:
    """Returns an SFT batch. One length for all batches means one compilation."""
    tokens, mask = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
    for index, (ids, learned) in enumerate(rows):
        tokens[index, : len(ids)], mask[index, : len(ids)] = ids, learned
    return {"tokens": tokens, "loss_mask": mask}


def split(examples: list[T], held_out: int) -> tuple[list[T], list[T]]:
    """Returns the examples to train on, and those to hold out: at most a fifth."""
    if len(examples) < 2:
        raise SystemExit(f"The data has {len(examples)} examples. Give it at least 2.")
    shuffled = random.Random(0).sample(examples, len(examples))
    count = max(1, min(held_out, len(examples) // 5))
    return shuffled[count:], shuffled[:count]


def groups(examples: list[T], size: int) -> Iterator[list[T]]:
    """Yields `size` examples at a time for ever, in a new order in each epoch."""
    rng, queue = random.Random(0), list[T]()
    while True:
        while len(queue) < size:
            queue += rng.sample(examples, len(examples))
        yield [queue.pop(0) for _ in range(size)]


def chunks(examples: list[T], size: int) -> list[list[T]]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]
