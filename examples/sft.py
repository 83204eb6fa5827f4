"""Supervised fine-tuning with LoRA, on your JSON Lines file or on Python's docstrings."""

from pathlib import Path

import chat
import docstrings
import llama
import tuning
from maxengine.post_training import SFTEngine, pack
from textfiles import read_jsonl


class SFT(llama.SplitHead, SFTEngine[llama.Llama]):
    pass


def read(path: Path | None) -> list[tuple[str, list[chat.Message]]]:
    """Returns each line's place, and its `messages` or its `prompt` and `completion`."""
    if path is None:
        return [(question, chat.exchange(question, x)) for question, x in docstrings.questions()]
    return [
        (
            place,
            chat.conversation(place, line, "messages" if line.get("messages") else "completion"),
        )
        for place, line in read_jsonl(path)
    ]


def main() -> None:
    args = tuning.parse_for_a_file(tuning.options(__doc__, steps=40, learning_rate=1e-3), rows=4)
    parts = tuning.split(read(args.data), args.held_out)
    tokenizer = chat.Chat(llama.find(args.model))
    training, held_out = (
        [row for example in part for row in tokenizer.rows(*example, args.max_length)]
        for part in parts
    )
    shape = {"length": max(len(row["tokens"]) for row in training + held_out), "rows": args.rows}
    batches = pack(tuning.epochs(training), **shape)
    tuning.tune(SFT, args, batches, list(pack(held_out, **shape)), skip_spikes=True)


if __name__ == "__main__":
    main()
