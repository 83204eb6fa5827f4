"""`Track` gets every column, and a callback's numbers become columns."""

import math
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from helpers import (
    at,
    counter,
    kicked,
    make_batch,
    make_engine,
    make_kickable,
    numbered,
    poisoned,
    saving,
)
from maxengine import History
from maxengine._history.progress import Progress
from maxengine.callbacks import Track, every


class Sent(list):
    def __call__(self, row, step):
        assert type(step) is int and all(
            type(x) is float and math.isfinite(x) for x in row.values()
        )
        self.append((step, row))

    def steps_of(self, name):
        return [step for step, row in self if name in row]


def test_every_finite_number_of_the_history_is_sent_once():
    options = {"eval_batches": numbered(1), "eval_every": 2, "progress": False}
    history = counter().fit(numbered(5), callbacks=[Track(sent := Sent())], **options)
    assert {"learning_rate", "eval/loss", "skipped"} <= set(history)
    for name in set(history) - {"step"}:
        is_finite = np.isfinite(history[name])
        assert sent.steps_of(name) == history["step"][is_finite].tolist()
        assert [row[name] for _, row in sent if name in row] == history[name][is_finite].tolist()


def test_in_a_loop_of_ones_own_rows_are_sent_late_and_without_nan():
    engine, track = make_engine(), Track(sent := Sent())
    for batch in make_batch(), poisoned(make_batch()), make_batch():
        track(engine, engine.train_step(batch))
    assert sent.steps_of("skipped") == [1]
    track.flush()
    assert sent.steps_of("skipped") == [1, 2, 3] and sent.steps_of("loss") == [1, 3]


def test_a_failing_tracker_costs_no_step(warnings_of):
    def offline(row, step):
        raise ConnectionError("No route")

    assert len(counter().fit(numbered(5), callbacks=[Track(offline)], progress=False)) == 5
    [warning] = warnings_of()
    assert "No route" in warning


def test_a_resume_from_before_an_evaluation_does_not_send_it_again(tmp_path):
    def fit(folder, *others):
        options = {"eval_batches": numbered(1), "eval_every": 3, **saving(tmp_path / folder, 4)}
        counter().fit(numbered(12), callbacks=[every(1, Track(sent)), *others], **options)

    def kill():  # It leaves the files as they are at this moment.
        shutil.copytree(tmp_path / "run", tmp_path / "killed", ignore=shutil.ignore_patterns("4"))
        raise KeyError

    sent = Sent()
    with pytest.raises(KeyError):
        fit("run", lambda engine, _: engine.wait(), at(7, kill))
    fit("killed")
    assert sent.steps_of("eval/loss") == [3, 6, 9, 12]
    assert set(sent.steps_of("loss")) == set(range(1, 13))


@pytest.mark.slow
def test_the_steps_after_a_rollback_are_sent(tmp_path):
    options = {"eval_batches": kicked(1, {}), "eval_every": 5, "on_damage": "rollback"}
    options |= {"callbacks": [Track(sent := Sent())], **saving(tmp_path, 50)}
    history = make_kickable().fit(kicked(200, {130: 1e3}), **options)
    assert (np.diff(history["step"]) < 0).any()
    assert sent.steps_of("skipped") == history["step"].tolist()


@pytest.mark.parametrize("steps_per_call", [1, 4])
def test_a_number_that_a_callback_adds_becomes_a_column(tmp_path, steps_per_call):
    def add(engine, metrics):
        metrics.aux["twice"] = jnp.float32(2 * metrics.step)

    options = {"eval_batches": numbered(1), "eval_every": 8, "steps_per_call": steps_per_call}
    options |= {"callbacks": [add, Track(sent := Sent())], **saving(tmp_path, 4)}
    for history in counter().fit(numbered(12), **options), History.load(tmp_path):
        assert history["twice"].tolist() == list(range(2, 26, 2))
    assert sorted(sent.steps_of("twice")) == list(range(1, 13))


def test_the_time_left_leaves_out_the_first_steps_compilation(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    with Progress(True, 0, 103) as bar:
        for step, now[0] in enumerate([300.0, 301.0, 302.0], 1):
            bar.show({"step": step, "skipped": False, "loss": 1.0, "grad_norm": 1.0, "weight": 1})
    assert "step 3/103, 01:40 left" in capsys.readouterr().err
