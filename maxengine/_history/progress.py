"""The progress bar of `fit`."""

import importlib.util
import io
import logging
import sys
import time

import jax

from maxengine._history.record import Row, main_metric
from maxengine._sharding.processes import logger

# Shorter than tqdm's own, so that the numbers fit in 80 columns.
_FORMAT = "{n_fmt}/{total_fmt} |{bar}| {remaining}, {rate_fmt}{postfix}"
_LINE = "step {n_fmt}/{total_fmt}, {remaining} left, {rate_fmt}{postfix}"
_SECONDS_BETWEEN_LINES = 30


class Progress:
    """A tqdm bar that makes way for warnings. In a log file it is a line now and then."""

    def __init__(self, shown: bool, start: int, total: int | None) -> None:
        self._bar, self._start = None, start
        self._latest: dict[str, float] = {}
        self._weight, self._main = 0.0, "loss"
        self._skips, self._printed = 0, time.monotonic()
        self._is_log = not (sys.stderr.isatty() or "ipykernel.kernelapp" in sys.modules)
        if shown and jax.process_index() == 0:
            # tqdm.auto picks a widget in Jupyter, but warns there if ipywidgets is missing.
            module = "tqdm.auto" if importlib.util.find_spec("ipywidgets") else "tqdm"
            options = {"dynamic_ncols": True, "bar_format": _FORMAT}
            if self._is_log:
                options = {"file": io.StringIO(), "mininterval": 10, "bar_format": _LINE}
            tqdm = importlib.import_module(module).tqdm
            bar = tqdm(initial=start, total=total, unit="step", **options)
            # Under TQDM_DISABLE=1 it has no rate to read, and the run would end with an error.
            self._bar = None if bar.disable else bar

    def __enter__(self) -> "Progress":
        logger.addFilter(self._clear)
        return self

    def __exit__(self, *_: object) -> None:
        logger.removeFilter(self._clear)
        if self._bar is not None:
            self._describe(print_line=True)
            self._bar.close()

    def _clear(self, record: logging.LogRecord) -> bool:
        if self._bar is not None:
            self._bar.clear()
        return True

    def show(self, row: Row) -> None:
        if self._bar is None:
            return
        self._skips += row["skipped"]
        self._main = main_metric(row)
        if self._main == "reward" or not row["skipped"]:
            self._latest[self._main] = row[self._main]
        if not row["skipped"]:
            self._latest["norm"] = row["grad_norm"]
            if "learning_rate" in row and isinstance(row["learning_rate"], float):
                self._latest["lr"] = row["learning_rate"]
            self._weight = row["weight"]
            if row.get("mfu", 0) > 0:
                self._latest["mfu"] = row["mfu"]
        if self._bar.n == self._start:  # The first step compiles, so time only those after it.
            self._bar.n = self._bar.last_print_n = self._bar.initial = row["step"]
            self._bar.unpause()
            self._describe(print_line=False)
        elif self._bar.update(row["step"] - self._bar.n):
            self._describe(time.monotonic() - self._printed >= _SECONDS_BETWEEN_LINES)

    def show_evaluation(self, results: Row) -> None:
        names = [x for main in (self._main, "loss") for x in results if x.endswith(f"/{main}")]
        averaged = f"eval/averaged/{self._main}"
        self._latest["eval"] = results[averaged if averaged in results else names[0]]

    def _describe(self, print_line: bool) -> None:
        assert self._bar is not None
        meter = self._bar.format_dict  # At the rate of steps that tqdm shows beside it.
        rate = meter["rate"] or (meter["n"] - meter["initial"]) / max(meter["elapsed"], 1e-9)
        if rate:
            self._latest["items/s"] = rate * self._weight
        order = self._main, "eval", "norm", "lr", "items/s", "mfu"
        numbers = [f"{name}={self._latest[name]:.3g}" for name in order if name in self._latest]
        self._bar.set_postfix_str(", ".join([f"skips={self._skips}", *numbers]), refresh=False)
        if self._is_log and print_line:
            print(self._bar, file=sys.stderr, flush=True)
            self._printed = time.monotonic()
