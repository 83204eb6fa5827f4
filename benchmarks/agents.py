"""Made-up traces of an agent with tools, and the chat templates that TRL ships."""

import os
from pathlib import Path
from typing import Any

import numpy as np

SENTENCE = "the order of a file is open and we can read it to find which user has paid for this"
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string", "description": "What."}}}


def trls_templates() -> list[Path]:
    prefix = Path(os.environ["TORCH_PYTHON"]).parents[1]
    [folder] = {x.resolve() for x in prefix.glob("lib/python*/site-packages/trl/chat_templates")}
    return [path for path in sorted(folder.glob("*.jinja")) if "_training" not in path.name]


def trace(
    seed: int, answers: int = 8, questions: int = 1, reasons: float = 0.0, words: int = 80
) -> dict[str, Any]:
    """Returns a conversation in which each question gets some calls of a tool, and then a reply.

    Args:
      answers: The assistant's turns, calls included.
      reasons: The share of them that have reasoning.
      words: The typical length of a tool's result. The system prompt has six times as many, a
        question and a reply half, reasoning a quarter, and a call a tenth.
    """
    rng = np.random.default_rng(seed)

    def text(share: float) -> str:
        return " ".join(
            rng.choice(SENTENCE.split(), 1 + int(words * share * rng.lognormal(0, 0.4)))
        )

    def answer(content: str, **more: Any) -> dict[str, Any]:
        reasoning = {"reasoning_content": text(0.25)} if rng.random() < reasons else {}
        return {"role": "assistant", "content": content, **reasoning, **more}

    messages = [{"role": "system", "content": text(6)}]
    for turns in np.array_split(np.arange(answers), questions):
        messages.append({"role": "user", "content": text(0.5)})
        for _ in turns[1:]:
            call = {
                "type": "function",
                "function": {"name": "find", "arguments": {"query": text(0.1)}},
            }
            messages += answer("", tool_calls=[call]), {"role": "tool", "content": text(1)}
        messages.append(answer(text(0.5)))
    tool = {"name": "find", "description": text(0.5), "parameters": PARAMETERS}
    record = {"messages": messages, "tools": [{"type": "function", "function": tool}]}
    return record | {"chat_template_kwargs": {"enable_thinking": reasons > 0}}
