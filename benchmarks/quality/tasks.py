"""Small tasks for SFT, DPO and GRPO: generated ones, Python's own texts, and the sample."""

import http
import json
import os
import random
from collections.abc import Callable
from pathlib import Path

Record = dict[str, str]

_EXAMPLES = 80
_TROUBLES = {
    "billing": ["was charged twice", "needs a refund", "has a wrong invoice", "costs too much"],
    "shipping": ["never arrived", "is stuck in transit", "went to my old address", "came late"],
    "repairs": ["will not turn on", "is cracked", "makes a loud noise", "keeps overheating"],
}
_THINGS = "lamp kettle laptop phone heater printer camera toaster blender speaker".split()  # noqa: SIM905
_FEELINGS = {
    "Yes": ["loved", "really enjoyed", "would buy again", "am delighted with", "recommend"],
    "No": ["hated", "regret buying", "sent back", "was let down by", "cannot stand"],
}


def ticket(rng: random.Random) -> Record:
    (team, other), thing, order = (
        rng.sample(list(_TROUBLES), 2),
        rng.choice(_THINGS),
        rng.randrange(100, 999),
    )
    answer, wrong = (json.dumps({"team": x, "item": thing, "order": order}) for x in (team, other))
    text = f"Order {order}: my {thing} {rng.choice(_TROUBLES[team])}."
    return {"prompt": text, "completion": answer, "wrong": wrong}


def larger(rng: random.Random) -> Record:
    a, b = rng.sample(range(10, 100), 2)
    text = f"Which is larger, {a} or {b}? Reply with only the number."
    return {"prompt": text, "completion": str(max(a, b)), "wrong": str(min(a, b))}


def review(rng: random.Random) -> Record:
    (answer, wrong), thing = rng.sample(list(_FEELINGS), 2), rng.choice(_THINGS)
    text = f'"I {rng.choice(_FEELINGS[answer])} this {thing}." '
    text += "Is this review positive? Answer only Yes or No."
    return {"prompt": text, "completion": answer, "wrong": wrong}


def total(rng: random.Random) -> Record:
    a, b = rng.randrange(1, 13), rng.randrange(1, 13)
    return {
        "prompt": f"Reply with only a number: {a} + {b} =",
        "completion": str(a + b),
        "wrong": str(a + b + 1),
    }


def item(rng: random.Random) -> Record:
    words = rng.sample(_THINGS, 3)
    text = f"List: {', '.join(words)}. Reply with only the last word of the list."
    return {"prompt": text, "completion": words[-1], "wrong": words[0]}


def _generated(make: Callable[[random.Random], Record], count: int) -> list[Record]:
    rng = random.Random(0)
    return list({x["prompt"]: x for x in (make(rng) for _ in range(9999))}.values())[:count]


def _from_texts(answers: dict[str, str]) -> list[Record]:
    """The wrong answer to each prompt is the right one to another."""
    pairs = list(answers.items())
    random.Random(0).shuffle(pairs)
    return [
        {"prompt": prompt, "completion": answer, "wrong": pairs[index - 1][1]}
        for index, (prompt, answer) in enumerate(pairs[:_EXAMPLES])
    ]


def _written() -> dict[str, list[Record]]:
    """Returns the tasks whose answers are prose, so that no loss falls to 0."""
    functions = {k: x.__doc__ for k, x in vars(os).items() if callable(x) and k.islower()}
    lines = {f"What does os.{k} do?": (x or "").split("\n")[0] for k, x in functions.items()}
    codes = {f"What is HTTP status {x.value}?": x for x in http.HTTPStatus}
    sample = Path(__file__).parents[2] / "examples" / "sample.jsonl"
    return {
        "sample": list(map(json.loads, sample.read_text().splitlines())),
        "docstrings": _from_texts({k: x for k, x in lines.items() if x.endswith(".")}),
        "statuses": _from_texts(
            {k: f"{x.phrase}. {x.description}".strip() for k, x in codes.items()}
        ),
    }


def tasks_for(command: str) -> dict[str, list[Record]]:
    """Returns four or five tasks. In GRPO's, the model is sometimes exactly right by itself."""
    if command == "grpo":
        sizes = {larger: 140, review: 90, total: 90, item: 90}
        tasks = {make.__name__: _generated(make, size) for make, size in sizes.items()}
    else:
        tasks = {"ticket": _generated(ticket, _EXAMPLES)} | _written()
    names = {"completion": "completion"}
    if command == "dpo":
        # A small model knows few statuses. It would learn to reject the held-out answers, since
        # each is another example's wrong one.
        del tasks["statuses"]
        tasks |= {"review": _generated(review, 48), "item": _generated(item, _EXAMPLES)}
        names = {"chosen": "completion", "rejected": "wrong"}
    return {
        task: [{"prompt": x["prompt"]} | {k: x[own] for k, own in names.items()} for x in records]
        for task, records in tasks.items()
    }
