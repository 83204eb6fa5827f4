"""The progress bar of `fit`."""

import importlib.util
import logging
from typing import Any

import jax

from maxengine._host.reporting import logger

# Shorter than tqdm's own, so that the numbers fit in 80 columns.
_FORMAT = "{n_fmt}/{total_fmt} |{bar}| {remaining}, {rate_fmt}{postfix}"


class Progress:
    """A tqdm bar that makes way for warnings. It is a context manager."""

    def __init__(self, *, shown: bool, start: int, total: int | None) -> None:
        self._bar: Any = None
        self._latest: dict[str, Any] = {}
        self._skips = 0
        if shown and jax.process_index() == 0:
            # tqdm.auto picks a widget in Jupyter, but warns there if ipywidgets is missing.
            module = "tqdm.auto" if importlib.util.find_spec("ipywidgets") else "tqdm"
            bar = importlib.import_module(module).tqdm
            self._bar = bar(
                initial=start, total=total, unit="step", dynamic_ncols=True, bar_format=_FORMAT
            )

    def __enter__(self) -> "Progress":
        logger.addFilter(self._clear)
        return self

    def __exit__(self, *_: Any) -> None:
        logger.removeFilter(self._clear)
        if self._bar is not None:
            self._describe()
            self._bar.close()

    def _clear(self, record: logging.LogRecord) -> bool:
        if self._bar is not None:
            self._bar.clear()
        return True

    def show(self, row: dict[str, Any]) -> None:
        if self._bar is None:
            return
        self._skips += row["skipped"]
        if not row["skipped"]:
            self._latest.update(loss=row["loss"], norm=row["grad_norm"])
        if "eval/loss" in row:
            self._latest["eval"] = row["eval/loss"]
        self._describe()
        self._bar.update(row["step"] - self._bar.n)

    def _describe(self) -> None:
        numbers = [f"{name}={value:.4g}" for name, value in self._latest.items()]
        self._bar.set_postfix_str(", ".join([f"skips={self._skips}", *numbers]), refresh=False)
