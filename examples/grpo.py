"""GRPO with LoRA on a verifiable reward: name a country's capital, then stop."""

import argparse
import random

import optax

from maxengine.post_training import GRPOEngine
from maxengine.pretrained import LoRA, export, load, rollouts

PAIRS = """
France:Paris Germany:Berlin Italy:Rome Spain:Madrid Portugal:Lisbon Greece:Athens Austria:Vienna
Poland:Warsaw Hungary:Budapest Sweden:Stockholm Norway:Oslo Denmark:Copenhagen Finland:Helsinki
Ireland:Dublin Belgium:Brussels Russia:Moscow Japan:Tokyo China:Beijing Thailand:Bangkok
Vietnam:Hanoi Iran:Tehran Iraq:Baghdad Egypt:Cairo Kenya:Nairobi Canada:Ottawa Cuba:Havana
Peru:Lima Chile:Santiago Australia:Canberra Turkey:Ankara Romania:Bucharest Bulgaria:Sofia
Serbia:Belgrade Croatia:Zagreb Syria:Damascus Lebanon:Beirut Nepal:Kathmandu Ghana:Accra
Venezuela:Caracas Afghanistan:Kabul
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--learning-rate", type=float, default=5e-4)
parser.add_argument("--rank", type=int, default=8, help="of the LoRA adapters")
parser.add_argument("--held-out", type=int, default=32, help="samples to evaluate on")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--export", help="a folder for the merged model")
args = parser.parse_args()

examples = [
    {"prompt": f"What is the capital of {country}?", "capital": capital}
    for country, capital in (pair.split(":") for pair in PAIRS.split())
]
random.Random(args.seed).shuffle(examples)
count = min(max(args.held_out // 4, 1), len(examples) // 5)
held_out, training = examples[:count], examples[count:]


def reward(example: dict[str, str], text: str) -> float:
    return float(example["capital"] in text)


model = load(args.model, lora=LoRA(args.rank), dtype="float32")
tokenizer = model.tokenizer
# Spike skipping stays off: under a sparse reward, the rare large gradient is the signal.
engine = GRPOEngine(model, optax.adamw(args.learning_rate), clip_norm=1.0, reference=False)
sampling = {"n": 4, "max_tokens": 10, "cut_off_reward": 0, "seed": args.seed}


def report(when: str) -> None:
    share = engine.evaluate(tests)["reward"]
    print(f"Held-out {when}: {4 * count * share:.0f} of {4 * count} samples are right and stop")


tests = rollouts(engine, held_out, tokenizer, reward, rows=count, **sampling)
report("before")
batches = rollouts(engine, training, tokenizer, reward, rows=2, **sampling)
history = engine.fit(batches, until_step=args.steps)
print("Reward at each step:", history["reward"].round(2))
report("after")
if args.export:
    export(model, args.export, merge=True)
