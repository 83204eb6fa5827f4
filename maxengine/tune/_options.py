"""The options that the tuning functions share: their types, their checks and their help."""

import inspect
import math
import os
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar

from maxengine._numerics.checks import flag, whole_number

Name: TypeAlias = str | os.PathLike[str]
Function: TypeAlias = str | Callable[..., Any]
Overlong: TypeAlias = Literal["raise", "drop", "cut"]
Quantize: TypeAlias = Literal["none", "nf4", "int8", "fp8"]
Dtype: TypeAlias = Literal["bfloat16", "float16", "float32"]
Tracker: TypeAlias = Literal["wandb", "trackio", "mlflow"]
Tuner = TypeVar("Tuner", bound=Callable[..., Any])

_COUNTS = ["rank", "epochs", "steps", "length", "rows", "microbatches", "n"]
_COUNTS += "max_tokens", "image_tokens"
_HELP = """
      model: A name on huggingface.co, or a folder. An adapter is trained further.
      data: A file, a folder of files, a pattern, or the name of a data set on huggingface.co.
      out: The folder for the adapter, the settings, a plot, a model card and the run.
      learning_rate: The highest. By default it goes by the model's width.
      rank: Of the new adapters. By default 16.
      convert: file.py:function, which returns a record in a known form, or None to leave it out.
      image_tokens: The most for one image. By default the model's own limit, up to 1,088.
      held_out: How many examples to evaluate on, or a share such as 0.1.
      microbatches: The parts of each step. By default as few as fit in memory.
      quantize: How to store the base. By default nf4 only if nothing else fits.
      dtype: Of the base. By default the file's, or float32 on a CPU with room for it.
      seed: Decides the held-out examples, the order and the sampling.
      track: Sends every figure to this tracker, which you install yourself.
      dry_run: Prints the plan and stops. It downloads no weights, and writes nothing.
"""


def with_shared_help(fn: Tuner) -> Tuner:
    """Adds the shared options to a docstring that ends with its own arguments."""
    own = "\n".join(x.strip() and f"    {x}" for x in inspect.getdoc(fn).splitlines())  # type: ignore[union-attr]
    fn.__doc__ = own.lstrip() + _HELP
    return fn


def check(given: dict[str, Any]) -> None:
    """Raises on a value that would otherwise fail only after the weights have been downloaded."""
    for name in _COUNTS:
        if given.get(name) is not None:
            whole_number(name, given[name])
    whole_number("seed", given["seed"], minimum=0)
    flag("dry_run", given["dry_run"])
    for name in "learning_rate", "beta":
        if given.get(name) is not None and not 0 < given[name] < math.inf:
            raise ValueError(f"{name}={given[name]} is out of range. Pass a number above 0.")
