"""What every way of tuning shares: the plan, the memory, the folder and the training itself."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from flax import nnx

from maxengine import Checkpoints, History
from maxengine._history.record import main_metric
from maxengine.callbacks import Track
from maxengine.post_training import TokenEngine
from maxengine.pretrained import Decoder, LoRA, chat_batches, export, load
from maxengine.pretrained.data.columns import NeedsProcessor
from maxengine.pretrained.model.vision.families import NoImages
from maxengine.tune import _data, _options, _sizes, _trackers
from maxengine.tune._folder import CARD, PLOT, RUN, Folder, card_of

Value = TypeVar("Value")
MakeEngine = Callable[..., TokenEngine]

_ALPHA = 32  # With it fixed, the best rate hardly depends on the rank.
_WIDTH = 4096  # That of an 8B, for which the default rates are given.
_IMAGE_TOKENS = 1088  # SmolVLM's own. Qwen's is 16,384, which a photograph would reach.
_NOT_SETTINGS = "out", "track", "dry_run"
_MAY_CHANGE = "data", "microbatches"  # The data is known by its contents, wherever it is.
_FIGURES = "loss", "accuracy", "reward", "answer_length", "cut_off"


class Job:
    """One call of `sft`, `dpo` or `grpo`. Each is a page that you can copy and change.

    Nothing is downloaded but the model's small files, and nothing is written, until `load`.

    Args:
      command: "sft", "dpo" or "grpo".
      given: The arguments of that function. If `out` holds a run, it fills in those that are None,
        and any that differs from the run's is refused.

    Attributes:
      source, convert: The data, as `chat_batches` and `rollouts` take them.
      planned: The model, with its config and its tokenizer but no weights.
    """

    def __init__(self, command: str, given: dict[str, Any]) -> None:
        if jax.process_count() > 1:
            raise ValueError(f"{command} runs in one process. On several hosts, use an engine.")
        _options.check(given)
        if given["track"] is not None:
            _trackers.check_is_installed(given["track"])
        self._command, self._given, self._folder = command, given, Folder(given["out"])
        self._settings = {k: _written(k, x) for k, x in given.items() if k not in _NOT_SETTINGS}
        self._reasons, self._lines = dict[str, str](), list[str]()
        self._take_the_runs_settings()
        self.source = _data.source_of(given["data"])
        self.convert = given["convert"] and _data.function_of("convert", given["convert"], "record")
        self.planned, self._why_no_images = self._planned_model()
        if self.planned.tokenizer is None:
            raise ValueError(f"{given['model']} has no tokenizer. Save the model's own there.")
        if not self.planned.has_adapters:
            self.choose("rank", 16, f"with an alpha of {_ALPHA}")
        elif given["rank"] is not None:
            raise ValueError(f"{given['model']} is an adapter, which has its rank. Leave rank out.")
        self.choose("dtype", _sizes.usual_dtype(self.planned), "for this device")

    def _planned_model(self) -> tuple[Decoder, str]:
        """It has a processor if it can. The tower is loaded only if the data has images."""
        try:
            planned = nnx.eval_shape(lambda: load(self._given["model"], images=True))
        except NoImages as error:
            return nnx.eval_shape(lambda: load(self._given["model"])), str(error)
        usual = min(planned.processor.most_tokens, _IMAGE_TOKENS)
        planned.processor.limit(self._settings["image_tokens"] or usual)
        return planned, ""

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """If the data is refused for its images, says why this model takes none."""
        try:
            yield
        except NeedsProcessor as error:
            raise ValueError(f"{error.args[0]} {self._why_no_images}".rstrip()) from None

    def _take_the_runs_settings(self) -> None:
        if not (facts := self._folder.facts):
            return
        saved, own = facts["settings"] | {"command": facts["command"]}, self._settings
        for name, value in ({"command": self._command} | own).items():
            if value is None and name not in ("convert", "reward"):
                own[name], self._reasons[name] = saved.get(name), "as the run began"
            elif value != saved.get(name) and name not in _MAY_CHANGE:
                raise ValueError(
                    f"{self._folder.path} holds a run with {name}={saved.get(name)}, and this one "
                    f"has {name}={value}. Pass the same to resume, or another out."
                )

    def choose(self, name: str, default: Value, reason: str) -> Value:
        """Returns a setting's value, which is `default` unless it was given. The plan shows it."""
        if self._settings[name] is None:
            self._settings[name], self._reasons[name] = default, reason
        return self._settings[name]

    def note_images(self, has_any: bool) -> None:
        """Turns images on if the data has any."""
        if has_any:
            self.choose("image_tokens", self.planned.processor.most_tokens, "the most for an image")
        elif self._settings["image_tokens"] is not None:
            raise ValueError("The data has no images, so image_tokens has no effect. Leave it out.")

    def held_out(self, examples: int) -> int:
        """Returns how many of the examples to evaluate on."""
        given = self.choose("held_out", _sizes.held_out_of(examples), f"of {examples:,} examples")
        count = max(round(given * examples), 1) if 0 < given < 1 else given
        if not (0 < count < examples and count == int(count)):
            raise ValueError(
                f"held_out={given} cannot be taken from {examples:,} examples and leave some to "
                "train on. Pass a smaller count, a share such as 0.1, or more data."
            )
        return int(count)

    def rows(self, wanted: float, reason: str) -> int:
        """Returns the rows in a batch: about `wanted`, unless they were given."""
        return self.choose("rows", _sizes.rows_near(wanted, self._settings["microbatches"]), reason)

    def chat_batches(self) -> tuple[Any, Any]:
        """Returns batches to train on and held-out ones, in sizes that suit the data."""
        settings, context = self._settings, self.planned.config.positions
        options = {name: settings[name] for name in ("overlong", "seed")}
        options |= {"length": min(settings["length"] or context, context), "convert": self.convert}
        tokenizer = self.planned.processor or self.planned.tokenizer
        with self.reading():
            data = chat_batches(self.source, tokenizer, rows=1, **options)
        self.note_images(data.processor is not None)
        if data.has_pairs != (self._command == "dpo"):
            kind, command = ("pairs", "dpo") if data.has_pairs else ("no rejected answers", "sft")
            raise ValueError(f"The data has {kind}, so it is for {command}, not {self._command}.")
        counts = data.counts
        reason = f"the longest example has {counts['longest']:,} tokens"
        length = self.choose("length", _sizes.row_length(counts, context), reason)
        tokens = _sizes.tokens_in_a_step(counts["tokens"])
        in_a_row = counts["tokens"] / data.examples if data.has_pairs else length
        rows = self.rows(tokens / in_a_row, f"for about {tokens:,} tokens a step")
        data = data.resized(length=length, rows=rows)
        training, held_out = data.split(self.held_out(data.examples))
        shown = {k: x for k, x in training.counts.items() if x and k != "longest"}
        self.describe(repr(training), training.fingerprint, shown | {"held out": held_out.examples})
        return training, held_out

    def epochs(self, training: Any) -> tuple[int, int]:
        """Returns the passes over the batches of `chat_batches`, and the steps in all of them."""
        epochs = self.choose("epochs", _sizes.epochs_for(len(training)), "small data gets up to 3")
        return epochs, sum(len(training(epoch)) for epoch in range(epochs))

    def describe(self, text: str, fingerprint: str, counts: dict[str, int]) -> None:
        """Notes what is learned: `text` for the plan, and `counts` for the model card."""
        if self._folder.facts.get("fingerprint", fingerprint) != fingerprint:
            raise ValueError(
                f"{self._folder.path} holds a run on other data. To resume, pass the data that it "
                "began with. For a new run, pass another out."
            )
        self._lines.append(text)
        self._about_the_data = {"fingerprint": fingerprint, "counts": counts}

    def adamw(self, rate: float, power: float, steps: int) -> optax.GradientTransformation:
        """Returns AdamW with a short warm-up and a linear decay.

        Args:
          rate, power: The default is `rate` for an 8B. A narrower model gets more, by this power of
            how many times narrower it is. docs/benchmarks.md has the sweeps.
        """
        width = self.planned.config.hidden_size
        usual = float(f"{rate * (_WIDTH / width) ** power:.2g}")
        peak, warm = self.choose("learning_rate", usual, "for this model and run"), steps // 20
        rising = optax.linear_schedule(peak / (warm + 1), peak, max(warm, 1))
        falling = optax.linear_schedule(peak, 0, steps - warm)
        return optax.inject_hyperparams(optax.adamw)(
            optax.join_schedules([rising, falling], [warm])
        )

    def _engine(self, make: MakeEngine, quantize: str, microbatches: int) -> TokenEngine:
        settings, devices = self._settings, jax.device_count()
        model = load(
            self._given["model"],
            images=settings["image_tokens"] is not None,
            tokenizer=self.planned.tokenizer,
            dtype=settings["dtype"],
            quantize=None if quantize == "none" else quantize,  # type: ignore[arg-type]
            lora=settings["rank"] and LoRA(settings["rank"], _ALPHA),
            mesh=jax.make_mesh((devices,), ("fsdp",)) if devices > 1 else None,
        )
        return make(model, num_microbatches=microbatches)

    def _fit_in_memory(self, make: MakeEngine, batch: Any) -> None:
        """Takes more microbatches until a step fits, and then a quantised base."""
        settings, unit = self._settings, jax.device_count()
        rows, given = settings["rows"], settings["microbatches"]
        if rows % (unit * (given or 1)):
            raise ValueError(
                f"rows={rows} cannot be shared by {unit} devices in {given or 1} microbatches. "
                f"Pass a multiple of {unit * (given or 1)}."
            )
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)

        def report(quantize: str, count: int) -> dict[str, int]:
            engine = nnx.eval_shape(lambda: self._engine(make, quantize, count))
            need = engine.memory_report(shapes)
            return need | {"total": need["total"] + engine.model.tower_bytes}

        fixed = settings["quantize"] or self.planned.quantize
        if fixed == "none" and self.planned.quantize:
            raise ValueError(
                f"This model's base is in {self.planned.quantize}. Leave quantize out."
            )
        counts = [given] if given else [x for x in range(1, rows + 1) if rows % (unit * x) == 0]
        bases = [fixed] if fixed else ["none", "nf4"]
        base, count, need = _sizes.first_that_fits(report, bases, counts)
        self.choose("microbatches", count, "the fewest that fit")
        why = "it fits" if base == "none" else "the base is quantised, or a step would not fit"
        self.choose("quantize", base, "as the base is stored or was trained on" if fixed else why)
        self._lines.append(
            f"A step needs {need / 2**30:,.1f} GiB of {_sizes.device_memory() / 2**30:,.1f} GiB, "
            f"on {unit} {jax.devices()[0].device_kind}."
        )

    def plan(self, make_engine: MakeEngine, batch: Any, steps: int) -> None:
        """Decides what depends on the memory, and prints the plan.

        Args:
          make_engine: A function of `(model, num_microbatches=)`.
          batch: Arrays, or their shapes, as in the largest batch.
          steps: How many the run takes.
        """
        self._make_engine, self._steps = make_engine, steps
        if not self._folder.facts:
            self._fit_in_memory(make_engine, batch)
        print(f"{self._command}: {steps:,} steps, into {self._folder.path}")
        for name, value in self._settings.items():
            if value is not None:
                reason = f"  ({self._reasons[name]})" if name in self._reasons else ""
                print(f"  {name + ':':15}{value}{reason}")
        print(*self._lines, sep="\n", flush=True)

    def load(self) -> Any:
        """Downloads the weights, and returns the engine that `plan` has sized."""
        settings = self._settings
        engine = self._engine(self._make_engine, settings["quantize"], settings["microbatches"])
        if (processor := engine.model.processor) is not None:
            processor.limit(settings["image_tokens"])
            self.planned.processor.take_tower_of(processor)
        return engine

    def run(self, engine: TokenEngine, training: Any, held_out: Any, **options: Any) -> History:
        """Trains or resumes, and writes the folder. `options` are for `fit`."""
        folder, model, steps = self._folder, engine.model, self._steps
        facts = {"command": self._command, "steps": steps, **self._about_the_data}
        facts["base"] = model.origin.revision and model.origin.name
        facts["settings"] = {k: x for k, x in self._settings.items() if x is not None}
        with folder.begun(facts), contextlib.ExitStack() as exits:
            callbacks = list(options.pop("callbacks", ()))
            if is_new := "before" not in folder.facts:
                folder.note(before=_figures(engine.evaluate(held_out)))
            if tracker := self._given["track"]:
                log = exits.enter_context(_trackers.tracking(tracker, folder))
                callbacks.append(track := Track(log))
                if is_new:
                    before = {f"eval/{k}": x for k, x in folder.facts["before"].items()}
                    track.write_row({"step": 0, **before})
            every = min(math.ceil(steps / 20), 100)
            history = engine.fit(
                training,
                checkpoints=Checkpoints(folder.path / RUN, every=every, include_frozen=False),
                eval_batches=held_out,
                eval_every=4 * every,
                callbacks=callbacks,
                **options,
            )
            last = {k.removeprefix("eval/"): history[k][-1] for k in history if "eval/" in k}
            folder.note(after=_figures(last))
            export(model, folder.path)
            if not (folder.path / CARD).exists():  # The user may have edited it since.
                (folder.path / CARD).write_text(card_of(folder.facts))
            _plot(history, folder.facts["before"]).savefig(folder.path / PLOT)
        for name, after in folder.facts["after"].items():
            print(f"Held-out {name}: {folder.facts['before'][name]:.4g} before, {after:.4g} after")
        print(f"The adapter is in {folder.path}. Try it with: maxengine chat {self._given['out']}")
        return history


