"""The `maxengine` command. Its options are the arguments of the functions in `maxengine.tune`."""

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax

from maxengine import CheckpointError, TrainingStalled
from maxengine._host.out_of_memory import FRACTIONS, ran_out

try:
    from maxengine import tune
    from maxengine.tune import _trying
    from maxengine.tune._data import USERS_MODULE
except ImportError as missing:
    sys.exit(f"Error: {missing}")

import cyclopts

# A command line has only text, where Python also takes examples and functions.
_AS_TEXT = {
    "model": str,
    "data": list[str],
    "out": str,
    "convert": str | None,
    "reward": str | None,
}
_MISTAKES = ValueError, TypeError, OSError, ImportError, MemoryError, FloatingPointError
_CACHE_BYTES = 4 * 2**30


def _command(fn: Callable[..., Any]) -> Callable[..., None]:
    @functools.wraps(fn)
    def run(*arguments: Any, **options: Any) -> None:
        fn(*arguments, **options)

    signature = inspect.signature(fn)
    types = {name: _AS_TEXT.get(name, x.annotation) for name, x in signature.parameters.items()}
    parameters = [x.replace(annotation=types[name]) for name, x in signature.parameters.items()]
    run.__annotations__, vars(run)["__signature__"] = types, inspect.Signature(parameters)
    del run.__wrapped__
    return run


def _app() -> cyclopts.App:
    app = cyclopts.App(
        "maxengine",
        "Tunes a language model on your file, and exports it for a server.",
        default_parameter=cyclopts.Parameter(negative=()),
        help_format="plaintext",
        version_flags=(),
    )
    commands: list[Any] = [tune.sft, tune.dpo, tune.grpo, _trying.chat, _trying.export]
    for number, fn in enumerate(commands):
        app.command(_command(fn), sort_key=number)

    @app.meta.default
    def with_config(
        *tokens: Annotated[str, cyclopts.Parameter(show=False, allow_leading_hyphen=True)],
        config: Path | None = None,
    ) -> None:
        """Tunes a language model on your file, and exports it for a server.

        Args:
          config: A YAML file of options, such as a job's settings.yaml. Those given here win.
        """
        if config is not None:
            app.config = cyclopts.config.Yaml(config, must_exist=True, use_commands_as_keys=False)
        app(tokens)

    return app.meta


def _configure_jax() -> None:
    """Takes the whole card, and keeps compiled programs for the next start, unless that is set."""
    if not any(map(os.environ.get, FRACTIONS)):
        os.environ[FRACTIONS[0]] = "0.95"
    jax.config.update("jax_traceback_filtering", "off")  # Or it adds a note to our messages.
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    usual = {
        "jax_compilation_cache_dir": str(home / "maxengine" / "compiled"),
        "jax_compilation_cache_max_size": _CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        for name, value in usual.items():
            if name.upper() not in os.environ:
                jax.config.update(name, value)


def _message_for(error: Exception) -> str | None:
    """Returns None for an error that is no mistake of the user's, and so needs its traceback."""
    text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").startswith(USERS_MODULE):
            return f"{frame.f_code.co_filename}, line {line}: {type(error).__name__}: {text}"
    is_known = isinstance(error, (*_MISTAKES, SyntaxError, CheckpointError, TrainingStalled))
    return text if is_known or ran_out(error) else None


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would ask for PyTorch.
    _configure_jax()
    try:
        _app()(arguments)
    except Exception as error:
        if (message := _message_for(error)) is None:
            raise
        sys.exit(f"Error: {message}")


if __name__ == "__main__":
    main()
