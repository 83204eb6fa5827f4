"""Small tasks for SFT, DPO and GRPO. One is the examples' sample, and the rest are generated."""

import calendar
import json
import random
from collections.abc import Callable
from pathlib import Path

Record = dict[str, str]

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


def date(rng: random.Random) -> Record:
    year, (month, other), day = (
        rng.randrange(1950, 2030),
        rng.sample(range(1, 13), 2),
        rng.randrange(1, 29),
    )
    answer, wrong = (f"{day:02}/{x:02}/{year}" for x in (month, other))
    return {
        "prompt": f"Rewrite {calendar.month_name[month]} {day}, {year}.",
        "completion": answer,
        "wrong": wrong,
    }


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
    first, second = rng.sample(_THINGS, 2)
    text = f"List: {first}, {second}. Reply with only the last word of the list."
    return {"prompt": text, "completion": second, "wrong": first}


def _generated(make: Callable[[random.Random], Record]) -> list[Record]:
    rng = random.Random(0)
    return list({x["prompt"]: x for x in (make(rng) for _ in range(999))}.values())[:100]


def tasks_for(command: str) -> dict[str, list[Record]]:
    """GRPO needs tasks whose answers the model sometimes gets exactly right by itself."""
    makers = (larger, review, total, item) if command == "grpo" else (ticket, date, larger)
    tasks = {make.__name__: _generated(make) for make in makers}
    if command != "grpo":
        sample = Path(__file__).parents[2] / "examples" / "sample.jsonl"
        tasks["python"] = list(map(json.loads, sample.read_text().splitlines()))
    names = (
        {"chosen": "completion", "rejected": "wrong"}
        if command == "dpo"
        else {"completion": "completion"}
    )
    return {
        task: [{"prompt": x["prompt"]} | {k: x[own] for k, own in names.items()} for x in records]
        for task, records in tasks.items()
    }
