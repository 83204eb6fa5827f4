"""Supervised fine-tuning with LoRA, on your JSON Lines file or on Python's docstrings."""

from pathlib import Path
from typing import Any

import optax
from flax import nnx

import chat
import docstrings
import llama
from maxengine.post_training import SFTEngine
from textfiles import read_jsonl


def conversation(place: str, record: dict[str, Any]) -> list[chat.Message]:
    """Reads a line that has `prompt` and `completion`, or `messages`."""
    if "messages" not in record:
        return chat.exchange(*(chat.text_field(place, record, x) for x in ("prompt", "completion")))
    given = record["messages"]
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
        raise SystemExit(f'{place}: "messages" must be a list of objects with role and content.')
    messages = [{x: chat.text_field(place, m, x) for x in ("role", "content")} for m in given]
    roles = [message["role"] for message in messages]
    if (
        not set(roles) <= {"system", "user", "assistant"}
        or "assistant" not in roles
        or roles[0] == "assistant"
    ):
        raise SystemExit(
            f"{place}: the roles are {roles}. Use system, user and assistant, "
            "with an assistant's message after a prompt."
        )
    return messages


def read(path: Path | None) -> list[tuple[str, list[chat.Message]]]:
    if path is None:
        return [(question, chat.exchange(question, x)) for question, x in docstrings.questions()]
    return [(place, conversation(place, record)) for place, record in read_jsonl(path)]


def main() -> None:
    parser = chat.options(__doc__, steps=40, learning_rate=1e-3)
    parser.add_argument("--data", type=Path, help="lines with prompt and completion, or messages")
    parser.add_argument("--rows", type=chat.positive, default=4, help="examples per step")
    parser.add_argument("--max-length", type=chat.positive, default=512, help="in tokens")
    args = parser.parse_args()

    conversations, folder = read(args.data), llama.find(args.model)
    tokenizer = chat.Chat(folder)
    rows = [tokenizer.row(place, messages, args.max_length) for place, messages in conversations]
    training, held_out = chat.split(rows, args.held_out)
    length = max(len(tokens) for tokens, _ in rows)
    eval_batches = [chat.pad(group, length) for group in chat.chunks(held_out, args.rows)]

    model = llama.load(folder, lora_rank=args.rank)
    tx = optax.adamw(optax.cosine_decay_schedule(args.learning_rate, args.steps))
    engine = SFTEngine(model, tx, wrt=nnx.LoRAParam, clip_norm=1.0, skip_spikes=True)

    def report(when: str) -> None:
        result = engine.evaluate(eval_batches)
        print(
            f"Held-out {when}: loss {result['loss']:.3f}, token accuracy {result['accuracy']:.3f}"
        )

    report("before")
    batches = (chat.pad(group, length) for group in chat.groups(training, args.rows))
    engine.fit(batches, until_step=args.steps)
    report("after")
    if args.export:
        llama.export(model, folder, args.export)


if __name__ == "__main__":
    main()