def _figures(results: dict[str, Any]) -> dict[str, float]:
    """With a reward, the loss says nothing."""
    names = _FIGURES[2:] if "reward" in results else _FIGURES[:2]
    return {name: float(results[name]) for name in names if name in results}


def _plot(history: History, before: dict[str, float]) -> Any:
    """Returns the run's figure, with a line where the held-out loss or reward began."""
    from maxengine._history.plot import draw_legend

    figure, start = history.plot(), before[main_metric(before)]
    figure.axes[0].axhline(start, color="gray", ls=":", label="held-out, before training")
    figure.axes[0].autoscale(axis="y")  # Or the line may lie on the frame.
    draw_legend(figure.axes[0])
    return figure


def _written(name: str, value: Any) -> Any:
    """Returns an argument as the settings have it, with paths that hold from any folder."""
    if name in ("model", "data"):
        names = [_absolute(x) for x in _data.names_in(value)]
        return names[0] if len(names) == 1 else names or None
    if name in ("convert", "reward") and value is not None:
        if not isinstance(value, str):
            return getattr(value, "__qualname__", type(value).__name__)
        file, colon, function = value.rpartition(":")
        return _absolute(file) + colon + function
    if name == "held_out" and value is not None and value >= 1 and value % 1 == 0:
        return int(value)
    return value.item() if isinstance(value, np.generic) else value


def _absolute(name: str) -> str:
    return os.path.abspath(name) if os.path.exists(name) else name
