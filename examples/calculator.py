"""GRPO with a tool: SmolLM2 learns to put a question to a calculator, and to report its result."""

import operator
import random
import re

import cyclopts
import optax

from maxengine.post_training import GRPOEngine, SFTEngine
from maxengine.pretrained import Answer, LoRA, chat_batches, load, rollouts

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
WORDS = {"+": "plus", "-": "minus", "*": "times"}


def said(role: str, content: object) -> dict[str, str]:
    return {"role": role, "content": str(content)}


def question(sign: str, rng: random.Random) -> dict:
    a, b = rng.randrange(100, 1000), rng.randrange(10, 100)
    prompt = [said("system", "You have a calculator."), said("user", f"{a} {WORDS[sign]} {b}?")]
    return {"prompt": prompt, "sum": f"{a}{sign}{b}", "result": str(OPERATIONS[sign](a, b))}


def calculator(example: dict, messages: list[dict]) -> list[dict] | None:
    """Parses one operation on two numbers. What the model writes is never run as code."""
    call = re.search(r"calc\((\d{1,9}) *([-+*]) *(\d{1,9})\)", messages[-1]["content"])
    return [said("tool", OPERATIONS[call[2]](int(call[1]), int(call[3])))] if call else None


def is_right(example: dict, answer: Answer) -> bool:
    return answer.messages[-1]["content"].strip() == example["result"]


def asked_well(example: dict, answer: Answer) -> bool:
    return said("tool", example["result"]) in answer.messages


def demonstration(x: dict) -> dict:
    call = [said("assistant", f"calc({x['sum']})"), said("tool", x["result"])]
    return {"messages": [*x["prompt"], *call, said("assistant", x["result"])]}


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    *,
    steps: int = 24,
    seed: int = 0,
    max_lag: int = 0,
    refill: bool = False,
    log: str | None = None,
) -> None:
    """Teaches a model to use a calculator. `max_lag`, `refill` and `log` are those of rollouts."""
    rng = random.Random(seed)
    # A few demonstrations, all of addition, show what a call looks like. GRPO teaches the rest.
    lm = load(model, lora=LoRA(8), dtype="float32")
    shown = [demonstration(question("+", rng)) for _ in range(32)]
    warm_up = chat_batches(shown, lm.tokenizer, length=64, rows=4)
    SFTEngine(lm, optax.adamw(2e-3), clip_norm=1.0).fit(warm_up)

    engine = GRPOEngine(lm, optax.adamw(5e-4), clip_norm=1.0, reference=False)
    questions = [question(sign, rng) for sign in "+-*" * 48]
    task: dict = {
        "tokenizer": lm.tokenizer,
        "reward": {"right": is_right, "asked": asked_well},
        "weights": {"asked": 0.5},
        "environment": calculator,
        "max_turns": 2,
        "max_tokens": 32,
        "log": log,
    }
    held_out = rollouts(engine, questions[:48], n=1, rows=16, **task)
    options: dict = {"seed": seed, "max_lag": max_lag, "refill": refill}
    batches = rollouts(engine, questions[48:], n=4, rows=4, **options, **task)

    before = engine.evaluate(held_out)
    history = engine.fit(batches, until_step=steps, eval_batches=held_out, eval_every=4)
    print(batches, history, sep="\n")
    print("Held-out reward at every fourth step:", history["eval/reward"][3::4].round(2))
    for name in "reward", "reward/right":
        print(
            f"Held-out {name}: {before[name]:.2f} before, {history[f'eval/{name}'][-1]:.2f} after"
        )


if __name__ == "__main__":
    cyclopts.run(main)
