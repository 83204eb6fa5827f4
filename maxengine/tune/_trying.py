"""The commands that follow tuning: `chat` and `export`."""

import sys
from pathlib import Path

import jax
from flax import nnx

from maxengine import pretrained
from maxengine.tune._folder import CARD, card_of, facts_in
from maxengine.tune._options import Dtype
from maxengine.tune._sizes import usual_dtype


def chat(
    model: str,
    *,
    system: str | None = None,
    image: list[str] | None = None,
    max_tokens: int = 512,
    temperature: float = 0.0,
) -> None:
    """Answers each line that you type. An empty line starts a new conversation, and Ctrl-D ends.

    Args:
      model: The folder of a job or of an export, or a name on huggingface.co.
      system: A system message to start each conversation with.
      image: The file of an image to start each conversation with. It can be given again.
      max_tokens: The most in an answer.
      temperature: 0 always takes the most likely token.
    """
    planned = nnx.eval_shape(lambda: pretrained.load(model, images=bool(image)))
    loaded = pretrained.load(model, images=bool(image), dtype=usual_dtype(planned))
    key = jax.random.key(0)
    start = [{"role": "system", "content": system}] if system else []
    messages, options = start, {"max_tokens": max_tokens, "temperature": temperature}
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if not line.strip():
            messages = start
            continue
        messages, key = [*messages, {"role": "user", "content": line}], jax.random.split(key)[0]
        prompt = {"prompt": messages, "images": image}
        [answer] = pretrained.chat(loaded, [prompt], key=key, **options)  # type: ignore[arg-type]
        print(answer, flush=True)
        messages = (
            [*messages, {"role": "assistant", "content": answer}] if answer.strip() else start
        )


def export(model: str, *, out: str, merge: bool = False, dtype: Dtype | None = None) -> None:
    """Writes a folder to serve or to share, with a model card and without the run.

    Args:
      model: The folder of a job, or of any adapter.
      out: A new folder, or that of an earlier export.
      merge: Writes the whole model, with the adapter added in.
      dtype: Of a whole model. By default its base's.
    """
    source, target = (Path(x).expanduser().resolve() for x in (model, out))
    if source == target or facts_in(target):
        raise ValueError(f"The export would replace the adapter in {out}. Pass another out.")
    card = card_of(facts, merge) if "after" in (facts := facts_in(source)) else None
    if card and (target / CARD).exists() and (target / CARD).read_bytes() != card.encode():
        raise FileExistsError(f"{out} has another {CARD}. Move that, or pass another out.")
    loaded = pretrained.load(model)
    usual = loaded.dtype if merge else None
    pretrained.export(loaded, target, merge=merge, dtype=dtype or usual)
    if card:
        (target / CARD).write_text(card)
    print(f"Wrote {target}.")
