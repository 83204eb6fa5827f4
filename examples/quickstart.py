"""Trains a byte-level transformer through corrupted batches, guarded, clipped and bare."""

import argparse
import codecs
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

from maxengine import Engine, History
from transformer import Transformer, byte_losses

ROWS, LENGTH = 8, 64
Batch = dict[str, Any]


def read_text(path: Path) -> str:
    """Returns a file's text. A byte-order mark and the kind of line ending change nothing."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16") if is_utf16 else data.decode("utf-8").removeprefix("\ufeff")
    except OSError as error:
        raise SystemExit(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SystemExit(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def load_text(path: Path | None) -> tuple[np.ndarray, list[Batch]]:
    """Returns the bytes to train on, and batches from the last tenth of the text."""
    # Several topics repeat whole paragraphs, which would leak into the held-out part.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = read_text(path) if path else "\n\n".join(paragraphs)
    data = np.frombuffer(text.encode(), np.uint8)
    if len(data) < 2000:
        raise SystemExit(f"{path} has {len(data)} bytes. Pass a text of at least 2,000.")
    cut = len(data) * 9 // 10
    return data[:cut], list(batches(data[cut:], 16, faults={}))


def batches(
    text: np.ndarray, steps: int, faults: dict[int, float], seed: int = 0
) -> Iterator[Batch]:
    """Yields windows of text. At a step in `faults`, yields random bytes with that weight."""
    for step in range(1, steps + 1):
        rng = np.random.default_rng([seed, step])
        tokens = text[rng.integers(0, len(text) - LENGTH, (ROWS, 1)) + np.arange(LENGTH + 1)]
        tokens = rng.integers(0, 256, tokens.shape) if step in faults else tokens
        yield {"tokens": tokens.astype(np.int32), "weight": faults.get(step, 1.0)}


def loss(model: Transformer, batch: Batch) -> jax.Array:
    return batch["weight"] * byte_losses(model, batch["tokens"]).mean()


def make_model(seed: int = 0) -> Transformer:
    return Transformer(layers=2, width=64, length=LENGTH, seed=seed)


def make_optimizer(steps: int) -> optax.GradientTransformation:
    return optax.adamw(optax.warmup_cosine_decay_schedule(0, 5e-3, steps // 20, steps))


def train_unguarded(
    model: Transformer,
    tx: optax.GradientTransformation,
    data: Iterable[Batch],
    held_out: list[Batch],
    eval_every: int,
) -> dict[int, float]:
    """The hand-written loop to compare with. Returns the held-out loss by step."""
    graphdef, params = nnx.split(model)
    loss_of = jax.jit(lambda params, batch: loss(nnx.merge(graphdef, params), batch))

    @jax.jit
    def step(params: Any, opt_state: Any, batch: Batch) -> tuple[Any, Any]:
        updates, opt_state = tx.update(jax.grad(loss_of)(params, batch), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    opt_state, losses = tx.init(params), {}
    for count, batch in enumerate(data, 1):
        params, opt_state = step(params, opt_state, batch)
        if count % eval_every == 0:
            losses[count] = float(np.mean([loss_of(params, batch) for batch in held_out]))
    return losses


def plot(history: History, others: dict[str, dict[int, float]], path: Path) -> None:
    figure = history.plot()
    axes = figure.axes[0]
    axes.lines[1].set(label="held-out loss, guarded", color="tab:green", zorder=3)
    for (name, curve), color in zip(others.items(), ["tab:orange", "tab:red"], strict=True):
        steps, losses = list(curve), np.array(list(curve.values()))
        axes.plot(
            steps,
            losses,
            "o-",
            ms=7 if color == "tab:orange" else 4,
            color=color,
            label=f"held-out loss, {name}",
        )
    if 0 < (alive := int(np.isfinite(losses).sum())) < len(losses):
        axes.axvline(steps[alive - 1], color="tab:red", ls=":", lw=1)
        place: Any = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points"}
        axes.annotate(
            "both NaN\nfrom here on", (steps[alive - 1], 0.7), (6, 0), color="tab:red", **place
        )
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.suptitle("The same corrupted batches: guarded, with clipping alone, and with neither")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file (default: Python's own help)")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", type=Path, default=Path("out/quickstart.png"))
    args = parser.parse_args()
    if args.steps < 20:
        parser.error("--steps must be at least 20")
    steps, eval_every = args.steps, args.steps // 20
    text, held_out = load_text(args.text)
    weights = {0.16: 1000.0, 0.18: 30.0, 0.42: 1000.0, 0.72: np.nan, 0.86: np.nan}
    faults = {round(share * steps): weight for share, weight in weights.items()}

    print("With the guards:")
    engine = Engine(make_model(), make_optimizer(steps), loss, clip_norm=1.0, skip_spikes=True)
    history = engine.fit(
        batches(text, steps, faults), until_step=steps, eval_batches=held_out, eval_every=eval_every
    )

    others, bare = {}, make_optimizer(steps)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), bare)
    for name, tx in {"clipping alone": clipped, "unguarded": bare}.items():
        print(f"By hand, {name}:")
        data = tqdm(batches(text, steps, faults), total=steps, unit="step", disable=None)
        others[name] = train_unguarded(make_model(), tx, data, held_out, eval_every)

    plot(history, others, args.plot)
    curves = {"guarded": dict(enumerate(history["eval/loss"], 1)), **others}
    before_nan = max(step for step, x in others["unguarded"].items() if np.isfinite(x))
    for step in before_nan, max(others["unguarded"]):
        losses = (
            f"{curves[name][step]:.3f} {name}"
            for name in ("clipping alone", "guarded", "unguarded")
        )
        print(f"Held-out loss at step {step}: {', '.join(losses)}.")
    print(f"The plot is in {args.plot}.")


if __name__ == "__main__":
    main()
