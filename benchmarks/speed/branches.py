"""Agent traces under Qwen's templates, as trees and as separate rows. It needs TRL's templates."""

import functools
import statistics
from typing import Any

from transformers import AutoTokenizer

import agents
import llama
from maxengine.post_training import SFTEngine
from maxengine.pretrained import LoRA, chat_batches, load
from timing import Runner, interleave, machine, print_row, ratio, rounds_and_parts, timed
from tuning import steps_of
from workloads import optimizer

KINDS: dict[str, dict[str, Any]] = {
    "8 turns on one question": {},
    "32 turns on one question": {"answers": 32},
    "8 turns on one question, with reasoning": {"reasons": 1},
    "8 turns on two questions": {"questions": 2},
    "16 turns on four questions": {"answers": 16, "questions": 4},
    "16 turns on four questions, with reasoning": {"answers": 16, "questions": 4, "reasons": 1},
}


def tokenizer_with(name: str) -> Any:
    """SmolLM2 has Qwen's markers for turns. The tags of calls and of reasoning are added."""
    [path] = (x for x in agents.trls_templates() if x.stem == name)
    tokenizer = AutoTokenizer.from_pretrained(llama.SMOLLM2, chat_template=path.read_text())
    tags = "think", "tool_call", "tool_response"
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in tags for slash in ("", "/")])
    return tokenizer


def tokens() -> None:
    """Counts the tokens that are computed, over those of rendering each trace once."""
    templates = {"Qwen3": tokenizer_with("qwen3"), "Qwen3.5": tokenizer_with("qwen3_5_think")}
    titles = (f"{name}, {way}" for name in templates for way in ("trees", "rows"))
    print_row("Traces", *titles, header=True)
    for kind, options in KINDS.items():
        traces, cells = [agents.trace(seed, words=300, **options) for seed in range(12)], []
        for tokenizer in templates.values():
            once = sum(len(rendered(x, tokenizer)) for x in traces)
            for branches in True, False:
                batches = chat_batches(traces, tokenizer, length=32_768, rows=1, branches=branches)
                cells.append(f"{sum((x['segment_ids'] > 0).sum() for x in batches) / once:.2f}")
        print_row(kind, *cells)


def rendered(trace: dict[str, Any], tokenizer: Any) -> list[int]:
    options = {"tools": trace["tools"], **trace["chat_template_kwargs"]}
    return tokenizer.apply_chat_template(trace["messages"], **options)["input_ids"]


def reading() -> None:
    tokenizer = tokenizer_with("qwen3")

    def seconds_for_an_answer(answers: int) -> float:
        traces = [agents.trace(0, answers, questions=answers // 8)]
        return timed(lambda: chat_batches(traces, tokenizer, length=2**19, rows=1)) / answers

    short, long = (statistics.median(map(seconds_for_an_answer, [x] * 3)) for x in (200, 800))
    print(f"\nReading one of 800 answers takes {long / short:.2f} times as long as one of 200.")


def in_epochs(run: Runner, steps: int, epochs: int) -> None:
    run(epochs * steps)


def epoch() -> None:
    tokenizer, traces = tokenizer_with("qwen3"), [agents.trace(seed) for seed in range(3)]
    model = load(llama.SMOLLM2, tokenizer=tokenizer, dtype="float32", lora=LoRA(8))
    engine, runners = SFTEngine(model, optimizer(), clip_norm=1.0), {}
    for branches in True, False:
        batches = list(chat_batches(traces, tokenizer, length=2048, rows=1, branches=branches))
        run = steps_of(engine, batches)
        run(1)  # Compiles.
        runners[str(branches)] = functools.partial(in_epochs, run, len(batches))
    seconds = interleave(runners, ROUNDS, burst=0, warm_up=0)
    print(
        f"\nAn epoch of trees takes {statistics.median(seconds['True']):.0f} s, and with "
        f"branches=False {ratio(seconds['False'], seconds['True'])} times that."
    )


if __name__ == "__main__":
    ROUNDS, parts = rounds_and_parts(__doc__, tokens, reading, epoch)
    print(f"On {machine()}. Ratios are medians, with quartiles.\n")
    for part in parts:
        part()
