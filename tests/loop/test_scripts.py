"""A script that is cut anywhere and run again ends as the uninterrupted one does."""

import contextlib
import itertools
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from helpers import TESTS, ctrl_c, files_in, run_python, sigterm
from scripts import outcome, run_script


def error():
    raise OSError("The disk is gone.")


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in [*range(3, 12), 23])]
)
def test_cuts_by_an_error_ctrl_c_or_sigterm_change_nothing(tmp_path, seed):
    places, rng = [], np.random.default_rng(seed)
    expected = outcome(run_script(seed, tmp_path / "whole", places.append), tmp_path / "whole")
    cuts = 0
    for _ in range(4):
        ticks, moment = itertools.count(), rng.integers(len(places) // 2)
        cut = [error, ctrl_c, sigterm][rng.integers(3)]

        def tick(place, ticks=ticks, moment=moment, cut=cut):
            nonlocal cuts
            if next(ticks) == moment:
                cuts += 1
                # Where fit has no handler, SIGTERM would end the tests' own process.
                is_handled = signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
                cut() if is_handled else error()

        with contextlib.suppress(OSError, KeyboardInterrupt, SystemExit):
            run_script(seed, tmp_path / "cut", tick)
    assert cuts
    assert outcome(run_script(seed, tmp_path / "cut", id), tmp_path / "cut") == expected
    files = files_in(tmp_path / "cut")
    assert outcome(run_script(seed, tmp_path / "cut", id), tmp_path / "cut") == expected
    assert files_in(tmp_path / "cut") == files


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 4])
def test_sigkill_changes_nothing(tmp_path, seed):
    def finish(directory):
        return run_python("scripts.py", seed, directory).splitlines()

    *ticks, expected = finish(tmp_path / "whole")
    rng, command = np.random.default_rng(seed), [sys.executable, "scripts.py", str(seed)]
    for _ in range(4):
        options = {"cwd": TESTS, "stdout": subprocess.PIPE}
        with subprocess.Popen([*command, tmp_path / "cut"], **options) as child:
            for _ in range(rng.integers(2, len(ticks) // 3)):
                child.stdout.readline()
            time.sleep(rng.uniform(0, 0.1))
            child.kill()
    assert json.loads(finish(tmp_path / "cut")[-1]) == json.loads(expected)
