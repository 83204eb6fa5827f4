"""GRPO with LoRA on a verifiable reward: name a country's capital, then stop."""

import itertools

import numpy as np
import optax
from flax import nnx

import chat
import llama
import tuning
from maxengine.post_training import GRPOEngine, group_advantages, pad

PAIRS = """
France:Paris Germany:Berlin Italy:Rome Spain:Madrid Portugal:Lisbon Greece:Athens Austria:Vienna
Poland:Warsaw Hungary:Budapest Sweden:Stockholm Norway:Oslo Denmark:Copenhagen Finland:Helsinki
Ireland:Dublin Belgium:Brussels Russia:Moscow Japan:Tokyo China:Beijing Thailand:Bangkok
Vietnam:Hanoi Iran:Tehran Iraq:Baghdad Egypt:Cairo Kenya:Nairobi Canada:Ottawa Cuba:Havana
Peru:Lima Chile:Santiago Australia:Canberra Turkey:Ankara Romania:Bucharest Bulgaria:Sofia
Serbia:Belgrade Croatia:Zagreb Syria:Damascus Lebanon:Beirut Nepal:Kathmandu Ghana:Accra
Venezuela:Caracas Afghanistan:Kabul
"""
CAPITALS = dict(pair.split(":") for pair in PAIRS.split())
PROMPTS, GROUP, NEW_TOKENS = 2, 4, 10


class Engine(llama.SplitHead, GRPOEngine[llama.Llama]):
    pass


def main() -> None:
    args = tuning.options(__doc__, steps=24, learning_rate=5e-4).parse_args()
    folder = llama.find(args.model)
    if args.export:
        llama.prepare_export(folder, args.export)
    tokenizer, model = chat.Chat(folder), llama.load(folder, lora_rank=args.rank)
    prompts = {c: tokenizer.prompt(f"What is the capital of {c}?") for c in CAPITALS}
    longest = max(map(len, prompts.values()))
    training, held_out = tuning.split(list(CAPITALS), args.held_out // GROUP)
    # Spike skipping stays off: under a sparse reward, the rare large gradient is the signal.
    engine = Engine(model, optax.adamw(args.learning_rate), wrt=nnx.LoRAParam, clip_norm=1.0)

    def roll_out(countries: list[str], rngs: nnx.Rngs) -> tuple[list[chat.Row], np.ndarray]:
        """Samples a group of answers for each country from the live model, and rewards them."""
        asked = [prompts[country] for country in countries]
        padded = np.array([ids + [0] * (longest - len(ids)) for ids in asked])
        lengths = np.array(list(map(len, asked)))
        sampled = llama.sample(model, padded, lengths, rngs(), steps=NEW_TOKENS, repeats=GROUP)
        rows, rewards = [], []
        for country, answer in zip(np.repeat(countries, GROUP), sampled.tolist(), strict=True):
            if stopped := tokenizer.end in answer:
                answer = answer[: answer.index(tokenizer.end) + 1]
            prompt = prompts[country]
            mask = [False] * len(prompt) + [True] * len(answer)
            rows.append({"tokens": prompt + answer, "loss_mask": mask})
            rewards.append(stopped and CAPITALS[country] in tokenizer.tokenizer.decode(answer))
        return rows, np.array(rewards)

    def report(when: str) -> None:
        rngs = nnx.Rngs(1)
        groups = (held_out[i : i + PROMPTS] for i in range(0, len(held_out), PROMPTS))
        rewards = np.concatenate([roll_out(countries, rngs)[1] for countries in groups])
        print(f"Held-out {when}: {rewards.sum()} of {len(rewards)} samples are right and stop")

    report("before")
    rngs = nnx.Rngs(0)
    countries = tuning.epochs(training)
    for _ in range(args.steps):
        rows, rewards = roll_out(list(itertools.islice(countries, PROMPTS)), rngs)
        advantages = np.asarray(group_advantages(rewards, GROUP))
        [batch] = pad(rows, length=longest + NEW_TOKENS, rows=len(rows))
        batch["advantages"] = advantages
        batch["loss_mask"] &= advantages[:, None] != 0  # With none left, the step is EMPTY.
        metrics = engine.train_step(batch)
        outcome = "nothing to learn" if metrics.skipped else f"KL {metrics.aux['kl']:.4f}"
        print(f"Step {metrics.step}: reward {rewards.mean():.2f}, {outcome}")
    engine.wait()
    report("after")
    if args.export:
        llama.export(model, folder, args.export)


if __name__ == "__main__":
    main()
