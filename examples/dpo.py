"""DPO with LoRA, on your JSON Lines file or on Python's docstrings."""

import random
from pathlib import Path

import chat
import docstrings
import llama
import tuning
from maxengine.post_training import DPOEngine, pad
from textfiles import read_jsonl

ANSWERS = "chosen", "rejected"
Pair = tuple[str, list[chat.Message], list[chat.Message]]  # Its place, and its two conversations.


class DPO(llama.SplitHead, DPOEngine[llama.Llama]):
    pass


def read(path: Path) -> list[Pair]:
    return [
        (
            place,
            chat.conversation(place, line, "chosen"),
            chat.conversation(place, line, "rejected"),
        )
        for place, line in read_jsonl(path)
    ]


def mismatched(questions: list[tuple[str, str]]) -> list[Pair]:
    """Prefers each function's own docstring to that of another function in the list."""
    order = random.Random(0).sample(questions, len(questions))
    return [
        (question, chat.exchange(question, answer), chat.exchange(question, order[i - 1][1]))
        for i, (question, answer) in enumerate(order)
    ]


def main() -> None:
    args = tuning.parse_for_a_file(tuning.options(__doc__, steps=30, learning_rate=5e-4), rows=2)
    if args.data:
        parts = list(tuning.split(read(args.data), args.held_out))
    else:  # Split first, so that no held-out answer is seen in training as a rejected one.
        parts = list(map(mismatched, tuning.split(docstrings.questions(), args.held_out + 1)))
        parts[1] = parts[1][: args.held_out]
    tokenizer = chat.Chat(llama.find(args.model))

    def tokenize(place: str, *conversations: list[chat.Message]) -> dict[str, chat.Row]:
        rows = [row for x in conversations for row in tokenizer.rows(place, x, args.max_length)]
        if len(rows) != len(ANSWERS):
            raise SystemExit(f"{place}: the template splits an answer's turns. Give each just one.")
        return dict(zip(ANSWERS, rows, strict=True))

    training, held_out = ([tokenize(*pair) for pair in part] for part in parts)
    length = max(len(row["tokens"]) for pair in training + held_out for row in pair.values())
    shape = {"length": length, "rows": args.rows}
    tuning.tune(DPO, args, pad(tuning.epochs(training), **shape), list(pad(held_out, **shape)))


if __name__ == "__main__":
    main()
