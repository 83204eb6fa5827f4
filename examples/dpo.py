"""DPO with LoRA, on your JSON Lines file or on Python's docstrings."""

import random
from pathlib import Path
from typing import Any

import optax
from flax import nnx

import chat
import docstrings
import llama
from maxengine.post_training import DPOEngine
from textfiles import read_jsonl

FIELDS = "prompt", "chosen", "rejected"


def read(path: Path) -> list[tuple[str, ...]]:
    """Returns each line's place, prompt, chosen answer and rejected answer."""
    lines = read_jsonl(path)
    return [(place, *(chat.text_field(place, line, x) for x in FIELDS)) for place, line in lines]


def mismatched(questions: list[tuple[str, str]]) -> list[tuple[str, ...]]:
    """Prefers each function's own docstring to that of another function in the list."""
    order = random.Random(0).sample(questions, len(questions))
    return [(q, q, answer, order[i - 1][1]) for i, (q, answer) in enumerate(order)]


def main() -> None:
    parser = chat.options(__doc__, steps=30, learning_rate=5e-4)
    parser.add_argument("--data", type=Path, help="lines with prompt, chosen and rejected")
    parser.add_argument("--rows", type=chat.positive, default=2, help="pairs per step")
    parser.add_argument("--max-length", type=chat.positive, default=512, help="in tokens")
    args = parser.parse_args()

    if args.data:
        examples = list(chat.split(read(args.data), args.held_out))
    else:  # Split first, so that no held-out answer is seen in training as a rejected one.
        examples = list(map(mismatched, chat.split(docstrings.questions(), args.held_out + 1)))
        examples[1] = examples[1][: args.held_out]
    folder = llama.find(args.model)
    tokenizer = chat.Chat(folder)

    def tokenize(place: str, prompt: str, *answers: str) -> list[chat.Row]:
        return [tokenizer.row(place, chat.exchange(prompt, x), args.max_length) for x in answers]

    training, held_out = ([tokenize(*example) for example in part] for part in examples)
    length = max(len(tokens) for pair in training + held_out for tokens, _ in pair)

    def to_batch(pairs: list[list[chat.Row]]) -> dict[str, Any]:
        chosen, rejected = zip(*pairs, strict=True)
        return {"chosen": chat.pad(chosen, length), "rejected": chat.pad(rejected, length)}

    model = llama.load(folder, lora_rank=args.rank)
    tx = optax.adamw(optax.cosine_decay_schedule(args.learning_rate, args.steps))
    engine = DPOEngine(model, tx, wrt=nnx.LoRAParam, clip_norm=1.0)

    def report(when: str) -> None:
        result = engine.evaluate(map(to_batch, chat.chunks(held_out, args.rows)))
        print(f"Held-out {when}:", ", ".join(f"{name} {x:.3f}" for name, x in result.items()))

    report("before")
    engine.fit(map(to_batch, chat.groups(training, args.rows)), until_step=args.steps)
    report("after")
    if args.export:
        llama.export(model, folder, args.export)


if __name__ == "__main__":
    main()
