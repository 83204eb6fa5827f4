"""GRPO with a tool: SmolLM2 learns to put a question to a calculator, and to report its result."""

import argparse
import operator
import random
import re

import optax

from maxengine.post_training import GRPOEngine, SFTEngine
from maxengine.pretrained import Answer, LoRA, chat_batches, load, rollouts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--max-lag", type=int, default=0, help="how many steps an answer may run on")
parser.add_argument("--refill", action="store_true", help="replaces groups that teach nothing")
parser.add_argument("--log", help="a file for every answer and its rewards")
args = parser.parse_args()

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
WORDS = {"+": "plus", "-": "minus", "*": "times"}
rng = random.Random(args.seed)


def said(role: str, content: object) -> dict[str, str]:
    return {"role": role, "content": str(content)}


def question(sign: str) -> dict:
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


# A few demonstrations, all of addition, show what a call looks like. GRPO has to teach the rest.
model = load(args.model, lora=LoRA(8), dtype="float32")
shown = [demonstration(question("+")) for _ in range(32)]
warm_up = chat_batches(shown, model.tokenizer, length=64, rows=4)
SFTEngine(model, optax.adamw(2e-3), clip_norm=1.0).fit(warm_up)

engine = GRPOEngine(model, optax.adamw(5e-4), clip_norm=1.0, reference=False)
questions = [question(sign) for sign in "+-*" * 48]
task: dict = {
    "tokenizer": model.tokenizer,
    "reward": {"right": is_right, "asked": asked_well},
    "weights": {"asked": 0.5},
    "environment": calculator,
    "max_turns": 2,
    "max_tokens": 32,
    "log": args.log,
}
held_out = rollouts(engine, questions[:48], n=1, rows=16, **task)
options = {"seed": args.seed, "max_lag": args.max_lag, "refill": args.refill}
batches = rollouts(engine, questions[48:], n=4, rows=4, **options, **task)

before = engine.evaluate(held_out)
history = engine.fit(batches, until_step=args.steps, eval_batches=held_out, eval_every=4)
print(batches, history, sep="\n")
print("Held-out reward at every fourth step:", history["eval/reward"][3::4].round(2))
for name in "reward", "reward/right":
    print(f"Held-out {name}: {before[name]:.2f} before, {history[f'eval/{name}'][-1]:.2f} after")
